"""A CRISS recipe for the toy corpus, and ways to run and inspect it."""

from pathlib import Path

import pytest
from typer.testing import CliRunner

from mnmt import MnmtError
from mnmt.cli.main import app
from mnmt.criss.loop import run_criss
from mnmt.data.text import read_lines
from mnmt.training.recipe_file import parse_recipe

ROOT = Path(__file__).parents[1]
RECIPE = """
[data]
vocab_size = 1000
max_length = 24
monolingual = [{ languages = ["en", "de", "fr"], files = "mono.{lang}", join = 1 }]
train = [{ pairs = ["en-de"], files = "seed.{lang}" }]
valid = [{ pairs = ["en-de"], files = "valid.{lang}" }]

[model]
width = 32
heads = 2
ffn = 64
encoder_layers = 1
decoder_layers = 1

[training]
batch_tokens = 600
precision = "fp32"
learning_rate = 1e-2
warmup = 2
updates = 4
save_every = 2

[stages.pretrained]
denoising = 0.5

[criss]
pairs = ["en-de", "en-fr"]
rounds = 2
fill_to = 40  # four updates align nothing
min_pairs = 10

[decoding]
beam = 1
"""


def criss(text, out, *overrides, allow_changes=False):
    run_criss(parse_recipe(RECIPE, [f"data.folder={text}", *overrides], "criss.toml"), out, "cpu", allow_changes)
    return out


def rows(path):
    return [line.split("\t") for line in read_lines(path)]


def invoke(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0
    return result.stdout


def until_round_1_has_mined(text, unbroken, out, *overrides):
    """Starts from the unbroken run's `start`, and stops for too few pairs, so nothing is trained."""
    settings = ["stages={}", f"initial_model={unbroken / 'start'}", "criss.pairs=['en-de']", "criss.min_pairs=9999"]
    with pytest.raises(MnmtError, match="round-1 mined") as stopped:
        criss(text, out, *settings, *overrides)
    return str(stopped.value)
