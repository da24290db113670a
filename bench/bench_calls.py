"""What a loss costs beside its arithmetic: the Python of a small call, and the instructions of its stats."""

import functools
import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import peers
from loss_cases import described
from measure import DEVICE, HALF, OURS, Contender
from mnmt.losses import cross_entropy, crossconst_loss


@pytest.mark.parametrize("dtype", [torch.float32, HALF], ids=str)
@pytest.mark.parametrize("name", ["crossconst_loss", "cross_entropy"])
@pytest.mark.parametrize(("rows", "vocab"), [(8, 1000), (64, 8000)])
def test_small_calls(race, shrink, rows, vocab, name, dtype):
    """Where the cost of a call counts. Plain cross-entropy has the toughest eager peer: two kernels each way.

    At 8 × 1,000 in float32 on a CPU, `cross_entropy` must take no more than twice torch's time.
    """
    calls = shrink(100 if DEVICE == "cuda" else 20)  # on a CPU, few enough that most turns are not interrupted
    a, target = torch.randn(rows, vocab, device=DEVICE).to(dtype), torch.randint(vocab, (rows,), device=DEVICE)
    if name == "cross_entropy":
        leaves, ours, eager = [a.requires_grad_()], cross_entropy, F.cross_entropy
    else:
        leaves, eager = [x.requires_grad_() for x in (a, torch.randn_like(a))], peers.textbook
        ours = functools.partial(crossconst_loss, alpha=peers.ALPHA, label_smoothing=peers.SMOOTHING)

    def repeated(loss):
        def run():
            for _ in range(calls):
                torch.autograd.grad(loss(*leaves, target), leaves)

        run()
        return Contender(run)

    case = f"{name}, {described(rows, vocab, dtype=dtype)}"
    race.times_only(f"{calls} small calls", case, {OURS: repeated(ours), "eager": repeated(eager)}, 10 * race.rounds)


@functools.cache
def instructions():
    here = Path(__file__).parent
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    environment["PYTHONPATH"] = os.pathsep.join([str(here.parent / "tests" / "kernels"), *sys.path])
    return json.loads(subprocess.check_output([sys.executable, here / "instructions.py"], env=environment))


@pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="Triton is not installed")
@pytest.mark.parametrize("name", ["cross_entropy", "linear_cross_entropy", "crossconst_loss", "linear_crossconst_loss"])
def test_instructions(race, name):
    """The stats must cost no more than 1.2 times the instructions. For a pair they include the opposite KL."""
    plain, with_stats = instructions()[name]
    counts = {"Without stats": f"{plain:.1f}", "With stats": f"{with_stats:.1f}", "Ratio": f"{with_stats / plain:.2f}×"}
    race.counts("Instructions for each logit in the forward's loop, on sm_90 in bfloat16", name, counts)
