"""A file that could be read in two ways gives the clean file's pairs, or an error that names the cause."""

import gzip
import io
import json
import os
import signal
import zipfile

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import mnmt
from mnmt import MnmtError, Translator
from mnmt.data import text
from mnmt.data.corpus import Corpus
from mnmt.data.formats.quoting import scored_row
from mnmt.data.formats.reader import read_sentences
from mnmt.data.spaces import one_line
from mnmt.support import terminal
from mnmt.training.recipe_file import parse_recipe

PAIRS = [("The dog.", "Der Hund."), ("A cat.", "Eine Katze."), ("Yes.", "Ja, schön.")]


@pytest.fixture
def read(tmp_path):
    def read(name, content, pair="en-de", **keys):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return list(Corpus(pairs=[pair], file=name, **keys).bitext(pair, tmp_path))

    return read


@pytest.mark.parametrize("labels", ["eng\tdeu", "English\tGerman"])
def test_languages_in_every_row_are_no_header(read, labels):
    rows = "".join(f"{labels}\t{x}\t{y}\n" for x, y in PAIRS)
    with pytest.raises(MnmtError, match="`columns`"):
        read("x.tsv", rows)
    assert read("x.tsv", rows, columns=[3, 4]) == PAIRS
    titled = "lang1\tlang2\ttext1\ttext2\n" + rows
    with pytest.raises(MnmtError, match="`columns`"):
        read("x.tsv", titled)
    assert read("x.tsv", titled, columns=["text1", "text2"]) == PAIRS


@pytest.mark.parametrize(
    ("title", "message"), [("Indonesian", "'id' and 'Indonesian' could each be id"), ("indo", "may only number")]
)
def test_row_numbers_are_not_taken_for_indonesian(read, title, message):
    table = f"id,English,{title}\n" + "".join(f's{i},{x},"{y}"\n' for i, (x, y) in enumerate(PAIRS))
    records = "".join(json.dumps({"id": f"s{i}", "English": x, title: y}) + "\n" for i, (x, y) in enumerate(PAIRS))
    for name, content in [("x.csv", table), ("x.jsonl", records)]:
        with pytest.raises(MnmtError, match=message):
            read(name, content, "en-id")
        assert read(name, content, "en-id", columns=["English", title]) == PAIRS


def test_id_among_other_codes_is_indonesian(read):
    assert read("x.tsv", "en\tfr\tid\tpt-BR\n" + "".join(f"{x}\t-\t{y}\t-\n" for x, y in PAIRS), "en-id") == PAIRS


def test_a_field_called_text_does_not_hide_a_languages_own(tmp_path):
    path = tmp_path / "x.jsonl"
    path.write_text(json.dumps({"text": "a note", "en": "The dog.", "de": "Der Hund."}))
    with pytest.raises(MnmtError, match="'text' and 'en' could each be en"):
        list(read_sentences(path, "en"))
    assert list(read_sentences(path, "en", "en")) == ["The dog."]
    path.write_text(json.dumps({"id": "7", "text": "Anjing."}))
    assert list(read_sentences(path, "id")) == ["Anjing."]


def test_two_segments_with_one_id_are_refused(read):
    segments = '<seg id="1">A.</seg><seg id="1">B.</seg>'
    document = f'<dataset><doc id="d"><src lang="en">{segments}</src><ref lang="de">{segments}</ref></doc></dataset>'
    with pytest.raises(MnmtError, match="document 'd' has two segments whose id is '1'"):
        read("x.xml", document)


def sgml(tmp_path, body, head="", encoding="utf-8"):
    (tmp_path / "x.xml").write_bytes(f"{head}<mteval>\n{body}\n</mteval>".encode(encoding))
    return list(read_sentences(tmp_path / "x.xml"))


def test_a_comment_never_takes_the_end_of_a_sentence(tmp_path):
    body = "<seg>Type <!-- to begin.</seg>\n<!-- <seg>Gone.</seg> -->\n<seg>Between.</seg>\n<seg>Type --> to end.</seg>"
    assert sgml(tmp_path, body) == ["Type <!-- to begin.", "Between.", "Type --> to end."]
    assert len(sgml(tmp_path, f"<seg>{'<!-- <![CDATA[ ' * 50_000}</seg>" + "<seg><!--</seg>" * 20_000)) == 20_001
    with pytest.raises(MnmtError, match="line 3, begins a comment that has no -->"):
        sgml(tmp_path, "<seg>A.</seg>\n<!-- <seg>B.</seg>")


@pytest.mark.parametrize("saved_as", ["iso-8859-1", "utf-8"])
def test_markup_that_declares_latin_1(tmp_path, saved_as):
    assert sgml(tmp_path, "<seg>Schön.</seg>", '<?xml version="1.0" encoding="ISO-8859-1"?>\n', saved_as) == ["Schön."]


@pytest.mark.parametrize("name", ["x.csv", "x.json"])
def test_a_table_is_not_read_as_plain_text(tmp_path, name):
    (tmp_path / name).write_text('{"text": "Yes."}\n' if name == "x.json" else "text\nYes.\n")
    with pytest.raises(MnmtError, match=r"would be read as plain text.*`column`"):
        list(read_sentences(tmp_path / name))
    assert list(read_sentences(tmp_path / name, column="text")) == ["Yes."]


SENTENCES = st.lists(st.sampled_from(['"', '""', "Hi", " ", ",", "en", "de", "1", "source", "\ufeff"]), min_size=1)
SENTENCES = SENTENCES.map("".join).map(one_line).filter(bool) | st.just('"Hi ""you"""')


@given(st.lists(st.tuples(SENTENCES, SENTENCES), min_size=1, max_size=4), st.sampled_from(["1.25", "-0.5", "1e-05"]))
def test_mined_pairs_read_back_as_they_were(read, pairs, score):
    assert read("x.tsv", "".join(f"{scored_row(score, *pair)}\n" for pair in pairs)) == pairs


def test_mined_pairs_that_a_spreadsheet_may_have_saved(read):
    row = '1.25\t"Say ""hi""."\tSag hallo.'
    assert read("x.tsv", f"{row}\r\n") == [('Say "hi".', "Sag hallo.")]
    with pytest.raises(MnmtError, match="may or may not belong"):
        read("x.tsv", f"{row}\n")


def test_a_zip_of_tmx(read):
    units = "".join(
        f'<tu><tuv xml:lang="en"><seg>{x}</seg></tuv><tuv xml:lang="de"><seg>{y}</seg></tuv></tu>' for x, y in PAIRS
    )
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        archive.writestr("README", "")
        archive.writestr("de-en.tmx", f"<tmx><body>{units}</body></tmx>")
    assert read("x.tmx.zip", content.getvalue()) == PAIRS


def test_parquet_with_a_time_that_python_cannot_hold(read):
    arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    english, german = zip(*PAIRS, strict=True)
    times = arrow.array([2**60 + 1] * 3, arrow.timestamp("us"))
    table = arrow.table({"seen": times, "en": english, "de": arrow.array(german).dictionary_encode()})
    parquet.write_table(table, content := io.BytesIO())
    assert read("x.parquet", content.getvalue()) == PAIRS
    with pytest.raises(MnmtError, match="'seen' is not a sentence"):
        read("x.parquet", content.getvalue(), columns=["seen", "de"])


def test_a_very_long_csv_cell_is_only_a_long_sentence(read):
    assert read("x.csv", f'en,de\n"{"a" * 200_000}",b\n') == [("a" * 200_000, "b")]


@pytest.mark.parametrize("reader", [text.read_lines, text.read_file_blocks])
def test_an_endless_line_is_refused_by_its_number(tmp_path, monkeypatch, reader):
    monkeypatch.setattr(text, "LONGEST_LINE", 1000)
    (tmp_path / "x.gz").write_bytes(gzip.compress(b"a" * 1000 + b"\r\n" + b"b" * 10**7)[:-99])  # its end is never read
    with pytest.raises(MnmtError, match=r"x\.gz, line 2, has over 1,000 characters"):
        list(reader(tmp_path / "x.gz"))


def test_a_recipe_that_nests_without_end():
    with pytest.raises(MnmtError, match=r"x\.toml, line 2, nests more than 16"):
        parse_recipe("# [[[\nseed = " + "[" * 1000 + "]" * 1000, [], "x.toml")
    with pytest.raises(MnmtError, match="an override, line 1, nests"):
        mnmt.load_recipe("multi30k", ["seed=" + "{a=" * 1000])
    assert mnmt.load_recipe("multi30k", [f"data.folder='{'[' * 99}'"]).data.folder.name == "[" * 99


def test_a_paths_control_characters_do_not_reach_the_terminal(capsys):
    terminal.console.print("there is no \x1b]0;title\x07\x9b2J\r")
    assert capsys.readouterr().err == "there is no \\x1b]0;title\\x07\\x9b2J\\x0d\n"


def test_a_long_step_reports_into_a_pipe(monkeypatch, capsys):
    monkeypatch.setattr(terminal, "_SECONDS_BETWEEN_LINES", 0)
    with terminal.progress_bar() as bar:
        bar.advance(bar.add_task("encoding", total=2000), 1500)
    assert capsys.readouterr().err.startswith("encoding: 1,500 of 2,000")


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_translates(trained, set_threads):
    set_threads(2)
    torch.ones(2**20).sum()  # so the threads are there
    translator = Translator.load(trained / "first", device="cpu")
    lines = ["The dog sees the king."] * 99
    wanted = translator.translate(lines, to="de")
    if (child := os.fork()) == 0:
        signal.alarm(20)
        os._exit(translator.translate(lines, to="de") != wanted)
    assert os.waitpid(child, 0)[1] == 0
