"""The recipes and the commands of docs/finetuning.md, on a toy corpus and with a few updates."""

import gzip
import json
import re
import shlex
from pathlib import Path

import pytest
from typer.testing import CliRunner

from forked import run_python
from manual import ROOT, blocks, without
from mnmt.cli.main import app
from mnmt.data.toy import write_toy_corpus
from mnmt.model.folder import Model
from tiny import log

SHRINK = ["training.updates=2", "training.warmup=1", "training.batch_tokens=300", "training.precision=fp32"]
SHRINK_THE_BASE = ["data.vocab_size=500", "data.max_length=40", "model.width=16", "model.ffn=16"]


def write_text(folder):
    """Its Czech is Spanish with some Czech letters."""
    folder.mkdir()
    write_toy_corpus(folder, {"train": 100, "val": 4, "test_2016_flickr": 2})
    for spanish in list(folder.glob("*.es")):
        spanish.with_suffix(".cs").write_text(spanish.read_text("utf-8").replace("r", "ř"), "utf-8")
    for path in list(folder.iterdir()):
        Path(f"{path}.gz").write_bytes(gzip.compress(path.read_bytes()))


def run_line(line):
    match = re.fullmatch(r'(?:echo "(?P<input>.*)" \| )?mnmt (?P<arguments>.*)', line)
    arguments = shlex.split(match["arguments"])
    if arguments[0] == "train":
        is_base = arguments[1].startswith("examples/")
        arguments += [f"--set={setting}" for setting in SHRINK + SHRINK_THE_BASE * is_base]
    result = CliRunner().invoke(app, arguments, input=match["input"], catch_exceptions=False)
    assert result.exit_code == 0, result.output


@pytest.mark.filterwarnings("ignore:.*(stopped at the|only the first)")  # the models have hardly trained
def test_the_finetuning_page(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_text(Path("text"))
    Path("examples").symlink_to(ROOT / "examples")
    page = without("docs/finetuning.md", "Importing")
    for name, recipe in zip(re.findall(r"Save this\s+as\s+`(\S+)`", page), blocks(page, "toml"), strict=True):
        Path(name).write_text(recipe, "utf-8")
    commands = "".join(blocks(page, "sh")).splitlines()
    for line in sorted(commands, key=lambda line: "--out runs/base" not in line):  # the others start from that model
        run_line(line)

    assert [line["update"] for line in log(Path("runs/tuned/tuned"), "valid")] == [0, 2]
    assert log(Path("runs/student/student"))[-1]["kl"] > 0
    assert "ř" in Model.load(Path("runs/czech/final")).vocabulary.pieces
    scores = json.loads(Path("runs/czech/final/scores.json").read_text("utf-8"))
    assert {("de", "cs"), ("cs", "fr")} < {(each["source"], each["target"]) for each in scores["directions"]}


def test_the_table_of_v100s_is_the_estimate():
    printed = run_python(ROOT / "bench" / "nllb_on_v100s.py")
    assert printed.stdout.count("\n") >= 7, printed.stderr
    assert printed.stdout.strip() in (ROOT / "docs" / "finetuning.md").read_text(encoding="utf-8")
