"""A recipe that fine-tunes in a fraction of a second, and ways to interrupt and inspect it."""

import contextlib
import itertools

import pytest
from safetensors.torch import load_file

import mnmt
from mnmt.training.recipe_file import parse_recipe
from mnmt.training.update import Updater

TUNE = """

[data]
train = [{ pairs = ["en-de"], files = "train.{lang}" }]
valid = [{ pairs = ["en-de"], files = "valid.{lang}" }]

[training]
batch_tokens = 400
precision = "fp32"
schedule = "constant"
learning_rate = 1e-3
warmup = 0
updates = 4
validate_every = 2
save_every = 2
log_every = 1

[stages.tuned]
"""


def tuning_recipe(start, corpus, *overrides):
    """With no `start`, it trains from random weights."""
    initial = [f"initial_model={start}"] if start else []
    return parse_recipe(TUNE, [*initial, f"data.folder={corpus}", *overrides], "tune.toml")


def tune(start, corpus, out, *overrides, **options):
    """Returns the stage's folder."""
    mnmt.train(tuning_recipe(start, corpus, *overrides), out, device="cpu", **options)
    return out / "tuned"


def weights(stage_folder):
    """The last ones, by name."""
    tensors = load_file(stage_folder / "last.safetensors")
    return {name.removeprefix("weight."): x for name, x in tensors.items() if name.startswith("weight.")}


@contextlib.contextmanager
def interrupted(monkeypatch, after):
    """The training within it dies after that many updates, without saving."""
    update, calls = Updater.update, itertools.count()

    def update_or_die(*arguments):
        if next(calls) == after:
            raise InterruptedError
        update(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(Updater, "update", update_or_die)
        with pytest.raises(InterruptedError):
            yield
