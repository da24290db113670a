"""Another system's translations beside a model, and directions under other codes."""

import csv
import gzip
import io
import shutil
from pathlib import Path

import pytest
import sacrebleu

import mnmt
from mnmt import MnmtError, Translator
from mnmt.evaluation import significance
from mnmt.evaluation.repertoire import Repertoire
from scoring import command, lines_of, stored, write_lines
from tiny import RECIPE

pytestmark = pytest.mark.usefixtures("_runs")
MODEL = "seed1/first"


@pytest.fixture(autouse=True)
def _outputs(_runs, monkeypatch):
    """A system that leaves out each reference's last word, from German only."""
    monkeypatch.setattr(significance, "RESAMPLES", 49)
    for target in ("en", "fr"):
        write_lines(f"out.de-{target}.txt", [line.rpartition(" ")[0] for line in lines_of(f"text/test.{target}")])


def test_a_models_own_output_scores_as_the_model_does():
    for target in ("en", "fr"):
        write_lines(f"own.{target}", Translator.load(MODEL).translate(lines_of("text/test.de"), to=target))
    options = {"directions": "de-*", "baseline": "first", "similarity": True, "cost": True}
    evaluation = mnmt.evaluate(["Copy=own.{lang}", MODEL], **options)
    for direction in ("de-en", "de-fr"):
        given, model = (evaluation.result(direction, system=name) for name in ("Copy", "first"))
        assert (given.group, given.wrong_language) == (model.group, model.wrong_language)
        for metric in ("bleu", "chrf", "chrfpp"):
            assert (getattr(given, metric).mean, getattr(given, metric).p_value) == (getattr(model, metric).mean, 1)
    assert "translations read from files: Copy\n" in evaluation.tables()
    assert evaluation.files == [Path(MODEL, "scores.json")]


def test_given_translations_as_the_baseline_in_every_format():
    arguments = f"{MODEL} 'Other=out.{{pair}}.txt' --directions 'de-*' --baseline Other --pivot en"
    printed = command(f"{arguments} --format csv --json c.json --output t.md --output t.txt")
    metric = sacrebleu.CHRF(word_order=2)
    wanted = metric.corpus_score(lines_of("out.de-fr.txt"), [lines_of("text/test.fr")]).score
    model, other = (row for row in csv.DictReader(io.StringIO(printed)) if row["direction"] == "de-fr")
    assert (other["group"], float(other["chrfpp"]), other["chrfpp_p_value"]) == ("zero-shot", wanted, "")
    assert float(model["chrfpp_p_value"]) == 1 / 50

    (scores,) = stored("c.json")["systems"]["Other"]
    last = scores["directions"][-1]
    assert (scores["pivot"], scores["zero_shot"]["chrfpp"], last["translations"]) == (None, wanted, "out.de-fr.txt")
    assert last["chrfpp_signature"] == str(metric.get_signature())
    assert f"chrF++ into en, fr: {metric.get_signature()}" in Path("t.txt").read_text(encoding="utf-8")
    assert f"{wanted:.1f}" in Path("t.md").read_text(encoding="utf-8").partition("chrF++, zero-shot")[2]


def test_without_a_model_the_recipe_tells_what_is_supervised():
    Path("tiny.toml").write_text(RECIPE)
    evaluation = mnmt.evaluate(Path("out.{first}-{second}.txt"), recipe="tiny.toml", data="text", directions="de-*")
    assert [evaluation.result(each).group for each in ("de-en", "de-fr")] == ["supervised", "zero-shot"]
    alone = mnmt.evaluate("out.de-fr.txt", files="text/test.{lang}", directions="de-fr")
    assert alone.result("de-fr").bleu == evaluation.result("de-fr").bleu
    assert not alone.files


def test_seeds_and_several_test_sets():
    for seed in (1, 2):
        Path(f"theirs{seed}").mkdir()
        for name in ("news", "talks"):
            shutil.copy(f"text/{name}.{'en' if seed == 1 else 'de'}", f"theirs{seed}/{name}.en")
    options = {"files": ["news=text/news.{lang}", "talks=text/talks.{lang}"], "directions": "de-en"}
    result = mnmt.evaluate("T=theirs*/{set}.{lang}", **options).result("de-en", test_set="talks")
    copied = sacrebleu.corpus_chrf(lines_of("text/talks.de"), [lines_of("text/talks.en")]).score
    assert (result.seeds, result.chrf.mean) == (2, pytest.approx((100 + copied) / 2))
    with pytest.raises(MnmtError, match=r"one file for both news and talks\. Choose one, as in --sets news"):
        mnmt.evaluate("theirs1/news.en", **options)
    assert mnmt.evaluate("theirs1/news.en", sets="news", **options).result("de-en").chrf.mean == 100


def test_files_as_people_save_them():
    def scores(name):
        return mnmt.evaluate(name, files="text/test.{lang}", directions="de-fr").result("de-fr").chrfpp

    lines = lines_of("out.de-fr.txt")
    lines[3] = ""  # a system may give nothing for a line
    write_lines("clean", lines)
    Path("windows.gz").write_bytes(gzip.compress("\r\n".join(lines).encode("utf-8-sig")))
    write_lines("padded", [*lines, "", " "])
    assert scores("windows.gz") == scores("padded") == scores("clean") != scores("out.de-fr.txt")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("lost.txt", "lost.txt is not a model, nor translations: there is no such folder or file"),
        ("'A=lost.{pair}'", "there is no such folder or file"),
        ("'out.{pair}.txt'", r"no out\.en-de\.txt, for en-de of test\. .* give --directions de-en,de-fr$"),
        ("out.de-en.txt", "one file for both de-en and de-fr. Choose one, as in --directions de-en"),
        ("text/news.en --directions de-en", "news.en has 6 lines, but the source of de-en in test has 12"),
        ("text/test.en --directions de-en --files 'text/news.{lang}'", "test.en has 12 lines, but the source"),
        ("wmt.xml --directions de-en", "Give plain text"),
        ("out.de-fr.txt@en --directions de-fr", "takes no @en"),
        ("a=out.de-fr.txt a=seed2/first", "give each a name of its own"),
        ("out.de-en.txt --directions de-en --output out.de-en.txt", "is also an input"),
    ],
)
def test_mistakes_are_named_before_any_decoding(arguments, message, decoded):
    shutil.copy("out.de-en.txt", "wmt.xml")
    with pytest.raises(MnmtError, match=message):
        command(f"{MODEL} {arguments}")
    assert not decoded


def test_without_a_model_the_text_must_be_named():
    with pytest.raises(MnmtError, match="name the test sets with --recipe or --files"):
        command("out.de-en.txt")
    with pytest.raises(MnmtError, match="as in --directions en-de"):
        command("out.de-en.txt --files 'text/test.{lang}'")


def test_a_test_set_may_have_other_codes_than_the_model(decoded):
    for code, other in {"en": "eng_Latn", "de": "deu", "fr": "fra"}.items():
        shutil.copy(f"text/test.{code}", f"text/flores.{other}")
    sets = "[[data.test]]\nlanguages = ['eng_Latn', 'deu', 'fra']\nfiles = 'flores.{lang}'"
    Path("sets.toml").write_text("\n".join(x for x in RECIPE.splitlines() if not x.startswith("test =")) + f"\n{sets}")

    def figures(**options):
        results = mnmt.evaluate(MODEL, data="text", pivot="en", **options).results
        return [(each.group, each.chrf, each.wrong_language) for each in results]

    assert figures(recipe="sets.toml", directions="de-*") == figures(directions="de-*")
    assert decoded[:2] == ["deu-eng_Latn", "deu-en"]
    assert figures(recipe="sets.toml", directions="zero-shot") == figures(directions="deu-fra,fra-deu")


def test_varieties_that_a_model_tells_apart_stay_apart():
    repertoire = Repertoire(["en", "pt", "pt_BR", "zh", "zho_Hant"], trained=["eng_Latn-pt", "nl-zh"])
    directions = ["en-por", "en-pt_BR", "nld-zho_Hans", "nl-zh_TW", "pt-en"]
    assert list(filter(repertoire.is_supervised, directions)) == ["en-por", "nld-zho_Hans"]
