"""Training over NCCL. `scripts/gpu` runs it where there are two cards, and its rehearsal over gloo."""

import os

import pytest
import torch

from oracle import assert_near
from tiny import TWO_RANKS, run, state, train, train_arguments

DEVICE = "cuda" if torch.cuda.device_count() >= 2 else "cpu"
pytestmark = pytest.mark.skipif(DEVICE == "cpu" and not os.environ.get("REHEARSE"), reason="it needs two GPUs")


def test_two_cards_equal_two_accumulations(corpus, tmp_path):
    steady = "training.epsilon=1e-3"  # or Adam would magnify a gradient that is all rounding
    train(corpus, tmp_path / "one", steady, "training.accumulate=2", device=DEVICE)
    result = run(
        *TWO_RANKS, "-m", "mnmt", *train_arguments(corpus, tmp_path / "two", steady), "--device", DEVICE, text=True
    )
    assert result.returncode == 0, result.stderr
    assert f"on 2 × {DEVICE}" in result.stderr
    assert "without CUDA graphs" not in result.stderr
    assert_near(state(tmp_path / "two" / "second"), state(tmp_path / "one" / "second"), 1e-4)
