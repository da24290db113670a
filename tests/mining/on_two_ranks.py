"""Run by test_jobs.py under torchrun."""

import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from margins import as_dict, embeddings
from mnmt import MnmtError
from mnmt.mining import Approximate, mine
from mnmt.mining.search import state as _state
from mnmt.mining.search.exact import Exact

dist.init_process_group("gloo")
rank, folder = dist.get_rank(), Path(sys.argv[1])
torch.manual_seed(0)
x, y = embeddings(200, 300, 32)
alone = {"memory_budget": 200_000, "device": "cpu", "progress": False}
shared = alone | {"distributed": True}
work, started = Exact.run, []


def counted(self, blocks, task):
    started.append(task)
    return work(self, blocks, task)


def failing(self, blocks, task):
    if task == 5:
        raise MnmtError("out of memory")
    return work(self, blocks, task)


with mock.patch.object(Exact, "run", counted):
    pairs = mine(x, y, **shared)
wanted = as_dict(mine(x, y, **alone))
assert as_dict(pairs) == wanted
assert {task % 2 for task in started} == {rank}
assert as_dict(mine(x, y, threshold="auto", **shared)) == as_dict(mine(x, y, threshold="auto", **alone))
assert as_dict(mine(x[:1], y[:1], **shared)) == as_dict(mine(x[:1], y[:1], **alone))  # one rank has no task

with (
    mock.patch.object(Exact, "run", failing),
    mock.patch.object(_state.StateFiles, "save_if_due", _state.StateFiles.save),
    pytest.raises(MnmtError, match="out of memory"),
):
    mine(x, y, resume=folder, **shared)
started.clear()
with mock.patch.object(Exact, "run", counted):
    assert as_dict(mine(x, y, resume=folder, **shared)) == wanted
assert started
assert all(task % 2 and task >= 5 for task in started)  # the two share what rank 1 had left

with pytest.raises(MnmtError, match="different embeddings"):
    mine(x + rank, y, **shared)

x, y = embeddings(2100, 2100, 32)
close = as_dict(mine(x, y, approximate=Approximate(), **shared | {"memory_budget": 1 << 30}))
assert len(close.keys() & as_dict(mine(x, y, device="cpu")).keys()) > 0.9 * len(close)

(folder / f"passed.{rank}").touch()
dist.destroy_process_group()
