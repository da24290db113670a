"""`mnmt mine` from stored embeddings: its inputs, its modes and its output."""

import gzip
import json
import os
import re
import shutil
import signal
import string
from pathlib import Path

import numpy as np
import pytest

import margins
from mine_files import MODEL, invoke, table, write
from mnmt import MnmtError
from mnmt.cli.main import main
from mnmt.data.vocabulary import Vocabulary
from mnmt.mining.bitext import lines as stored_lines
from mnmt.mining.bitext import output
from mnmt.mining.search.exact import Exact
from tiny import log, train_arguments

ESTIMATING = ["mine", "src", "trg", "--src-embeddings", "src.bin", "--trg-embeddings", "trg.bin", "--dim", "16"]
ESTIMATING += ["--src-lang", "de", "--trg-lang", "en", "--output", "out"]
LASER = [*ESTIMATING, "--threshold", "0"]


def pairs():
    """The output's scores, by the numbers of the source and the target line."""
    return {(int(a[1:]), int(b[1:])): float(score) for score, a, b in table()}


@pytest.fixture(autouse=True)
def sides(tmp_path, monkeypatch):
    """Line i of `src` is "s{i}", and of `trg` "t{i}"."""
    monkeypatch.chdir(tmp_path)
    x, y = margins.embeddings(20, 20, 16)
    for name, rows in (("src", x), ("trg", y)):
        write(name, (f"{name[0]}{i}" for i in range(20)))
        rows.numpy().tofile(f"{name}.bin")
    return x, y


@pytest.mark.parametrize("retrieval", ["max", "intersect", "fwd", "bwd"])
def test_mine(sides, retrieval):
    invoke(*LASER, "--retrieval", retrieval, "--margin", "distance", "-k", 3, "--threshold", 0.1)
    wanted = {pair: s for pair, s in margins.mine(*sides, 3, "distance", retrieval).items() if s > 0.1}
    assert pairs() == pytest.approx(wanted, abs=1e-6)
    if retrieval == "max":
        order = list(wanted)
    else:
        proposing_side = 1 if retrieval == "bwd" else 0
        order = sorted(wanted, key=lambda pair: pair[proposing_side])
    assert list(pairs()) == order
    assert sorted(path.name for path in Path().iterdir()) == ["out", "src", "src.bin", "trg", "trg.bin"]


def test_score(sides):
    invoke(*LASER, "--mode", "score")
    wanted = margins.margins(*sides, 4, "ratio")[1].diagonal().tolist()
    assert list(pairs()) == [(i, i) for i in range(20)]
    assert list(pairs().values()) == pytest.approx(wanted, abs=1e-6)


def test_search(sides):
    printed = invoke(*LASER, "--mode", "search")
    wanted = sorted(margins.mine(*sides, retrieval="fwd"))
    assert table() == [[f"t{j}"] for _, j in wanted]
    assert f"errors: {sum(i != j for i, j in wanted)}=" in printed


def test_search_counts_a_repeat_of_the_right_sentence_as_right():
    """Both a and b find the first X, which is b's text too. Line c finds it as well, and is wrong."""
    write("src", "abc")
    np.eye(16, dtype="<f4")[[0, 0, 0]].tofile("src.bin")
    np.eye(16, dtype="<f4")[[0, 0, 1]].tofile("trg.bin")
    for repeat, flags in (("X", []), ("X ", ["--unify"])):
        write("trg", ["X", repeat, "Y"])
        assert "errors: 1=33.33%" in invoke(*LASER, "--mode", "search", "--margin", "absolute", *flags)


@pytest.fixture
def _crawled():
    """Of 300 lines, 100 are translations. Each text then has a copyright line, and its first line four times more."""
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(2, 301, 64)).astype("<f4")
    y[:100] = x[:100] + 0.7 * y[:100]
    y[300] = x[300]
    for name, rows in (("src", x), ("trg", y)):
        write(name, [*(f"{name[0]}{i}" for i in range(300)), "© 2024", *[f"{name[0]}0"] * 4])
        np.save(f"{name}.npy", rows[[*range(301), 0, 0, 0, 0]])
        Path(f"{name}.npy").rename(f"{name}.bin")


@pytest.mark.usefixtures("_crawled")
@pytest.mark.parametrize("mode", ["mine", "filter"])
def test_with_no_flags_only_translations_are_written_and_the_threshold_can_be_given_back(mode):
    printed = invoke(*ESTIMATING, "--mode", mode)
    written = table()
    assert len(written) == len(pairs())
    assert len(pairs().keys() ^ {(i, i) for i in range(100)}) <= 2
    assert pairs()[0, 0] > 1.5
    assert "1 as untranslated copies" in printed
    assert "stronger encoder" not in printed

    threshold, precision = re.search(
        r"threshold is ([\d.]+)\. The expected precision above it is (\d+)%", printed
    ).groups()
    assert int(precision) > 95
    shown = [float(score) for score in re.findall(r"^ +([\d.]+)  s\d+\n +t\d+$", printed, re.MULTILINE)]
    assert [score > float(threshold) for score in shown] == [True] * 3 + [False] * 3
    assert shown[2] == pytest.approx(min(pairs().values()), abs=1e-3)
    for given in (threshold, "auto"):
        assert ("estimated" in invoke(*ESTIMATING, "--mode", mode, "--threshold", given)) == (given == "auto")
        assert table() == written


@pytest.mark.usefixtures("_crawled")
def test_an_encoder_that_finds_nothing_is_named_as_a_cause():
    np.save("trg.npy", np.random.default_rng(1).normal(size=(305, 64)).astype("<f4"))
    Path("trg.npy").replace("trg.bin")
    assert "try a stronger encoder" in invoke(*ESTIMATING)


@pytest.mark.usefixtures("_crawled")
def test_copies_and_repeats_stay_if_asked_and_in_score_and_search():
    invoke(*ESTIMATING, "--keep-copies")
    assert table()[0][1:] == ["© 2024", "© 2024"]
    for flags in (["score"], ["search"], ["filter", "--keep-copies", "--no-unify", "--threshold=-inf"]):
        invoke(*ESTIMATING, "--mode", *flags)
        assert len(table()) == 305
    assert float(table()[0][0]) == pytest.approx(1)  # its repeats are all of its neighbours


def test_the_pairs_that_are_shown_cannot_drive_the_terminal():
    write("src", [f"\x1b]0;{i}\x07[red]" + "x" * 200 for i in range(20)])
    printed = invoke(*ESTIMATING)
    assert "too few for an expected precision" in printed
    assert "[red]" in printed
    assert not {"\x1b", "\x07"} & set(printed)
    assert "x" * 200 not in printed


def test_embeddings_may_lack_the_rows_of_blank_lines(sides):
    write("src", (line for i in range(20) for line in ("", f"s{i}", f"s{i}")))
    sides[0].repeat_interleave(2, 0).numpy().tofile("src.bin")
    invoke(*LASER, "--unify")
    assert pairs() == pytest.approx(margins.mine(*sides), abs=1e-6)


def test_a_blank_line_keeps_its_place_in_score_and_search():
    write("src", ["s0", " ", *(f"s{i}" for i in range(2, 20))])
    invoke(*LASER, "--mode", "score")
    assert len(table()) == 20
    assert table()[1] == ["nan", "", "t1"]
    assert table()[2][1:] == ["s2", "t2"]
    invoke(*LASER, "--mode", "search")
    assert [bool(line[0]) for line in table()] == [i != 1 for i in range(20)]


def test_unify_counts_equal_lines_once(sides):
    x, y = sides
    write("src", [f"s{i % 20}" for i in range(40)])
    x.repeat(2, 1).numpy().tofile("src.bin")
    invoke(*LASER, "--unify")
    assert pairs() == pytest.approx(margins.mine(x, y), abs=1e-6)


VARIANTS = ["Room 12.", "Room 12.", " Room  12.\u00a0", "room 12", "Room 7!", "Rooms 12."]


@pytest.mark.parametrize(
    ("flags", "lines", "rows"),
    [
        (["--unify-ignoring", "nothing"], [0, 2, 3, 4, 5], [1, 2, 3, 4, 5]),
        (["--unify"], [0, 3, 4, 5], [2, 3, 4, 5]),
        (["--unify-ignoring", "punctuation"], [0, 4, 5], [0, 4, 5]),
        (["--unify-ignoring", "digits"], [0, 5], [0, 5]),
    ],
)
def test_unify_merges_lines_that_are_nearly_the_same(sides, flags, lines, rows):
    """A sentence shows its first line. It has its last line's row, as in LASER, unless their words may differ."""
    x, y = sides
    targets = string.ascii_lowercase[:20]
    write("src", VARIANTS)
    write("trg", targets)
    x[:6].numpy().tofile("src.bin")
    invoke(*LASER, "--retrieval", "fwd", *flags)
    wanted = sorted(margins.mine(x[rows], y, retrieval="fwd").items())
    assert [line[1:] for line in table()] == [[VARIANTS[lines[i]], targets[j]] for (i, j), _ in wanted]
    assert [float(line[0]) for line in table()] == pytest.approx([score for _, score in wanted], abs=1e-6)
    invoke("mine", "src", "src", *LASER[3:], "--trg-embeddings", "src.bin", "--mode", "score", *flags)
    assert [line[1] for line in table()] == VARIANTS  # an aligned line keeps its own text


def test_fp16_and_npy(sides):
    x, y = (rows.half() for rows in sides)
    x.numpy().tofile("src.bin")
    np.save("trg.npy", y.float().numpy())
    invoke(*LASER, "--fp16", "--trg-embeddings", "trg.npy")
    assert pairs() == pytest.approx(margins.mine(x, y), abs=1e-6)


@pytest.mark.parametrize(
    "save",
    [
        lambda text: b"\xef\xbb\xbf" + text.replace(b"\n", b"\r\n"),
        lambda text: text.rstrip(),
        lambda text: text.replace(b"\n", b"\r"),
        lambda text: text + b"\n\n",
        lambda text: text.replace(b"\n", b"\n\n"),
        gzip.compress,
    ],
)
def test_text_as_people_save_it(sides, save):
    name = "saved.gz" if save is gzip.compress else "saved"
    Path(name).write_bytes(save(Path("src").read_bytes()))
    invoke("mine", name, *LASER[2:])
    assert pairs() == pytest.approx(margins.mine(*sides), abs=1e-6)


def test_nothing_in_a_sentence_adds_a_column_or_a_line():
    write("src", [f'"a\tb\rc\u2028ü {i}' for i in range(20)])
    with pytest.warns(UserWarning, match="has a tab"):
        invoke(*LASER, "--retrieval", "fwd")
    assert [(len(line), line[1]) for line in table()] == [(3, f'"a b c ü {i}') for i in range(20)]


def test_latin_1_passes_any_bytes_through():
    lines = ["хорошо Å 全".encode() + b"\xff %d" % i for i in range(20)]
    Path("src").write_bytes(b"\n".join(lines))
    invoke(*LASER, "--retrieval", "fwd", "--encoding", "latin-1")
    assert [line.split(b"\t")[1] for line in Path("out").read_bytes().splitlines()] == lines


def test_a_table_that_is_read_as_sentences_gets_a_warning_whose_advice_works():
    write("src.tsv", ["de-1\tEin", "de-2\tHund"])
    command = ["embed", "src.tsv", "--encoder", MODEL, "--output"]
    with pytest.warns(UserWarning, match="give --ids, and if it is a table, give --column"):
        invoke(*command, "whole.npy")
    invoke(*command, "ids.npy", "--ids")
    invoke(*command, "column.npy", "--column", 2)
    assert np.array_equal(np.load("ids.npy"), np.load("column.npy"))
    assert not np.array_equal(np.load("ids.npy"), np.load("whole.npy"))


def as_json_lines(i):
    return json.dumps({"translation": {"en": f"t{i}", "de": f"s{i}"}})


@pytest.mark.parametrize(
    ("name", "lines", "flags"),
    [
        ("both.jsonl", [as_json_lines(i) for i in range(20)], []),
        ("both.csv", ["a;b", *(f't{i};"s{i}"' for i in range(20))], ["--src-column", "b", "--trg-column", "a"]),
        ("named.tsv", ["en\tde", *(f"t{i}\ts{i}" for i in range(20))], ["--src-column", 2, "--trg-column", 1]),
        ("both.tsv", [f"t{i}\ts{i}" for i in range(20)], ["--src-column", 2, "--trg-column", 1]),
    ],
)
def test_both_sides_may_come_from_one_corpus_file(sides, name, lines, flags):
    write(name, lines)
    invoke("mine", name, name, *LASER[3:], *flags)
    assert pairs() == pytest.approx(margins.mine(*sides), abs=1e-6)


def test_a_missing_column_names_the_flag():
    write("both.jsonl", ['{"question": "s0"}'])
    with pytest.raises(MnmtError, match=r"it has 'question'.* that is --src-column"):
        invoke("mine", "both.jsonl", *LASER[2:])


def test_a_csv_file_without_a_column_is_refused():
    write("src.csv", [f"s{i},x" for i in range(20)])
    with pytest.raises(MnmtError, match=r"src\.csv would be read as plain text.* that is --src-column"):
        invoke("mine", "src.csv", *LASER[2:])
    invoke("mine", "src.csv", *LASER[2:], "--src-column", 1)
    assert pairs()


def test_advice_that_only_a_recipe_can_take_is_not_all_that_is_given():
    write("both.tsv", ['"s0"\tt0', "s1\tt1"])
    with pytest.raises(MnmtError, match="here save the column as plain text"):
        invoke("mine", "both.tsv", *LASER[2:], "--src-column", 1)


def test_embed_takes_a_language_of_a_corpus_as_its_column():
    write("both.jsonl", map(as_json_lines, range(20)))
    invoke("embed", "both.jsonl", "--column", "de", "--encoder", MODEL, "--output", "corpus.npy")
    invoke("embed", "src", "--encoder", MODEL, "--output", "plain.npy")
    assert np.array_equal(np.load("corpus.npy"), np.load("plain.npy"))


def test_mined_pairs_go_into_training_untouched():
    """The sentences could be taken for a header, for a spreadsheet's cells, for scores or for more columns."""
    sources = ["de", '"Ja"', '"Nein", sagte er', "1.5", "Tab\there", "Komm\u00a0her？"]
    targets = ["en", '"Yes"', 'He said "no"', "nan", "Line\u2028break", "نمی\u200cدانیم"]
    write("src", sources)
    write("trg", targets)
    for name in ("src.bin", "trg.bin"):
        np.eye(6, 16, dtype="<f4").tofile(name)
    invoke(*LASER, "--output", "pairs.tsv.gz")
    corpus = "[{pairs = ['de-en'], tsv = 'pairs.tsv.gz'}]"
    settings = [
        "data.clean.overlap=false",
        f"data.train={corpus}",
        f"data.valid={corpus}",
        "data.test=[]",
        "training.updates=1",
    ]
    invoke(*train_arguments(Path(), Path("run"), *settings), "--stage", "first")

    vocabulary = Vocabulary.load(Path("run/first"))
    shard = json.loads(Path("run/data/data.json").read_text(encoding="utf-8"))["shards"][0]
    tokens = np.fromfile(f"run/data/{shard['name']}.tokens", "<u2")
    offsets = np.fromfile(f"run/data/{shard['name']}.offsets", "<i8")
    taught = [vocabulary.decode(sentence.tolist()) for sentence in np.split(tokens, offsets[1:-1])]
    assert taught[0::2] == [text.replace("\t", " ") for text in sources]
    assert taught[1::2] == [text.replace("\u2028", " ") for text in targets]
    assert len(log(Path("run/first"))) == 1


def test_stored_lines_are_fetched_by_number_across_blocks(monkeypatch):
    monkeypatch.setattr(stored_lines, "_SCAN_BYTES", 5)
    monkeypatch.setattr(stored_lines, "_BLOCK", 2)
    texts = ["ü\r", "", "全部 \u2028 long", "b", "c"]
    write("lines", texts)
    lines = stored_lines.Lines.of(Path("lines"))
    assert list(lines) == texts
    chosen = lines.select(np.array([4, 0, 2, 0]))
    assert list(chosen) == ["c", texts[0], texts[2], texts[0]]
    assert chosen[1:3] == [texts[0], texts[2]]
    assert chosen[-2] == texts[2]


def test_float32_read_as_twice_as_many_float16_is_refused():
    np.random.default_rng(0).normal(size=(20, 512)).astype("<f4").tofile("src.bin")
    with pytest.raises(MnmtError, match="not finite as float16; check --fp16 and --dim"):
        invoke(*LASER, "--dim", "1024", "--fp16")


@pytest.mark.parametrize("command", [["embed", "src"], ["mine", "src", "trg", "--threshold", 0]])
def test_no_output_replaces_the_encoder_or_the_text(command):
    model = shutil.copytree(MODEL, "model")
    for taken in ("model/vocabulary.model", "src"):
        with pytest.raises(MnmtError, match="also an input"):
            invoke(*command, "--encoder", model, "--output", taken)
    write("model/result.txt", ["earlier"])
    invoke(*command, "--encoder", model, "--output", "model/result.txt")
    assert Path("model/result.txt").stat().st_size > len("earlier\n")


def test_an_empty_side_gives_an_empty_file():
    write("src", [])
    Path("src.bin").write_bytes(b"")
    invoke(*LASER)
    assert table() == []


def test_gold(sides):
    """The best three mined pairs are gold, and so is one that is not mined: 3/5 and 3/4 at five pairs."""
    mined = margins.mine(*sides)
    scores = list(mined.values())
    best = list(mined)[:3]
    not_mined = (best[0][0], best[1][1])
    for name in ("src", "trg"):
        write(name, (f"{name}-{i}\t{name[0]}{i}" for i in range(20)))
    write("gold", [f"src-{i}\ttrg-{j}" for i, j in [*best, not_mined]])
    printed = invoke(*LASER, "--gold", "gold", "--threshold", (scores[4] + scores[5]) / 2, "--output-ids")
    given, tuned = (line.split() for line in printed.splitlines() if "75.0" in line)
    assert given[-4:] == ["5", "60.00", "75.00", "66.67"]
    assert tuned[-4:] == ["3", "100.00", "75.00", "85.71"]
    assert float(tuned[-5]) == pytest.approx((scores[2] + scores[3]) / 2, abs=1e-5)
    assert table()[0][1:] == [f"src-{best[0][0]}", f"trg-{best[0][1]}"]
    write("gold", ["trg-1\tsrc-1"])
    with pytest.raises(MnmtError, match=r"line 1: src has no sentence with the ID 'trg-1'.*swap"):
        invoke(*LASER, "--gold", "gold")


def test_the_best_threshold_never_parts_equal_scores():
    """Both pairs score 1, and only the first is gold."""
    write("src", ["a1\tEins", "a2\tZwei"])
    write("trg", ["b1\tOne", "b2\tTwo"])
    write("gold", ["a1\tb1"])
    for name in ("src.bin", "trg.bin"):
        np.eye(2, 16, dtype="<f4").tofile(name)
    printed = invoke(*LASER, "--gold", "gold", "--margin", "absolute")
    (best,) = (line.split() for line in printed.splitlines() if "best F1" in line)
    assert best[-5:] == ["none", "2", "50.00", "100.00", "66.67"]


@pytest.mark.parametrize("flags", [[], ["--unify"]])
def test_gold_counts_pairs_of_ids_when_sentences_repeat(flags):
    """As BUCC's scorer would count the output. Gold has a1–b1, and the repeat a3–b3 of a2–b2, which is not gold."""
    write("src", ["a1\tEins", "a2\tZwei", "a3\tZwei"])
    write("trg", ["b1\tOne", "b2\tTwo", "b3\tTwo"])
    write("gold", ["a1\tb1", "a3\tb3"])
    for name in ("src.bin", "trg.bin"):
        np.eye(16, dtype="<f4")[[0, 1, 1]].tofile(name)
    printed = invoke(*LASER, "--gold", "gold", "--output-ids", *flags)
    assert sorted(line[1:] for line in table()) == [["a1", "b1"], ["a2", "b2"]]
    (given,) = (line.split() for line in printed.splitlines() if "as written" in line)
    assert given[-4:] == ["2", "50.00", "50.00", "50.00"]


#: Each pair but the first has the fault that it is named after.
DIRTY = {
    "none": ("Der Hund schläft heute den ganzen Tag im Garten.", "The dog is sleeping in the garden all day."),
    "duplicates": ("der Hund schläft heute den ganzen Tag im Garten", "The dog is sleeping in the garden all day!"),
    "copies": ("Berlin, 2024", "BERLIN 2024"),
    "wrong-language": ("Les enfants jouent dans la rue avec leurs amis.", "The children play in the street."),
    "held out": ("Eine Frau liest ein Buch.", "A woman is reading a book."),
    "ratio": ("Ja.", "Yes, that is what we have always said."),
}


@pytest.fixture
def _dirty():
    """Line i of one side is close to line i of the other, and the later the line, the lower its margin."""
    write("src", [source for source, _ in DIRTY.values()])
    write("trg", [target for _, target in DIRTY.values()])
    write("test.en", ["a woman is reading a book"])
    rows = np.eye(6, 16, dtype="<f4")
    rows.tofile("src.bin")
    (rows + np.eye(6, 16, 6, dtype="<f4") * np.arange(6, dtype="<f4")[:, None] / 8).tofile("trg.bin")


@pytest.mark.usefixtures("_dirty")
@pytest.mark.parametrize("mode", ["mine", "filter"])
@pytest.mark.parametrize(
    ("fault", "flags", "counted"),
    [
        ("duplicates", ["--clean", "duplicates"], "1 as duplicates"),
        ("copies", ["--clean", "copies"], "1 as untranslated copies"),
        ("wrong-language", ["--clean", "wrong-language"], "1 in the wrong language"),
        ("held out", ["--held-out", "test.en"], "1 with validation or test text"),
        ("ratio", ["--max-ratio", 3], "1 for their length ratio"),
    ],
)
def test_each_cleaning_rule_leaves_out_its_pair(mode, fault, flags, counted):
    keeps_copies = [] if fault == "copies" else ["--keep-copies"]
    printed = invoke(*LASER, "--mode", mode, "--margin", "absolute", *flags, *keeps_copies)
    assert [tuple(line[1:]) for line in table()] == [pair for name, pair in DIRTY.items() if name != fault]
    assert f"left out {counted}" in printed


@pytest.mark.usefixtures("_dirty")
def test_gold_scores_the_pairs_that_cleaning_keeps():
    for name, side in (("src", 0), ("trg", 1)):
        write(name, (f"{name}{i}\t{pair[side]}" for i, pair in enumerate(DIRTY.values())))
    write("gold", ["src0\ttrg0", "src3\ttrg3"])
    flags = ["--clean", "copies", "--clean", "duplicates", "--margin", "absolute", "--threshold", 0.98]
    given, best = (line.split()[-4:] for line in invoke(*LASER, "--gold", "gold", *flags).splitlines() if ".00" in line)
    assert given == ["1", "100.00", "50.00", "66.67"]
    assert best == ["2", "100.00", "100.00", "100.00"]


def test_filter_keeps_the_aligned_pairs_above_the_threshold_in_their_order():
    write("src", ["s0", "", *(f"s{i}" for i in range(2, 20))])
    invoke(*LASER, "--mode", "score")
    scored = table()
    threshold = float(np.nanmedian([np.float32(line[0]) for line in scored]))  # which is itself a score
    invoke(*LASER, "--mode", "filter", "--threshold", threshold)
    assert table() == [line for line in scored if float(np.float32(line[0])) > threshold]
    assert len(table()) == 9
    invoke(*LASER, "--mode", "filter", "--threshold=-inf")
    assert table() == scored[:1] + scored[2:]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--fp16"], "40 rows of 16 float16, but src has 20 lines. Its size fits --dim 16 without --fp16"),
        (["--dim", "32"], "10 rows of 32 float32, but src has 20 lines. Its size fits --dim 32 with --fp16"),
        (["--dim", "1024"], "1,280 bytes over, and src has 20 lines. Its size fits --dim 16"),
        (["--dim", "20000"], "--dim must be a whole number from 1 to 16,384"),
        (["-k", "300"], "--neighborhood must be a whole number from 1 to 256"),
        (["--output", "src"], "also an input"),
        (["--output", "."], "not a regular file"),
        (["--output", "-"], "not a regular file"),
        (["--output", "pipe"], "not a regular file"),
        (["--output", "trg.bin"], "also an input"),
        (["--held-out", "out"], "also an input"),
        (["--src-embeddings", ".out.mnmt-work/src.npy"], "removed at the end; keep it with --work"),
        (["--mode", "score", "--clean", "copies"], "no use for --clean.*--mode filter has"),
        (["--clean", "wrong-language", "--src-lang", ""], "needs --src-lang and --trg-lang"),
        (["--max-ratio", "inf"], "--max-ratio.*finite"),
        (["--src-column", "0"], "--src-column counts from 1"),
        (["--src-column", "1", "--ids"], "--src-column is for a UTF-8 table"),
        (["--no-unify", "--unify-ignoring", "digits"], "give one of them"),
        (["--keep-copies", "--clean", "copies"], "give one of them"),
        (["--whiten"], "mnmt embed --whiten"),
        (["--probes", "3"], "a setting of --approximate"),
        (["--work", "out"], "would take the place of the output"),
        (["--work", "trg"], "trg is a file, where a folder is needed"),
        (["--ids"], "src, line 1, has no tab"),
        (["--encoding", "klingon"], "klingon"),
        (["--src-embeddings", "missing"], "could not read missing"),
    ],
)
def test_bad_input_is_named_and_loses_nothing(flags, message):
    write("out", ["earlier"])
    os.mkfifo("pipe")
    before = set(Path().iterdir())
    with pytest.raises(MnmtError, match=message):
        invoke(*LASER, *flags)
    assert table() == [["earlier"]]
    assert set(Path().iterdir()) == before


def test_a_second_command_leaves_the_first_ones_work_alone(sides, monkeypatch):
    """The second starts while the first is about to write."""
    scored_pairs = output.scored_pairs

    def meanwhile(*arguments, **options):
        with pytest.raises(MnmtError, match=r"another process is writing to \.out\.mnmt-work"):
            invoke("mine", "trg", "src", *LASER[3:])
        return scored_pairs(*arguments, **options)

    monkeypatch.setattr(output, "scored_pairs", meanwhile)
    invoke(*LASER)
    assert [line[1][0] for line in table()] == ["s"] * len(table())
    assert pairs() == pytest.approx(margins.mine(*sides), abs=1e-6)


def test_output_appears_whole_or_not_at_all(monkeypatch):
    def fills_the_disk(*_, **__):
        yield "1.0\ta\tb"
        raise OSError("No space left on device")

    write("out", ["earlier"])
    monkeypatch.setattr(output, "scored_pairs", fills_the_disk)
    with pytest.raises(MnmtError, match="No space left"):
        invoke(*LASER)
    assert table() == [["earlier"]]
    assert [path.suffix for path in Path(".out.mnmt-work").glob("*/[!.]*")] == [".safetensors"]  # only the search stays


def test_sigterm_saves_the_search_and_the_same_command_finishes(sides, monkeypatch):
    work = Exact.run

    def terminated(self, blocks, task):
        yield from work(self, blocks, task)
        signal.raise_signal(signal.SIGTERM)

    handler = signal.getsignal(signal.SIGTERM)
    with monkeypatch.context() as patch:
        patch.setattr(Exact, "run", terminated)
        patch.setattr("sys.argv", ["mnmt", *LASER])
        patch.setenv("HF_HUB_DISABLE_PROGRESS_BARS", "1")  # which `main` would set for good
        try:
            with pytest.raises(SystemExit, match="143"):
                main()
        finally:
            signal.signal(signal.SIGTERM, handler)
    assert not Path("out").exists()
    assert [path.suffix for path in Path(".out.mnmt-work").glob("*/[!.]*")] == [".safetensors"]
    invoke(*LASER)
    assert pairs() == pytest.approx(margins.mine(*sides), abs=1e-6)
    assert not Path(".out.mnmt-work").exists()


def test_two_columns_of_one_table_agree_on_its_header():
    """Only one of the two titles is known, so both sides take the row for a pair."""
    write("both.tsv", ["English\tDeutsch", *(f"t{i}\ts{i}" for i in range(1, 20))])
    invoke("mine", "both.tsv", "both.tsv", *ESTIMATING[3:], "--src-column=2", "--trg-column=1", "--mode=score")
    assert [row[1:] for row in table()] == [["Deutsch", "English"], *([f"s{i}", f"t{i}"] for i in range(1, 20))]
