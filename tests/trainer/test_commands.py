"""The commands, as a user runs them."""

import subprocess
import sys
from unittest import mock

import pytest
from typer.testing import CliRunner

from forked import run_python
from mnmt import Translator, demo
from mnmt.cli.main import app
from tiny import MNMT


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
    assert b"error: standard input, line 5, is not UTF-8" in errors
    assert b"Traceback" not in errors


def test_an_unknown_language_lists_the_known_ones(trained):
    result = run_python("-m", "mnmt", "translate", trained / "first", "--to", "[bold]")
    assert (result.returncode, result.stderr) == (1, "error: unknown language '[bold]'; this model has de, en, fr\n")


def test_average_export_and_translate_a_file(trained, corpus, tmp_path):
    ctranslate2 = pytest.importorskip("ctranslate2")
    invoke("average", *(trained / "first" / "snapshots").iterdir(), "--out", tmp_path / "mean")
    invoke("export", tmp_path / "mean", "--out", tmp_path / "int8", "--quantization", "int8")
    assert ctranslate2.Translator(str(tmp_path / "int8")).compute_type.startswith("int8")
    assert len(invoke("translate", tmp_path / "mean", "--to", "fr", "--input", corpus / "test.en").splitlines()) == 12


def test_demo(tmp_path):
    result = run_python("-m", "mnmt", "demo", "--out", tmp_path / "demo")
    assert result.returncode == 0, result.stderr
    bleu = {
        " ".join(line.split()[:2]): float(line.split()[3]) for line in result.stdout.splitlines() if "shot, " in line
    }
    assert bleu["zero-shot, after"] > bleu["zero-shot, before"] + 20
    translator = Translator.load(tmp_path / "demo" / "final")
    assert translator.translate(["The dog sees the king."], to="de") == ["Der Hund sieht den König."]


def test_a_demo_that_has_begun_goes_on_with_the_recipe_that_it_wrote(tmp_path, monkeypatch):
    given = []
    monkeypatch.setattr(demo.run, "train", lambda recipe, *_, **__: given.append(recipe) or sys.exit())
    monkeypatch.setattr(demo, "write_toy_corpus", lambda *_: None)
    with mock.patch.object(demo, "RECIPE", demo.RECIPE.replace("400", "600")), pytest.raises(SystemExit):
        demo.run_demo(tmp_path / "old", "cpu")
    for name in ("old", "new"):
        with pytest.raises(SystemExit):
            demo.run_demo(tmp_path / name, "cpu")
    assert [recipe.stages["pretrained"].updates for recipe in given] == [600, 600, 400]


def test_a_tilde_after_an_equals_sign_is_the_home_folder(trained, tmp_path):
    done = run_python(
        "-m", "mnmt", "average", trained / "first", "--out=~/mean", cwd=tmp_path, env={"HOME": str(tmp_path)}
    )
    assert done.returncode == 0, done.stderr
    assert (tmp_path / "mean/model.json").exists()
