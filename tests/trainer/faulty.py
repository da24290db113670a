"""Runs `mnmt` with a fault planted in it: python faulty.py kill|memory ARGUMENTS..."""

import itertools
import os
import signal
import sys

import safetensors.torch
import torch

from mnmt.cli.main import main
from mnmt.training.objective import Objective

save, forward, calls = safetensors.torch.save_file, Objective.forward, itertools.count(1)


def die_halfway_through_a_checkpoint(tensors, path, metadata):
    save(tensors, path, metadata)
    if path.match("second/*/last.safetensors") and next(calls) == 3:
        os.truncate(path, path.stat().st_size // 2)
        os.kill(os.getpid(), signal.SIGKILL)


def run_out_of_memory_on_rank_1(self, *arguments):
    if os.environ["RANK"] == "1" and self.training and next(calls) == 4:
        raise torch.OutOfMemoryError("planted")
    return forward(self, *arguments)


if sys.argv.pop(1) == "kill":
    safetensors.torch.save_file = die_halfway_through_a_checkpoint
else:
    Objective.forward = run_out_of_memory_on_rank_1
main()
