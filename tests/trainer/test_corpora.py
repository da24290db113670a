"""Corpora in the formats that they come in."""

import csv
import gzip
import io
import json
import zipfile

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import parquet
from typer.testing import CliRunner

import manual
import mnmt
from mnmt import MnmtError
from mnmt.cli.main import app
from mnmt.data import text
from mnmt.data.corpus import find_bitexts, find_texts
from mnmt.data.prepared import PreparedData
from mnmt.data.sources import require_files
from mnmt.data.text import read_lines
from tiny import make_recipe

PAIRS = [
    ("A dog runs, barks; and stops.", "Ein Hund läuft, bellt; und hält an."),
    ('"Tom & Jerry" is on.', "„Tom & Jerry“ läuft."),
    ("1 < 2", 'Er sagt "ja".'),
]
ENGLISH = [en for en, _ in PAIRS]
GERMAN = [de for _, de in PAIRS]


def escaped(sentence):
    return sentence.replace("&", "&amp;").replace("<", "&lt;")


def lines(rows):
    return "".join(f"{row}\n" for row in rows)


def tsv(rows):
    return lines("\t".join(row) for row in rows)


def spreadsheet(rows, **options):
    out = io.StringIO()
    csv.writer(out, **options).writerows(rows)
    return out.getvalue()


def zipped(members):
    out = io.BytesIO()
    with zipfile.ZipFile(out, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return out.getvalue()


def as_parquet(records):
    out = io.BytesIO()
    parquet.write_table(pa.Table.from_pylist(records), out, row_group_size=2)
    return out.getvalue()


def segments(sentences, escape=escaped):
    return lines(f'<seg id="{i}"> {escape(sentence)} </seg>' for i, sentence in enumerate(sentences, 1))


def tmx(encoding="UTF-8"):
    units = lines(
        f'<tu><prop type="x">note</prop><tuv xml:lang="de-DE"><seg>{escaped(de)}</seg></tuv>'
        f'<tuv xml:lang="EN-us"><seg><bpt i="1">&lt;b></bpt><hi>{escaped(en)}</hi><ept i="1">&lt;/b></ept></seg></tuv>'
        "</tu>"
        for en, de in PAIRS
    )
    head = f'<?xml version="1.0" encoding="{encoding}"?>\n<!DOCTYPE tmx SYSTEM "tmx14.dtd">\n'
    return f'{head}<tmx version="1.4"><header srclang="en"/><body>{units}</body></tmx>'.encode(encoding)


WMT = f"""<?xml version="1.0" encoding="utf-8"?>
<dataset id="newstest"><collection id="general">
<doc id="a" origlang="en">
<src lang="en"><p>{segments(ENGLISH)}</p></src>
<ref lang="de" translator="A"><p>{segments(GERMAN)}</p></ref>
<ref lang="de" translator="B"><p>{segments(["eins", "zwei", "drei"])}</p></ref>
<hyp lang="de" system="x"><p>{segments(["x", "y", "z"])}</p></hyp>
</doc>
<doc id="b" testsuite="probes"><src lang="en"><p>{segments(["probe"])}</p></src></doc>
</collection></dataset>
"""
NESTED = [{"id": str(i), "translation": {"de": de, "en": en}} for i, (en, de) in enumerate(PAIRS)]
FLAT = [{"id": i, "deu_Latn": de, "eng_Latn": en} for i, (en, de) in enumerate(PAIRS)]
VARIABLE = [{"translation": {"language": ["de", "en"], "translation": [de, en]}} for en, de in PAIRS]
SWAPPED = [(de, en) for en, de in PAIRS]
OPUS = {"README": "x", "Books.de-en.de": lines(GERMAN), "Books.de-en.en": lines(ENGLISH), "Books.de-en.ids": "1"}


@pytest.fixture
def save(tmp_path):
    def save(name, content):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())

    return save


@pytest.fixture
def read(tmp_path):
    """The pairs of the corpus that these keys give in a recipe."""

    def read(keys, pairs='["en-de"]'):
        recipe = make_recipe(tmp_path, f"data.train=[{{pairs = {pairs}, {keys}}}]")
        bitexts = find_bitexts(recipe.data.train, tmp_path)
        require_files([path for bitext in bitexts for path in bitext.paths])
        return [pair for bitext in bitexts for pair in bitext]

    return read


ONE_FILE = {
    "nested.jsonl": lines(map(json.dumps, NESTED)),
    "flat.ndjson": "\ufeff" + "\r\n\r\n".join(json.dumps(record, ensure_ascii=False) for record in FLAT),
    "variable.json": lines(map(json.dumps, VARIABLE)),
    "packed.JSONL.gz": gzip.compress(lines(map(json.dumps, NESTED)).encode()),
    "nested.parquet": as_parquet(NESTED),
    "flat.parquet": as_parquet(FLAT),
    "memory.tmx": tmx(),
    "wide.tmx": tmx("UTF-16"),
    "memory.tmx.gz": gzip.compress(tmx()),
    "wmt.xml": WMT,
    "de-en.txt.zip": zipped(OPUS | {"__MACOSX/._Books.de-en.de": "\0"}),
    "bare.csv": spreadsheet(PAIRS),
    "header.csv": "\ufeff" + spreadsheet([("de", "en"), *SWAPPED]),
    "semicolons.csv": spreadsheet([("German", "English text"), *SWAPPED], delimiter=";", quoting=csv.QUOTE_ALL),
    "indexed.csv": spreadsheet([("", "target", "source", ""), *((i, *row, "") for i, row in enumerate(SWAPPED))]),
    "mac.csv": spreadsheet([("de", "en"), *SWAPPED], lineterminator="\r"),
    "doubled-returns.csv": spreadsheet([("de", "en"), *SWAPPED], lineterminator="\r\r\n", quoting=csv.QUOTE_ALL),
    "bare.tsv": tsv(PAIRS),
    "header.tsv": tsv([("DE", "EN"), *SWAPPED]),
    "joined.tsv": tsv([("de", "en"), SWAPPED[0], ("de", "en"), *SWAPPED[1:]]),
    "excel.tsv": spreadsheet(PAIRS, delimiter="\t"),
    "mined.tsv": tsv((score, *pair) for score, pair in zip(["1.25", "1e-05", "-0.5"], PAIRS, strict=True)),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", ONE_FILE)
def test_a_file_is_read_by_its_suffix(save, read, name):
    save(name, ONE_FILE[name])
    assert read(f'file = "{name}"') == PAIRS
    if name.endswith(".tsv"):
        assert read(f'tsv = "{name}"') == PAIRS


def sgml(sentences):
    """WMT's leaves & and < as they are."""
    return f'<refset setid="x">\n<DOC docid="1">\n<p>\n{segments(sentences, str)}</p>\n</DOC>\n</refset>\n'


def iwslt_xml(sentences):
    return (
        '<?xml version="1.0" encoding="UTF-8"?>\n<mteval>\n<srcset setid="x">\n<doc docid="535" genre="lectures">\n'
        f"<url>x</url>\n<description>Not scored</description>\n<title>Nor this</title>\n{segments(sentences)}"
        "</doc>\n</srcset>\n</mteval>\n"
    )


def train_tags(sentences):
    title, description, sentence = map(escaped, sentences)
    return (
        '<doc docid="1" genre="lectures"> \n<url>x</url> \n<keywords>talks</keywords> \n<speaker>A</speaker> \n'
        f"<talkid>1</talkid> \n<title>{title}</title> \n<description>{description} </description> \n {sentence} \n"
        '<reviewer href="x">B</reviewer> \n<translator href="x">C</translator> \n</doc> \n'
    )


@pytest.mark.parametrize("markup", [lines, sgml, iwslt_xml, train_tags])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_markup_is_not_taken_for_sentences(save, read, markup, line_end):
    save("x.en", "\ufeff" + markup(ENGLISH).replace("\n", line_end))
    save("x.de", markup(GERMAN))
    assert read('files = "x.{lang}"') == PAIRS


def test_sentences_about_markup_stay(save, read):
    sentences = ["<doc> opens a document.", "<title> names it."]
    save("x.en", lines(sentences))
    save("x.de", lines(sentences))
    assert [en for en, _ in read('files = "x.{lang}"')] == sentences


@pytest.mark.parametrize(
    "keys",
    [
        'files = ["source.txt", "reference.sgm"]',
        'files = { de = "reference.sgm", en = "source.txt" }',
        'files = "{lang}-{other}/{sorted}.{first}2{second}"',
        'files = "shards/*.{lang}"',
        'files = "**/?.{lang}"',
        'file = "parts/train-*.parquet"',
        'file = "odd[1].tsv"',
        'tsv = "wide.txt", columns = [4, 2]',
        'tsv = "wide.txt", columns = { en = 4, de = 2 }',
        'tsv = "bars.txt", delimiter = "|"',
        'file = "named.jsonl", columns = ["input", "output"]',
        'file = "named.csv", columns = "{lang}_sentence_1"',
        'files = ["named.csv", "named.jsonl"], columns = ["en_sentence_1", "output"]',
        'file = "two.zip", columns = "b.{lang}"',
    ],
)
def test_keys_that_say_where_the_sentences_are(save, read, keys):
    save("source.txt", lines(ENGLISH))
    save("reference.sgm", sgml(GERMAN))
    save("en-de/de-en.en2de", lines(ENGLISH))
    save("de-en/de-en.en2de", lines(GERMAN))
    for i, (en, de) in enumerate(PAIRS):
        save(f"shards/{i}.en", en)
        save(f"shards/{i}.de", de)
        save(f"parts/train-{i}.parquet", as_parquet([NESTED[i]]))
    save("shards/._0.en", "\0")
    save("odd[1].tsv", tsv(PAIRS))
    save("wide.txt", tsv(("7", de, "8", en) for en, de in PAIRS))
    save("bars.txt", lines(map("|".join, PAIRS)))
    save("named.jsonl", lines(json.dumps({"output": de, "input": en}) for en, de in PAIRS))
    save("named.csv", spreadsheet([("de_sentence_1", "en_sentence_1"), *SWAPPED]))
    save("two.zip", zipped({"a.en": "x", "a.de": "y", "b.en": lines(ENGLISH), "b.de": lines(GERMAN)}))
    assert read(keys) == PAIRS


def test_one_table_serves_several_pairs(save, read):
    save("all.csv", "fr,de,en\nun,eins,one\n,zwei,two\n")
    pairs = read('file = "all.csv"', pairs='["en-de", "en-fr"]')
    assert pairs == [("one", "eins"), ("two", "zwei"), ("one", "un"), ("two", "")]
    save("all.csv", "one,eins\n")
    with pytest.raises(MnmtError, match="has no en with de; it has 'one', 'eins'"):
        read('file = "all.csv"', pairs='["en-de", "en-fr"]')


def test_another_reference_of_wmt(save, read):
    save("wmt.xml", WMT)
    assert [de for _, de in read('file = "wmt.xml", columns = ["en", "ref:B"]')] == ["eins", "zwei", "drei"]


def test_a_record_without_a_language_shifts_nothing(save, read):
    records = [{"en": "a", "fr": "b"}, {"en": "c", "de": None}, {"en": "two\nlines", "de": "d\0e"}]
    save("x.jsonl", lines(map(json.dumps, records)))
    assert read('file = "x.jsonl"') == [("", ""), ("", ""), ("two lines", "d e")]


def test_a_shard_without_its_partner_shifts_nothing(save, read):
    for name in ("0.en", "1.en", "1.de", "2.de"):
        save(name, "x\n")
    with pytest.raises(MnmtError, match=r"there is no \S+/0\.de, \S+/2\.en\."):
        read('files = "*.{lang}"')


@pytest.mark.parametrize(
    ("name", "content", "keys"),
    [
        ("de.jsonl", lines(json.dumps({"url": "x", "text": de}) for de in GERMAN), ""),
        ("de.parquet", as_parquet(NESTED), ""),
        ("de.zip", zipped(OPUS), ""),
        ("de.sgm", sgml(GERMAN), ""),
        ("de.xml", WMT, ""),
        ("de.csv", spreadsheet([("id", "body"), *enumerate(GERMAN)]), ', column = "body"'),
        ("de.tsv", tsv(("7", de) for de in GERMAN), ", column = 2"),
    ],
    ids=lambda value: value if value[:3] == "de." else "",
)
def test_monolingual_text_has_the_same_formats(tmp_path, save, name, content, keys):
    save(name, content)
    recipe = make_recipe(tmp_path, f'data.monolingual=[{{languages = ["de"], files = "{name}"{keys}}}]')
    (found,) = find_texts(recipe.data.monolingual, tmp_path)
    assert list(found) == GERMAN


def test_quotation_marks_that_may_be_text_need_the_key(save, read):
    save("x.tsv", 'Yes.\tJa.\n"No."\t"Nein."\n')
    with pytest.raises(MnmtError, match=r'x\.tsv, line 2, .*quoting = "spreadsheet".*quoting = "none"'):
        read('tsv = "x.tsv"')
    assert read('tsv = "x.tsv", quoting = "spreadsheet"')[1] == ("No.", "Nein.")
    assert read('tsv = "x.tsv", quoting = "none"')[1] == ('"No."', '"Nein."')


@pytest.mark.parametrize(
    "rows",
    [
        [('"Come in, he said.', "Herein."), ("Thanks.", 'Danke."')],
        [('"Yes," he said, "no."', '"Ja"'), ('"No."', '"Nein."')],
        [("1.3", '"Yes."', '"Ja."'), ("1.2", "English", "German"), ("nan", "No.", "")],
        [("Hi", "Hallo"), ("de", "von")],
    ],
)
def test_rows_that_only_look_quoted_or_like_a_header_stay_whole(save, read, rows):
    save("x.tsv", tsv(rows))
    assert read('tsv = "x.tsv"') == [row[-2:] for row in rows]


def test_a_first_sentence_may_be_spelt_like_a_language_code(save, read):
    save("x.tsv", "Hi\tनमस्ते\n")
    assert read('tsv = "x.tsv"', pairs='["en-hi"]') == [("Hi", "नमस्ते")]


def test_a_first_row_that_names_a_language_can_be_a_pair(save, read):
    save("x.tsv", "German\tEnglish\n")
    assert read('tsv = "x.tsv", columns = [1, 2], quoting = "none"') == [("German", "English")]


def test_a_title_above_the_header_is_left_out_with_a_warning(save, read):
    save("x.csv", "sep=;\nGlossary;\n;\nde;en\neins;one\n")
    with pytest.warns(UserWarning, match="has its header on line 4"):
        assert read('file = "x.csv"') == [("one", "eins")]


CELLS = st.text(alphabet='ab ",;\t\n', min_size=1, max_size=8).filter(lambda cell: cell == cell.strip())


@given(rows=st.lists(st.tuples(CELLS, CELLS), min_size=1, max_size=4), delimiter=st.sampled_from(",;\t"))
def test_any_cells_that_a_spreadsheet_writes_come_back(save, read, rows, delimiter):
    save("x.csv", spreadsheet([("en", "de"), *rows], delimiter=delimiter))
    assert read('file = "x.csv"') == [tuple(cell.replace("\n", " ") for cell in row) for row in rows]


@pytest.mark.parametrize(
    ("name", "content", "message", "fix"),
    [
        ("x.tsv", "en\tfr\none\teins\n", "has no en with de; it has 'en', 'fr'.*`columns`", 'columns = ["en", "fr"]'),
        ("x.tsv", "Deutsch\tEnglish\neins\tone\n", "it has 'Deutsch', 'English'", 'columns = ["English", "Deutsch"]'),
        ("x.tsv", "English\tEnglisch\none\teins\n", r"no header, .* columns = \[1, 2\]", "columns = [1, 2]"),
        ("x.tsv", "one\teins\tnote\n", "line 1, has 2 tabs.*choose two with `columns`", "columns = [1, 2]"),
        ("x.tsv", 'a\t"b\nc"\none\teins\n', 'line 2, .*quoting = "spreadsheet"', 'quoting = "spreadsheet"'),
        ("x.tsv", "#N/A\ta\tb\n1.5\tone\teins\n", r"line 1, does not start with a score.*\[2, 3\]", "columns = [2, 3]"),
        ("x.tsv", '"a";b\none;eins\n', "line 1, has 0 tabs.*`delimiter`", 'delimiter = ";", quoting = "none"'),
        ("x.csv", "one;eins\n", "line 1, has 0 commas.*`delimiter`", 'delimiter = ";"'),
        ("x.csv", '"a" b,c\none,eins\n', 'line 1, is not quoted as.*quoting = "none"', 'quoting = "none"'),
        ("x.csv", "en-GB,en-US,de\none,1,eins\n", "'en-GB' and 'en-US' could each be en", 'columns = ["en-GB", "de"]'),
        ("x.jsonl", '{"a": "one", "b": "eins"}', "has no en with de; it has 'a', 'b'", 'columns = ["a", "b"]'),
    ],
)
def test_a_refusal_names_the_key_that_settles_it(save, read, name, content, message, fix):
    save(name, content)
    with pytest.raises(MnmtError, match=message):
        read(f'file = "{name}"')
    assert read(f'file = "{name}", {fix}')[-1] == ("one", "eins")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("x.txt", "a\tb", "does not tell its format"),
        ("x.tsv", "1.5\ta\tb\nc\td\te\n", "line 2, does not start with a score"),
        ("x.json", json.dumps(NESTED, indent=1), "line 1, is not JSON .* one whole object on each line"),
        ("x.jsonl", json.dumps(NESTED), "line 1, is not a JSON object"),
        ("x.jsonl", '{"en": "a", "de": ["b"]}', r"record 1: 'de' is not a sentence but \['b'\]"),
        ("x.jsonl", r'{"en": "a", "de": "\ud800"}', "record 1: 'de' holds half of a surrogate pair"),
        ("x.parquet", as_parquet(NESTED)[:-9], "could not read .* as Parquet"),
        ("x.tmx", tmx()[:-9], "could not read .* as XML"),
        ("x.tmx", tmx().replace(b"de-DE", b"fr"), "has no en with de; it has 'fr', 'EN-us'"),
        ("x.xml", iwslt_xml(ENGLISH), "name the two with `files`"),
        ("x.zip", zipped(OPUS)[:-9], "could not read .* as a zip"),
        ("x.zip", zipped({"a.en": "1\n2\n", "a.de": "1\n"}), r"a\.en in .* has 2 lines, but a\.de in .* has 1"),
        ("x.zip", zipped({"a.en": "1", "a.fr": "1"}), "has no en with de; it has 'a.en', 'a.fr'"),
    ],
    ids=lambda value: value if value[:2] == "x." else "",
)
def test_a_damaged_file_is_named(save, read, name, content, message):
    save(name, content)
    with pytest.raises(MnmtError, match=message) as refusal:
        read(f'file = "{name}"')
    assert name in str(refusal.value)


def test_other_markup_is_not_taken_for_sentences(save, read):
    save("x.en.xml", '<?xml version="1.0"?>\n<resources>\n<string>Yes</string>\n</resources>\n')
    save("x.de.xml", '<?xml version="1.0"?>\n<resources>\n<string>Ja</string>\n</resources>\n')
    with pytest.raises(MnmtError, match=r"x\.en\.xml is markup, but not WMT's or IWSLT's"):
        read('files = "x.{lang}.xml"')


def test_the_manuals_recipe(tmp_path, save, monkeypatch):
    save("opus/de-en.txt.zip", zipped(OPUS))
    save("hub/train-00000.parquet", as_parquet([*NESTED, {"translation": {"de": "Zwei", "en": "Two"}}]))
    save("mined.tsv", "1.2\tDrei\tThree\n")
    save("news-src.en.sgm", sgml(["One"]))
    save("news-ref.de.sgm", sgml(["Eins"]))
    save("recipe.toml", manual.blocks(manual.read("docs/corpora.md"), "toml")[0])
    monkeypatch.chdir(tmp_path)
    mnmt.prepare(mnmt.load_recipe("recipe.toml"), "run")
    assert [shard.pairs for shard in PreparedData(tmp_path / "run/data").manifest.shards] == [3, 1, 1, 1]


def test_mined_pairs_are_trained_on_as_they_are_written(tmp_path, save):
    german = ['"Ja."', '"Komm herein', "Ein\tTab", "de", "12", "Komm\u00a0!"]
    english = ['"Yes."', 'come in"', "A\u2028break", "en", "12.", "Come!"]
    for language, sentences in (("de", german), ("en", english)):
        save(language, lines(sentences))
        np.save(tmp_path / f"{language}.npy", np.eye(len(sentences), 8, dtype=np.float32) + 0.1)
    embeddings = [f"--src-embeddings={tmp_path}/de.npy", f"--trg-embeddings={tmp_path}/en.npy"]
    command = [
        "mine",
        f"{tmp_path}/de",
        f"{tmp_path}/en",
        *embeddings,
        f"--output={tmp_path}/mined.tsv",
        "--keep-copies",
    ]
    assert CliRunner().invoke(app, command, catch_exceptions=False).exit_code == 0

    corpora = [f'data.{split}=[{{pairs = ["de-en"], tsv = "mined.tsv"}}]' for split in ("train", "valid")]
    mnmt.train(
        make_recipe(tmp_path, "data.clean.overlap=false", "training.updates=1", *corpora),
        tmp_path / "run",
        stages=["first"],
    )
    data = PreparedData(tmp_path / "run/data")
    stream = data.streams("train")[0]
    taught = {tuple(data.vocabulary.decode(side.tolist()) for side in stream.pair(i)) for i in range(len(stream))}
    assert taught == set(zip(german, english, strict=True)) - {(german[2], english[2])} | {("Ein Tab", "A break")}


def test_sgml_that_was_cut_short(save, read):
    save("x.en", sgml(ENGLISH))
    save("x.de", sgml(GERMAN).partition("sagt")[0])
    with pytest.raises(MnmtError, match=r"x\.de: segment 3 has no </seg>"):
        read('files = "x.{lang}"')


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ('file = "a.csv", tsv = "b"', "give one of files, file and tsv"),
        ('files = ["a"]', "a list of files has two entries"),
        ('files = ["a", "b"]', "'b' would be read as both de and fr"),
        ('files = { en = "a", de = "b" }', "files has no entry for fr"),
        ('file = "a.csv", columns = [1, 2]', "column 2 of 'a.csv' would be read as both de and fr"),
        ('file = "{pair}.csv", columns = [0, 1]', "columns are counted from 1"),
        ('tsv = "a"', "needs {pair}.*use file"),
        ('files = "{lang}", quoting = "none"', "delimiter and quoting are for a table"),
        ('files = "{lang}", weight = 0', "weight: .*greater than 0"),
    ],
)
def test_mistakes_in_a_corpus(read, keys, message):
    with pytest.raises(MnmtError, match=message):
        read(keys, pairs='["en-de", "en-fr"]')


@pytest.mark.parametrize("content", ["a\rb\rc\r", "a\rb\rc"])
@pytest.mark.parametrize("is_long", [False, True])
def test_only_cr_line_ends_are_read(tmp_path, save, monkeypatch, content, is_long):
    if is_long:
        monkeypatch.setattr(text, "_CHUNK", 8)
    save("x", content)
    save("wide", content.encode("utf-16"))
    assert list(read_lines(tmp_path / "x")) == list(read_lines(tmp_path / "wide", "utf-16")) == ["a", "b", "c"]


@pytest.mark.parametrize("content", ["a\rb\rc\r\n", "a\rb\rc\rd\n\n", "a\rb\nc\rd\re\r"])
def test_cr_line_ends_are_not_merged_for_the_sake_of_an_lf(tmp_path, save, content):
    save("x", content)
    with pytest.raises(MnmtError, match="x ends most of its lines with CR"):
        list(read_lines(tmp_path / "x"))
