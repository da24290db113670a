"""A recipe that trains in a second, and ways to run and inspect it."""

import json
import subprocess
import sys

import torch
from safetensors.torch import load_file

import mnmt
from mnmt.training.recipe_file import parse_recipe

RECIPE = """
[data]
vocab_size = 500
max_length = 40
train = [{ pairs = ["en-de", "en-fr"], files = "train.{lang}" }]
valid = [{ pairs = ["en-de"], files = "valid.{lang}" }]
test = [{ languages = ["en", "de", "fr"], files = "test.{lang}" }]

[model]
width = 16
heads = 2
ffn = 32
encoder_layers = 1
decoder_layers = 2

[training]
batch_tokens = 400
precision = "fp32"
learning_rate = 1e-2
warmup = 4
schedule = "inverse_sqrt"  # so that a stage can be lengthened into the same run
updates = 6
validate_every = 2
save_every = 2
log_every = 1

[stages.first]

[stages.second]
start_from = "first"
objective = "crossconst"
"""
MNMT = [sys.executable, "-m", "mnmt"]
TWO_RANKS = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
TWO_RANKS += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]


def make_recipe(corpus, *overrides):
    return parse_recipe(RECIPE, [f"data.folder={corpus}", *overrides], "tiny.toml")


def train(corpus, out, *overrides, device="cpu", **options):
    mnmt.train(make_recipe(corpus, *overrides), out, device=device, **options)


def train_arguments(corpus, out, *overrides):
    recipe = out.with_suffix(".toml")
    recipe.write_text(RECIPE)
    return ["train", recipe, "--data", corpus, "--out", out, "--device", "cpu", *(f"--set={x}" for x in overrides)]


def run(*command, **options):
    return subprocess.run(command, capture_output=True, timeout=300, **options)


def state(stage_folder):
    """The last weights and the optimizer's moments, end to end."""
    return torch.cat([x.flatten() for _, x in sorted(load_file(stage_folder / "last.safetensors").items())])


def log(stage_folder, split="train"):
    lines = map(json.loads, (stage_folder / "log.jsonl").read_text().splitlines())
    return [line for line in lines if line["split"] == split]


def assert_same_run(out, unbroken):
    for stage in ("first", "second"):
        assert torch.equal(state(out / stage), state(unbroken / stage))
        assert [line["loss"] for line in log(out / stage)] == [line["loss"] for line in log(unbroken / stage)]
        best = f"{stage}/weights.safetensors"
        assert (out / best).read_bytes() == (unbroken / best).read_bytes()
    assert not list(out.rglob("*.partial"))
