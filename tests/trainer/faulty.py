"""Runs `mnmt` with a fault planted in it: python faulty.py FAULT ARGUMENTS...

Its buckets are so small that even a tiny model sends many during a backward.
"""

import contextlib
import errno
import itertools
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

from mnmt.cli.main import main
from mnmt.support import contact, graphs, storage
from mnmt.support.world import World
from mnmt.training import backward, shares, update, weights
from mnmt.training.optimizer import Optimizer

sys.path.append(str(Path(__file__).parents[1]))
from emulated_graphs import Card

laid_out, forward, writing_tensors = Optimizer.laid_out, update.forward, storage.writing_tensors
calls = itertools.count(1)


def die_halfway_through_a_checkpoint(self, kind):
    """The weights are written, and the optimizer's state is not."""
    if self.stage.start_from and kind == "exp_avg" and next(calls) == 3:
        os.kill(os.getpid(), signal.SIGKILL)
    return laid_out(self, kind)


def run_out_of_memory_on_rank_1(*arguments):
    if os.environ["RANK"] == "1" and next(calls) == 4:
        raise torch.OutOfMemoryError("planted")
    return forward(*arguments)


def sigterm_to_rank_1_alone(*arguments):
    if os.environ["RANK"] == "1" and next(calls) == 3:
        signal.raise_signal(signal.SIGTERM)
    return forward(*arguments)


def in_the_fourth_backward_of_rank_1(act):
    """Once some buckets have left."""
    add_gradient = weights.Weights.add_gradient

    def faulty(self, loss, factor, added):
        def and_act(names):
            if "encoder.0.ffn.up.weight" in names:
                act()
            added(names)

        add_gradient(self, loss, factor, and_act if os.environ["RANK"] == "1" and next(calls) == 4 else added)

    weights.Weights.add_gradient = faulty


def run_out_of_memory():
    raise torch.OutOfMemoryError("planted")


def lose_this_machine():
    """As when its power fails, no word of it reaches the other."""
    subprocess.run(["ip", "link", "set", os.environ["GLOO_SOCKET_IFNAME"], "down"], check=True)
    print("lost at", time.time(), flush=True)


def end_and_say_when(status, end=os._exit):
    print("ended with", status, "at", time.time(), flush=True)
    end(status)


@contextlib.contextmanager
def writing_on_a_disk_that_fills(path, like, header):
    """In the third checkpoint, after the first of the moments."""

    def until_then(tensors):
        if next(calls) == 11:
            with storage.writing(path):
                raise OSError(errno.ENOSPC, "No space left on device")
        write(tensors)

    with writing_tensors(path, like, header) as write:
        yield until_then


class FailsOnceOnRank1(graphs.Recorder):
    def capture(self, step):
        if os.environ["RANK"] == "1" and next(calls) == 3:
            raise RuntimeError("planted")
        return super().capture(step)


shares._BUCKET, backward._HELD = 1024, 1
fault = sys.argv.pop(1)
if fault == "kill":
    Optimizer.laid_out = die_halfway_through_a_checkpoint
elif fault == "memory":
    update.forward = run_out_of_memory_on_rank_1
elif fault == "sigterm":
    update.forward = sigterm_to_rank_1_alone
elif fault == "memory_in_a_backward":
    in_the_fourth_backward_of_rank_1(run_out_of_memory)
elif fault == "kill_rank_1":
    in_the_fourth_backward_of_rank_1(lambda: os.kill(os.getpid(), signal.SIGKILL))
elif fault == "lose_a_machine":
    contact.SILENCE = float(os.environ["SILENCE"])
    os._exit = end_and_say_when
    in_the_fourth_backward_of_rank_1(lose_this_machine)
elif fault == "disk":
    storage.writing_tensors = writing_on_a_disk_that_fills
elif fault == "as_nccl":
    World.sender = property(lambda _: None, lambda *_: None)
elif fault == "graphs":
    Card().install(pytest.MonkeyPatch())
    graphs.recorder_for = FailsOnceOnRank1
main()
