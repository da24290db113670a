"""What `prepare` leaves out of a corpus and says about it, and how often the rest is drawn."""

import collections
import itertools
import random
import shutil

import numpy as np
import pytest

import mnmt
from mnmt import MnmtError
from mnmt.data import cleaning
from mnmt.data.batching import Position, training_batches
from mnmt.data.corpus import CleanSettings
from mnmt.data.prepared import PreparedData
from mnmt.data.sources import Bitext
from tiny import make_recipe

GOOD = ("The dog runs across the street.", "Der Hund läuft über die Straße.")
#: By the key that leaves it out.
FAULTY = {
    "overlap": ("A cat sleeps in the sun.", "eine  KATZE schläft"),
    "copies": ("www.mnmt 2024", "WWW.MNMT 2024"),
    "wrong_language": ("The children are playing in the garden.", "Les enfants jouent dans le jardin de la maison."),
    "duplicates": ("the dog runs across the street", "Der Hund läuft über die Straße!"),
    "max_ratio": ("Yes.", "Ja, das ist eine sehr gute Frage, die wir heute noch nicht beantworten können."),
}


def write_tsv(path, rows):
    path.write_text("".join(f"{x}\t{y}\n" for x, y in rows), encoding="utf-8")


@pytest.fixture
def prepare(tmp_path):
    """Prepares train*.tsv, with a validation pair and a test pair."""
    write_tsv(tmp_path / "valid.tsv", [("A bird sings.", "Ein Vogel singt.")])
    write_tsv(tmp_path / "test.tsv", [("A cat sleeps.", "Eine Katze schläft.")])
    corpora = [f'data.{split}=[{{pairs = ["en-de"], tsv = "{split}*.tsv"}}]' for split in ("train", "valid", "test")]

    def prepare(*overrides):
        mnmt.prepare(make_recipe(tmp_path, "data.max_length=99", *corpora, *overrides), tmp_path / "run")
        return PreparedData(tmp_path / "run" / "data")

    return prepare


def pairs_of(data, stream):
    return [tuple(data.vocabulary.decode(side.tolist()) for side in stream.pair(i)) for i in range(len(stream))]


@pytest.mark.parametrize("key", FAULTY)
def test_each_key_leaves_out_its_own_kind(tmp_path, prepare, key):
    write_tsv(tmp_path / "train.tsv", [GOOD, *FAULTY.values()])
    data = prepare("data.clean.overlap=false", f"data.clean.{key}={3 if key == 'max_ratio' else 'true'}")
    kept = [tuple(" ".join(side.split()) for side in pair) for name, pair in FAULTY.items() if name != key]
    assert pairs_of(data, data.streams("train")[0]) == [GOOD, *kept]
    assert data.manifest.shards[0].cleaned == {key: 1}


def test_the_log_counts_each_kind_by_file(tmp_path, prepare, capsys):
    write_tsv(tmp_path / "train1.tsv", [GOOD, FAULTY["overlap"], FAULTY["max_ratio"], ("", "")])
    write_tsv(tmp_path / "train2.tsv", [GOOD, FAULTY["duplicates"], FAULTY["copies"], FAULTY["wrong_language"]])
    prepare("data.clean={duplicates = true, copies = true, overlap = true, wrong_language = true, max_ratio = 3}")
    assert capsys.readouterr().err.replace(f"{tmp_path}/", "").splitlines()[1:4] == [
        "train1.tsv: of 4 en-de pairs, left out 1 with validation or test text, 1 for their length ratio",
        "train2.tsv: of 4 en-de pairs, left out 1 as untranslated copies, 1 in the wrong language, 2 as duplicates",
        "train en-de: 1 pairs kept, 1 dropped as empty, 0 as too long, 6 by data.clean",
    ]


def test_a_test_set_that_comes_later_was_not_checked(tmp_path, prepare, capsys):
    write_tsv(tmp_path / "train.tsv", [GOOD])
    prepare()
    prepare()
    assert "warning" not in capsys.readouterr().err
    write_tsv(tmp_path / "test2.tsv", [GOOD])
    prepare()
    assert "test2.tsv came into data.test after the data was prepared" in capsys.readouterr().err


def test_a_language_that_cannot_be_identified_is_kept(tmp_path, prepare, capsys):
    write_tsv(tmp_path / "train.tsv", [FAULTY["wrong_language"]])
    pairs = [f'data.{split}.0.pairs=["en-elvish"]' for split in ("train", "valid", "test")]
    assert prepare("data.clean.wrong_language=true", *pairs).manifest.shards[0].pairs == 1
    assert "cannot identify elvish" in capsys.readouterr().err


def test_monolingual_text_is_cleaned_too(tmp_path, prepare):
    write_tsv(tmp_path / "train.tsv", [GOOD])
    (tmp_path / "de").write_text("Eins.\nEin Vogel singt!\nZwei.\neins\n", encoding="utf-8")
    data = prepare(
        'data.monolingual=[{languages = ["de"], files = "de", join = 1}]',
        "data.clean={duplicates = true, overlap = true, copies = true, max_ratio = 9}",
    )
    (shard,) = data.manifest.monolingual
    assert (shard.examples, shard.cleaned) == (2, {"overlap": 1, "duplicates": 1})


def test_duplicates_are_found_across_corpora_unless_a_stage_could_choose_between_them(tmp_path, prepare):
    write_tsv(tmp_path / "a.tsv", [GOOD])
    write_tsv(tmp_path / "b.tsv", [GOOD[::-1], ("Ja.", "Yes.")])
    corpora = '{pairs = ["en-de"], tsv = "a.tsv"}, {pairs = ["de-en"], tsv = "b.tsv"}'
    named = '{pairs = ["en-de"], tsv = "a.tsv", name = "own"}'
    data = prepare(f"data.train=[{corpora}, {named}]", "data.clean.duplicates=true")
    assert [shard.cleaned for shard in data.manifest.shards[:3]] == [{}, {"duplicates": 1}, {}]


def test_duplicates_among_more_rows_than_are_sorted_at_once(tmp_path, monkeypatch):
    monkeypatch.setattr(cleaning, "_HASHES", 100)
    monkeypatch.setattr(cleaning, "_CHUNK", 64)
    rng = random.Random(0)
    files = [[(f"a{rng.randrange(30)}", f"b{rng.randrange(30)}") for _ in range(size)] for size in (300, 0, 500)]
    for i, rows in enumerate(files):
        write_tsv(tmp_path / str(i), rows)
    bitext = Bitext("en", "de", tuple(tmp_path / str(i) for i in range(3)), both_ways=True)
    with cleaning.judge([bitext], CleanSettings(duplicates=True), set(), tmp_path) as (shards,):
        assert list(itertools.chain(*shards)) == list(dict.fromkeys(itertools.chain(*files)))


def test_ascii_and_other_text_have_one_fingerprint():
    for character in map(chr, range(128)):
        assert cleaning.fingerprint(f"A{character}b") == cleaning.fingerprint(f"Ａ{character}b\u00a0")


@pytest.mark.parametrize(
    ("rows", "overrides", "message"),
    [
        ([], [], r"there is no en-de pair of sentences in \S+train\.tsv$"),
        ([("", ""), ("a", " ")], [], r"there is no en-de pair of sentences in \S+train\.tsv$"),
        ([("a", "a")], ["data.clean.copies=true"], r"train\.tsv that data\.clean keeps"),
        ([("a" * 5000, "b" * 5000)], [], "no sentence of up to 4192 bytes.*a sentence on each line"),
        ([("\x01", "\x02")], ["data.normalization=nmt_nfkc"], "nothing is left of the text after data.normalization"),
    ],
)
def test_a_corpus_with_nothing_to_learn_from(tmp_path, prepare, rows, overrides, message):
    write_tsv(tmp_path / "train.tsv", rows)
    with pytest.raises(MnmtError, match=message):
        prepare(*overrides)


@pytest.mark.parametrize("kind", ["bpe", "unigram"])
def test_more_characters_than_pieces(tmp_path, prepare, kind):
    write_tsv(tmp_path / "train.tsv", [("a", chr(0x4E00 + i)) for i in range(300)])
    with pytest.raises(MnmtError, match=r"data\.vocab_size = 500: the text's characters, .* need 563 pieces. Raise it"):
        prepare(f"data.vocab_type={kind}")
    assert len(prepare(f"data.vocab_type={kind}", "data.vocab_size=563").vocabulary) == 563


def test_a_wildcard_that_matches_one_text_twice_warns(tmp_path, prepare, capsys):
    write_tsv(tmp_path / "train.tsv", [GOOD])
    write_tsv(tmp_path / "train_copy.tsv", [GOOD])
    prepare()
    assert f"train_copy.tsv has the same text as {tmp_path}/train.tsv" in capsys.readouterr().err


@pytest.mark.parametrize(("start", "fix"), [("", "[2, 1]"), ("1.5\t", "[3, 2]")])
def test_columns_in_the_other_order_warn(tmp_path, prepare, capsys, start, fix):
    write_tsv(tmp_path / "train.tsv", [(start + GOOD[1], GOOD[0])] * 50)
    prepare()
    (warning,) = (line for line in capsys.readouterr().err.splitlines() if "what is read as en looks like de" in line)
    assert fix in warning
    shutil.rmtree(tmp_path / "run")
    data = prepare(f"data.train.0.columns={fix}")
    assert pairs_of(data, data.streams("train")[0])[0] == GOOD
    assert "warning" not in capsys.readouterr().err


def test_a_new_shard_is_other_data(tmp_path, prepare):
    write_tsv(tmp_path / "train1.tsv", [GOOD])
    prepare()
    write_tsv(tmp_path / "train2.tsv", [("Yes.", "Ja.")])
    with pytest.raises(MnmtError, match=r"Changed: the text of \S+train2\.tsv\. "):
        prepare()


def test_a_weight_multiplies_how_often_a_corpus_is_drawn(tmp_path, prepare):
    write_tsv(tmp_path / "large.tsv", [GOOD] * 60)
    write_tsv(tmp_path / "small.tsv", [("Yes.", "Ja.")] * 10)
    large = '{pairs = ["en-de"], tsv = "large.tsv", name = "web", both_ways = false}'
    small = '{pairs = ["en-de"], tsv = "small.tsv", name = "own", both_ways = false, weight = 4}'
    data = prepare(f"data.train=[{large}, {small}]")
    batches = training_batches(data.streams("train"), 500, 1.0, 1, Position())
    window = [batch.streams for _, batch in itertools.takewhile(lambda item: item[0].window == 0, batches)]
    assert collections.Counter(np.concatenate(window).tolist()) == {0: 42, 1: 28}  # 70 pairs, as 60 to 4 × 10
    assert [len(stream) for stream in data.streams("train", ["own"])] == [10]
    assert len(data.streams("valid", ["own"])) == 2  # none has that name, so all validate


def test_a_test_set_that_is_not_there_yet_is_only_a_warning(tmp_path, prepare, capsys):
    write_tsv(tmp_path / "train.tsv", [GOOD, ("a bird sings", "Es singt.")])
    (tmp_path / "test.tsv").unlink()
    assert prepare().manifest.shards[0].cleaned == {"overlap": 1}
    assert "warning: data.test cannot be scored as it is" in capsys.readouterr().err
