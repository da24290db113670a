"""Several models in one table."""

import csv
import io
import re
import shutil
import statistics
from pathlib import Path

import pytest
import sacrebleu

import mnmt
from manual import blocks, section
from mnmt import MnmtError, Translator
from mnmt.data.metrics import Scorer
from mnmt.evaluation import Figure, layout, significance
from scoring import command, lines_of, stored
from tiny import RECIPE

pytestmark = pytest.mark.usefixtures("_runs")


@pytest.fixture(autouse=True)
def _few_resamples(monkeypatch):
    """test_metrics.py holds the full number to sacreBLEU's."""
    monkeypatch.setattr(significance, "RESAMPLES", 49)


def output_of(model, source, target, pivot=None):
    return Translator.load(model).translate(lines_of(f"text/test.{source}"), to=target, pivot=pivot)


def chrf_of(model, source, target, pivot=None):
    return sacrebleu.corpus_chrf(output_of(model, source, target, pivot), [lines_of(f"text/test.{target}")]).score


def table(markdown, title):
    """Its cells, by row and heading."""
    lines = markdown.partition(f"{title}:\n\n")[2].partition("\n\n")[0].splitlines()
    headings, _, *rows = ([cell.strip() for cell in line.strip("|").split("|")] for line in lines)
    return {row[0]: dict(zip(headings[1:], row[1:], strict=True)) for row in rows}


def systems_of(*models):
    results = mnmt.evaluate(models, directions="de-en", files="text/talks.{lang}").results
    return {result.system: result.seeds for result in results}


def test_seeds_are_mean_and_standard_deviation():
    evaluation = mnmt.evaluate("seed*/first", directions="*-en")
    by_seed = [[chrf_of(f"seed{seed}/first", source, "en") for source in ("de", "fr")] for seed in (1, 2)]
    for direction, values in (("de-en", [x[0] for x in by_seed]), ("supervised", list(map(statistics.mean, by_seed)))):
        wanted = Figure(mean=pytest.approx(statistics.mean(values)), sd=pytest.approx(statistics.stdev(values)))
        assert evaluation.result(direction).chrf == wanted
    figure = evaluation.result("de-en").chrf
    markdown = evaluation.tables("markdown")
    assert table(markdown, "chrF, supervised")["first"]["de→en"] == f"{figure.mean:.1f} ± {figure.sd:.1f}"
    assert "over seeds: 2 of first." in markdown
    assert evaluation.files == [Path("seed1/first/scores.json"), Path("seed2/first/scores.json")]


def test_which_models_are_seeds_of_one_system():
    assert systems_of("seed1/first", "seed1/second", "seed2/first") == {"first": 2, "second": 1}
    assert systems_of("A=seed1/first", "A=seed1/second", "B=seed2/first") == {"A": 2, "B": 1}
    shutil.copytree("seed1", "again")  # the same seed again is no other sample
    assert systems_of("seed1/first", "again/first") == {"seed1/first": 1, "again/first": 1}
    recipe = Path("seed2/run.json")
    recipe.write_text(recipe.read_text().replace('"warmup": 4', '"warmup": 5'))
    assert systems_of("seed*/first") == {"seed1/first": 1, "seed2/first": 1}


def test_a_folder_whose_name_looks_like_more():
    shutil.move("seed1/first", "lr=0.1@en[1]")
    assert systems_of("lr=0.1@en[1]", "a=lr=0.1@en[1]@de") == {"lr=0.1@en[1]": 1, "a": 1}


def test_a_pivot_is_a_row_of_its_own_and_decodes_only_its_second_leg(decoded):
    evaluation = mnmt.evaluate(["seed1/first", "seed1/first@en"], directions="de-*")
    assert decoded == ["de-en", "de-fr", "en-fr"]
    assert evaluation.result("de-fr", system="first through en").chrf.mean == chrf_of("seed1/first", "de", "fr", "en")
    assert [each["pivoted"] for each in stored("seed1/first/scores-through-en.json")["directions"]] == [False, True]
    averages = table(evaluation.tables("markdown"), "Averages")
    assert [bool(row["Supervised BLEU"]) for row in averages.values()] == [True, False]


def test_the_baseline_marks_real_differences_in_every_format():
    shutil.copytree("seed1/first", "same")
    shutil.copytree("seed1/first", "other")
    card = Path("other/model.json")
    cutting = card.read_text().replace('"max_length": 40', '"max_length": 4')
    card.write_text(cutting.replace('"split_sentences": true', '"split_sentences": false'))
    arguments = "seed1/first same '+cut & 50%=other' --baseline seed1/first --directions de-en"
    with pytest.warns(UserWarning, match="only the first 4"):
        printed = command(f"{arguments} --format csv --json c.json --output t.md --output t.tex --output t.txt")

    references = lines_of("text/test.en")
    with pytest.warns(UserWarning, match="only the first 4"):
        good, bad = (Scorer("en").chrf(output_of(model, "de", "en"), references) for model in ("same", "other"))
    p_value = significance.PairedBootstrap().p_value([bad], [good])
    rows = [row for row in csv.DictReader(io.StringIO(printed)) if row["direction"] == "de-en"]
    assert [(row["system"], float(row["chrf"]), row["chrf_p_value"]) for row in rows] == [
        ("first", good.score, ""),
        ("same", good.score, "1.0"),
        ("'+cut & 50%", bad.score, str(p_value)),
    ]
    assert table(Path("t.md").read_text(encoding="utf-8"), "chrF, supervised") == {
        "first": {"de→en": f"**{good.score:.1f}**"},
        "same": {"de→en": f"**{good.score:.1f}**"},
        r"+cut \& 50%": {"de→en": f"{bad.score:.1f}†"},
    }
    latex = Path("t.tex").read_text(encoding="ascii")
    assert re.search(rf"\+cut \\& 50\\% +& +{bad.score:.1f}\\rlap", latex)
    assert "† differs from first with p < 0.05" in Path("t.txt").read_text(encoding="utf-8")

    comparison = stored("c.json")
    assert (comparison["format"], comparison["baseline"]) == ("mnmt-comparison", "first")
    assert comparison["results"][-1]["chrf"] == {"mean": bad.score, "sd": None, "p_value": p_value}
    assert comparison["systems"]["same"][0]["supervised"]["chrf"] == good.score


def test_many_directions_become_the_rows(monkeypatch):
    evaluation = mnmt.evaluate(["seed1/first", "seed1/second"], directions="*-en")
    wide = table(evaluation.tables("markdown"), "BLEU, supervised")
    monkeypatch.setattr(layout, "_MOST_COLUMNS", 1)
    turned = {direction: {name: wide[name][direction] for name in wide} for direction in ("de→en", "fr→en")}
    assert table(evaluation.tables("markdown"), "BLEU, supervised") == turned


def test_the_notes_say_how_the_systems_differ():
    card = Path("seed1/second/model.json")
    card.write_text(card.read_text().replace('"beam": 2', '"beam": 1').replace('"en-de"', '"de-fr"'))
    evaluation = mnmt.evaluate(["seed1/first", "seed1/second"], directions="de-fr")
    assert {result.group for result in evaluation.results} == {"zero-shot"}
    assert "The groups are those of first; second was trained on other directions." in evaluation.tables()
    assert "beam 2, length penalty 1.0: first\nbeam 1, length penalty 1.0: second\n" in evaluation.tables()
    with pytest.raises(MnmtError, match="several results; choose one of system='first'"):
        evaluation.result("de-fr")
    with pytest.raises(MnmtError, match="there are 'zero-shot', 'de-fr'"):
        evaluation.result("fr-de", system="first")
    with pytest.raises(MnmtError, match="the formats are text, markdown, csv, latex"):
        evaluation.tables("html")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("seed1/first seed3/first", "seed3/first is not a model"),
        ("seed1/first seed2", "Try seed2/first or seed2/second"),
        ("seed1/first seed1/second@it", "seed1/second cannot go through 'it'; it has de, en, fr"),
        ("seed1/first --baseline first", "needs a second system"),
        ("seed1/first seed1/second --baseline third", "none of the systems, which are 'first', 'second'"),
        ("a=seed1/first a=seed1/first", "given twice"),
        ("a=seed1/first a=seed2/first@en", "the same @PIVOT"),
        ("seed1/first first=seed1/second", "two systems are called 'first'"),
    ],
)
def test_mistakes_are_named_before_any_decoding(arguments, message, decoded):
    with pytest.raises(MnmtError, match=message):
        command(arguments)
    assert not decoded


def test_the_manual(capsys):
    for run, seed in (("multi30k", "seed1"), ("seed1", "seed1"), ("seed2", "seed2")):
        folder = shutil.copytree(seed, Path("runs", run))
        shutil.copytree(folder / "first", folder / "pretrained")
        (folder / "first").rename(folder / "control")
        (folder / "second").rename(folder / "final")
    page = section("docs/translating.md", "Evaluating")

    lines = "".join(blocks(page, "sh")).replace("\\\n", "").splitlines()
    for pair in ("de-en", "en-de"):
        shutil.copy(f"text/test.{pair[3:]}", f"marian.{pair}.txt")
    one, paper, seeds, given, two_sets, lower_cased = (command(line.removeprefix("mnmt evaluate")) for line in lines)
    assert "* zero-shot" in one
    assert list(table(paper, "Averages")) == ["pretrained", "control", "final", "control through en"]
    assert r"\toprule" in Path("table.tex").read_text(encoding="ascii")
    assert "2 of Plain, 2 of CrossConST" in seeds
    assert "† differs from Marian" in given
    assert "BLEU into de: nrefs:1|case:lc|eff:no|tok:none" in lower_cased
    assert "BLEU (talks)" in two_sets

    names = {}
    for block in blocks(page, "python"):
        exec(block, names)
    assert 0 < names["bleu"].p_value <= 1
    assert "| final " in capsys.readouterr().out
    assert str(names["bleu"].mean) in Path("table.csv").read_text(encoding="utf-8")

    Path("sets.toml").write_text(re.sub("\ntest = .*", "", RECIPE) + "".join(blocks(page, "toml")))
    results = mnmt.evaluate("seed1/first", recipe="sets.toml", data="text", directions="de-en").results
    assert {result.test_set for result in results} == {"news", "talks"}
