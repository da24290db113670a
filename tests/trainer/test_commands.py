"""Translating and scoring from the command line."""

import json
import os
import statistics
import subprocess

import pytest
import sacrebleu
from typer.testing import CliRunner

from mnmt import Translator
from mnmt.cli.main import app
from mnmt.data.text import read_lines
from mnmt.evaluation.metrics import LanguageJudge, Scorer
from tiny import MNMT, run


def invoke(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).stdout


def test_translate_answers_each_line_as_it_arrives(trained):
    lines = ["The dog sees the king.", "", "The cook\rcalls\u2028the wolf."]
    wanted = Translator.load(trained / "first").translate(lines, to="de")
    command = [*MNMT, "translate", trained / "first", "--to", "de"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        for line, translation in zip(lines, wanted, strict=True):
            process.stdin.write(f"{line}\r\n".encode())
            process.stdin.flush()
            assert process.stdout.readline().decode() == f"{translation}\n"
        rest, errors = process.communicate(b"the " * 50 + b"\n\xff\n")
    assert (process.returncode, rest.count(b"\n")) == (1, 1)
    assert b"warning: line 4 has 50 pieces" in errors
    assert b"error: standard input, line 5, is not UTF-8" in errors
    assert b"Traceback" not in errors


def test_an_unknown_language_lists_the_known_ones(trained):
    result = run(*MNMT, "translate", trained / "first", "--to", "[bold]", input=b"")
    assert (result.returncode, result.stderr) == (1, b"error: unknown language '[bold]'; this model has de, en, fr\n")


@pytest.mark.parametrize("pivot", [None, "en"])
def test_evaluate(trained, corpus, tmp_path, pivot):
    options = ["--pivot", pivot, "--files", "test.{lang}", "--data", corpus] if pivot else []
    printed = invoke("evaluate", trained / "first", "--json", tmp_path / "scores.json", *options)
    scores = json.loads((tmp_path / "scores.json").read_text())
    directions = {(score["source"], score["target"]): score for score in scores["directions"]}
    assert len(directions) == 6
    assert {key for key, score in directions.items() if not score["supervised"]} == {("de", "fr"), ("fr", "de")}

    translator = Translator.load(trained / "first")
    for source, target, through in (("de", "fr", pivot), ("en", "de", None)):
        output = translator.translate(read_lines(corpus / f"test.{source}"), to=target, pivot=through)
        references = [list(read_lines(corpus / f"test.{target}"))]
        assert directions[source, target]["bleu"] == sacrebleu.corpus_bleu(output, references).score
        assert directions[source, target]["chrf"] == sacrebleu.corpus_chrf(output, references).score
    assert scores["zero_shot"]["bleu"] == pytest.approx(
        (directions["de", "fr"]["bleu"] + directions["fr", "de"]["bleu"]) / 2
    )
    assert f"{directions['de', 'fr']['chrf']:.1f}*" in printed
    assert "nrefs:1|case:mixed|eff:no|tok:13a" in printed


def test_average_export_and_translate_a_file(trained, corpus, tmp_path):
    ctranslate2 = pytest.importorskip("ctranslate2")
    invoke("average", *(trained / "first" / "snapshots").iterdir(), "--out", tmp_path / "mean")
    invoke("export", tmp_path / "mean", "--out", tmp_path / "int8", "--quantization", "int8")
    assert ctranslate2.Translator(str(tmp_path / "int8")).compute_type.startswith("int8")
    assert len(invoke("translate", tmp_path / "mean", "--to", "fr", "--input", corpus / "test.en").splitlines()) == 12


@pytest.mark.parametrize(
    ("language", "moses", "needs", "hypothesis", "reference", "signature", "precisions"),
    [
        # Ten characters, of which the ninth differs.
        (
            "zh_Hans",
            True,
            "sacrebleu",
            "我今天很想去公园散步",
            "我今天很想去公园跑步",
            "tok:zh",
            (9 / 10, 7 / 9, 6 / 8, 5 / 7),
        ),
        # Nine words, of which the last differs.
        (
            "ja",
            False,
            "MeCab",
            "私は今日公園へ散歩に行きます",
            "私は今日公園へ散歩に行きたい",
            "tok:ja-mecab",
            (8 / 9, 7 / 8, 6 / 7, 5 / 6),
        ),
        # Eight tokens, since Moses cuts after each apostrophe. The seventh differs.
        (
            "fr",
            True,
            "sacremoses",
            "L'homme qui court voit l'ami.",
            "L'homme qui court voit l'oiseau.",
            "pretok:sacremoses",
            (7 / 8, 5 / 7, 4 / 6, 3 / 5),
        ),
    ],
)
def test_tokenizers(language, moses, needs, hypothesis, reference, signature, precisions):
    """With equal lengths, BLEU is the geometric mean of the shares of matching 1-grams to 4-grams."""
    pytest.importorskip(needs)
    score, actual = Scorer(language, moses).bleu([hypothesis], [reference])
    assert signature in actual
    assert score == pytest.approx(100 * statistics.geometric_mean(precisions))


def test_wrong_language_share():
    judge = LanguageJudge(["en", "de", "fr", "qqq"])
    lines = [
        "Ein Mann fährt mit dem Fahrrad.",
        "A man is riding a bicycle.",
        "Zwei Hunde spielen im Garten.",
        "Un homme fait du vélo.",
    ]
    assert (judge.wrong_share(lines, "de"), judge.wrong_share(lines, "qqq")) == (50, None)


def test_demo(tmp_path):
    result = run(*MNMT, "demo", "--out", tmp_path / "demo", text=True)
    assert result.returncode == 0, result.stderr
    bleu = {
        " ".join(line.split()[:2]): float(line.split()[3]) for line in result.stdout.splitlines() if "shot, " in line
    }
    assert bleu["zero-shot, after"] > bleu["zero-shot, before"] + 20
    translator = Translator.load(tmp_path / "demo" / "final")
    assert translator.translate(["The dog sees the king."], to="de") == ["Der Hund sieht den König."]


def test_a_tilde_after_an_equals_sign_is_the_home_folder(trained, tmp_path):
    done = run(
        *MNMT, "average", trained / "first", "--out=~/mean", cwd=tmp_path, env=os.environ | {"HOME": str(tmp_path)}
    )
    assert done.returncode == 0, done.stderr
    assert (tmp_path / "mean/model.json").exists()
