"""Runs `mnmt` with a fault planted in it: python faulty.py kill|memory|sigterm|graphs ARGUMENTS..."""

import itertools
import os
import signal
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch

from mnmt.cli.main import main
from mnmt.support import graphs
from mnmt.training import update

sys.path.append(str(Path(__file__).parents[1]))
from emulated_graphs import Card

save, forward, calls = safetensors.torch.save_file, update.forward, itertools.count(1)


def die_halfway_through_a_checkpoint(tensors, path, metadata):
    save(tensors, path, metadata)
    if path.match("second/*/last.safetensors") and next(calls) == 3:
        os.truncate(path, path.stat().st_size // 2)
        os.kill(os.getpid(), signal.SIGKILL)


def run_out_of_memory_on_rank_1(*arguments):
    if os.environ["RANK"] == "1" and next(calls) == 4:
        raise torch.OutOfMemoryError("planted")
    return forward(*arguments)


def sigterm_to_rank_1_alone(*arguments):
    if os.environ["RANK"] == "1" and next(calls) == 3:
        signal.raise_signal(signal.SIGTERM)
    return forward(*arguments)


class FailsOnceOnRank1(graphs.Recorder):
    def capture(self, step):
        if os.environ["RANK"] == "1" and next(calls) == 3:
            raise RuntimeError("planted")
        return super().capture(step)


fault = sys.argv.pop(1)
if fault == "kill":
    safetensors.torch.save_file = die_halfway_through_a_checkpoint
elif fault == "memory":
    update.forward = run_out_of_memory_on_rank_1
elif fault == "sigterm":
    update.forward = sigterm_to_rank_1_alone
else:
    Card().install(pytest.MonkeyPatch())
    graphs.recorder_for = FailsOnceOnRank1
main()
