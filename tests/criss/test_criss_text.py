"""A CRISS run's own copy of its text, and the mistakes that stop it at once."""

import gzip
import shutil

import pytest

import mnmt
from mnmt import MnmtError
from mnmt.criss.loop import run_criss
from mnmt.criss.text import cleaned, write_text
from mnmt.data import cleaning
from mnmt.data.corpus import find_bitexts, find_texts
from mnmt.data.text import read_lines, write_lines
from mnmt.model.folder import Model, weights_digest
from mnmt.training.recipe_file import parse_recipe
from tiny import train
from toy_criss import RECIPE, ROOT, criss, rows, until_round_1_has_mined


def test_repeats_and_held_out_sentences_never_enter(text, unbroken, tmp_path):
    """Saved as people do: compressed, with a byte-order mark, CRLF, blank lines and no final newline."""
    dirty = shutil.copytree(text, tmp_path / "text")
    held_out = {x: next(read_lines(text / f"valid.{x}")) for x in ("en", "de")} | {
        "fr": next(read_lines(text / "test.fr"))
    }
    for language in held_out:
        lines = [line.replace(" ", "\t", 1) for line in read_lines(text / f"mono.{language}")]
        lines += ["", "...", lines[0], lines[1].upper(), *(x.lower().rstrip(".") for x in held_out.values())]
        (dirty / f"mono.{language}.gz").write_bytes(gzip.compress("\r\n".join(lines).encode("utf-8-sig")))
    for language, extra in (("en", "Something new.\n"), ("de", held_out["de"])):
        (dirty / f"seed.{language}").write_text((text / f"seed.{language}").read_text() * 2 + f"Berlin\n{extra}")
    tests = "data.test=[{pairs = ['en-fr'], files = 'test.{lang}'}]"
    out = criss(dirty, tmp_path / "out", "data.monolingual.0.files=mono.{lang}.gz", tests, "criss.rounds=1")
    for name in ("en.txt", "de.txt", "fr.txt", "train1.en-de.tsv"):
        assert (out / "text" / name).read_bytes() == (unbroken / "text" / name).read_bytes()
    assert weights_digest(out / "final") == weights_digest(unbroken / "round-1/training/model")


def test_the_text_is_copied_as_it_is_written(text, tmp_path):
    """The seed's first row could be a header and its second a spreadsheet's, if the run had not written them itself."""
    seed = [("English", "German"), ('"Say ""yes"""', '"Sag ""ja"""'), ("Come\u00a0here", "Komm\u00a0her")]
    for language, side in (("en", 0), ("de", 1)):
        write_lines(tmp_path / f"seed.{language}", [pair[side] for pair in seed], "utf-8")
        write_lines(tmp_path / f"{language}-1.jsonl", ['{"text": "a\\u00a0b\\tc"}'], "utf-8")
        write_lines(tmp_path / f"{language}-2.jsonl", ['{"text": "A b, c"}', '{"text": "d"}'], "utf-8")
    overrides = [
        f"data.folder={tmp_path}",
        f"data.valid.0.files={text}/valid.{{lang}}",
        "data.train.0.name=seed",
        "data.train.0.weight=3",
        "data.monolingual=[{languages = ['en', 'de'], files = '{lang}-*.jsonl', name = 'web', weight = 2}]",
        "criss.pairs=['en-de']",
    ]
    data = parse_recipe(RECIPE, overrides, "criss.toml").data
    write_text(data, tmp_path / "out", in_use=False, other_inputs=[])
    own = cleaned(data, tmp_path / "out")
    (bitext,) = find_bitexts(own.train, own.folder)
    assert (list(bitext), bitext.name, bitext.weight) == (seed, "seed", 3)
    english, _ = find_texts(own.monolingual, own.folder)
    assert (list(english), english.name, english.weight) == (["a\u00a0b c", "d"], "web", 2)


@pytest.mark.parametrize(("folder", "message"), [("data", "which the run writes itself"), ("text", "not an empty")])
def test_text_that_is_put_into_the_runs_folder_is_never_removed(text, tmp_path, folder, message):
    with pytest.raises(MnmtError, match="there is no"):
        criss(tmp_path / folder, tmp_path)
    shutil.copytree(text, tmp_path / folder)
    with pytest.raises(MnmtError, match=message):
        criss(tmp_path / folder, tmp_path)
    assert (tmp_path / folder / "mono.en").read_bytes() == (text / "mono.en").read_bytes()


def test_a_useless_test_set_is_named_at_once_and_may_be_repaired(text, tmp_path):
    (tmp_path / "test.en").write_text("A dog.\n")
    (tmp_path / "test.de").write_text("\n")
    with pytest.raises(MnmtError, match=r"no pair of sentences in .*test\.en and"):
        criss(text, tmp_path / "out", f"data.test=[{{pairs = ['en-de'], files = '{tmp_path}/test.{{lang}}'}}]")
    with pytest.raises(MnmtError, match="as too long"):
        criss(text, tmp_path / "out", "data.max_length=4", "data.train.0.files=test.{lang}")
    assert (criss(text, tmp_path / "out", "criss.rounds=1") / "final").exists()


def test_long_pairs_and_other_languages_are_left_out(text, unbroken, tmp_path, monkeypatch):
    stranger = next(read_lines(text / "mono.de"))
    monkeypatch.setattr(cleaning, "is_identifiable", lambda language: True)
    monkeypatch.setattr(cleaning, "is_clearly_not", lambda sentence, language: sentence == stranger)
    settings = ["data.max_length=10", "data.clean.wrong_language=true", "criss.threshold=0"]
    message = until_round_1_has_mined(text, unbroken, tmp_path, *settings)
    assert list(read_lines(tmp_path / "text/de.txt")) == list(read_lines(unbroken / "text/de.txt"))[1:]

    vocabulary = Model.load(unbroken / "start").vocabulary
    found = [pair for _, *pair in rows(tmp_path / "round-1/candidates.en-de.tsv")]
    short = [pair for pair in found if max(map(vocabulary.count, pair)) <= 10]
    assert rows(tmp_path / "round-1/train.en-de.tsv") == short
    assert 0 < len(short) < len(found)
    assert f" {len(found) - len(short)} over data.max_length" in message


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("criss.pairs=['en-es']", "data.monolingual has no es"),
        ("criss.pairs=['en-de', 'de-en']", "two languages twice"),
        ("criss.treshold=1", "did you mean 'threshold'"),
        ("criss.max_pairs=[50, 5]", "max_pairs = 5 is less than min_pairs = 10"),
        ("criss.training.alpha=1", "criss.training sets alpha"),
        ("criss.training.start_from=nothing", "is not a stage"),
        ("criss.gold=missing.{pair}", r"could not read .*missing\.en-de"),
        ("criss.lexical=[1, 1.5]", r"criss.lexical.1: .* less than or equal to 1"),
        ("criss={pairs = ['en-de'], lexical = 1, encoder = 'any'}", "would not use the encoder"),
        ("criss.encoder=.", "is not a model"),
        ("criss.encoder=./absent", "there is no folder ./absent"),
        ("stages={final = {}}", "CRISS writes a folder of that name"),
        ("data.test=[{pairs = ['en-es'], files = 'test.{lang}'}]", "has es, in which there is no text"),
        ("data.monolingual.0.files=none.{lang}", r"there is no .*none\.en"),
    ],
)
def test_mistakes_are_named_before_any_training(text, tmp_path, override, message):
    with pytest.raises(MnmtError, match=message):
        criss(text, tmp_path, override)
    assert not (tmp_path / "pretrained").exists()


def test_each_command_refuses_the_others_recipe_and_folder(text, tmp_path):
    with pytest.raises(MnmtError, match="mnmt criss"):
        mnmt.train(parse_recipe(RECIPE, [], "criss.toml"), tmp_path)
    with pytest.raises(MnmtError, match="mnmt train"):
        run_criss(mnmt.load_recipe(ROOT / "recipes/multi30k.toml"), tmp_path, "cpu", False)
    trained = tmp_path / "trained"
    train(text, trained, "data.train.0.files=seed.{lang}", "training.updates=1", stages=["first"])
    with pytest.raises(MnmtError, match="holds another run"):
        criss(text, trained)
    assert not (trained / "text").exists()
