"""The processes that work together under `torchrun`, or the one that works alone."""

import contextlib
import dataclasses
import datetime
import importlib
import os
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from mnmt.support import contact
from mnmt.support.devices import choose_device
from mnmt.support.errors import MnmtError

_T = TypeVar("_T")
#: A collective that has begun. Calling it waits for its end: on a GPU it is the stream that waits, and not the host.
Transfer = Callable[[], object]
# torch 2.13 renamed these two.
_reduce_scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)
_all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)


@dataclasses.dataclass(frozen=True)
class World:
    """This process's device and rank, and the collectives that it shares with the other ranks."""

    device: torch.device
    rank: int = 0
    size: int = 1
    host_group: Callable[[], Any] = lambda: None  # gives a gloo group, so that agreeing never waits for a GPU
    sender: Executor | None = None  # the thread that sums among CPUs

    @property
    def leads(self) -> bool:
        """Only this process writes."""
        return self.rank == 0

    def total(self, values: Tensor) -> list[float]:
        """The element-wise sum of a tensor over the processes, in float64 on the host."""
        values = values.to("cpu", torch.float64, copy=True)
        if self.size > 1:
            dist.all_reduce(values, group=self.host_group())
        return values.tolist()

    def largest(self, number: int) -> int:
        """The largest of the processes' numbers."""
        if self.size == 1:
            return number
        value = torch.tensor(number, device="cpu")
        dist.all_reduce(value, dist.ReduceOp.MAX, group=self.host_group())
        return int(value)

    def gather(self, values: Tensor) -> list[Tensor]:
        """Every process's CPU tensor, each of the same shape."""
        if self.size == 1:
            return [values]
        parts = [torch.empty_like(values) for _ in range(self.size)]
        dist.all_gather(parts, values, group=self.host_group())
        return parts

    def gather_objects(self, value: _T) -> list[_T]:
        """Every process's value, in the order of the ranks."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, group=self.host_group())
        return values

    def add_up(self, values: Tensor) -> None:
        """Replaces a tensor on the device by its sum over the processes. On a GPU the host does not wait for that."""
        if self.size > 1:
            dist.all_reduce(values)

    def share(self, values: Tensor) -> None:
        """Replaces a tensor on the device by the leading process's."""
        if self.size > 1:
            dist.broadcast(values, src=0)

    def add_up_for(self, owners: range, values: Tensor) -> list[Transfer]:
        """Begins to give each owner the sum of its equal part of a tensor on the device. Its other parts are spoilt."""
        if self.size == 1:
            return []
        if self.sender:
            return [self.sender.submit(self._fetch_and_add, owners, values).result]
        if len(owners) == 1:
            return [dist.reduce(values, owners[0], async_op=True).wait]
        return [_reduce_scatter(values.chunk(self.size)[self.rank], values, async_op=True).wait]

    def _fetch_and_add(self, owners: range, values: Tensor) -> None:
        """Between two processes, gloo's `reduce` sends half as much again as this, and its reduce-scatter twice."""
        lengths = [len(values) // len(owners) if rank in owners else 0 for rank in range(self.size)]
        fetched = values.new_empty(self.size, lengths[self.rank])
        dist.all_to_all_single(fetched.view(-1), values, [lengths[self.rank]] * self.size, lengths)
        if self.rank in owners:
            torch.sum(fetched, 0, out=values.split(lengths)[self.rank])

    def share_from(self, owners: range, values: Tensor) -> list[Transfer]:
        """Begins to replace each equal part of a tensor on the device by its owner's."""
        if self.size == 1:
            return []
        parts = values.chunk(len(owners))
        if self.device.type == "cpu" or len(owners) == 1:  # gloo's all-gather would copy the tensor
            return [dist.broadcast(part, owner, async_op=True).wait for owner, part in zip(owners, parts, strict=True)]
        return [_all_gather(values, parts[self.rank], async_op=True).wait]

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """All processes leave this block at once. If it fails in one, all raise with that cause, and none hangs."""
        failure = None
        try:
            yield
        except Exception as error:
            failure = error
        if self.size > 1 and self._any(failure is not None):
            own_cause = f"rank {self.rank}: {failure}" if failure else None
            causes = self.gather_objects(own_cause)
            if not failure:
                failure = MnmtError(next(cause for cause in causes if cause))
        if failure:
            raise failure

    def lead(self, step: Callable[[], object]) -> None:
        """The leading process takes this step, and the others wait for it or fail with it."""
        with self.together():
            if self.leads:
                step()

    def _any(self, condition: bool) -> bool:
        """Whether the condition holds in any process."""
        (count,) = self.total(torch.tensor([condition]))
        return count > 0


@contextlib.contextmanager
def join(device_name: str) -> Iterator[World]:
    """Joins the processes that `torchrun` started, or gives a world of one without it."""
    size = dist.get_world_size() if dist.is_initialized() else int(os.environ.get("WORLD_SIZE", "1"))
    if size == 1:
        yield World(choose_device(device_name))
        return
    if device_name in ("auto", "cuda") and torch.cuda.is_available() and "LOCAL_RANK" in os.environ:
        device_name = f"cuda:{os.environ['LOCAL_RANK']}"
    device = choose_device(device_name)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    # A gloo group's threads end only when nothing refers to it. One that is still letting go of a tensor as Python
    # exits aborts the process. So `World` refers to its group weakly. And this module, which every optimizer imports,
    # is imported while there is no group for it to keep as its functions' default.
    importlib.import_module("torch.distributed.nn.functional")
    ours = not dist.is_initialized()  # a process group that the caller started is the caller's to destroy
    if ours:
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    # The others wait here while one prepares or embeds a corpus. A process that dies ends the wait at once, and
    # `contact` ends it for a machine that does.
    before = contact.descriptors()
    host_group = weakref.ref(dist.new_group(backend="gloo", timeout=datetime.timedelta(days=30)))
    try:
        with contact.watching(contact.descriptors() - before, dist.get_rank()), ThreadPoolExecutor(1) as thread:
            sender = thread if device.type == "cpu" else None
            yield World(device, dist.get_rank(), dist.get_world_size(), host_group, sender)
    except BaseException as error:
        # With peers still inside a collective, tearing NCCL down could block the exit that frees them.
        ours = ours and device.type != "cuda"
        if isinstance(error, RuntimeError) and "gloo/transport" in str(error):
            raise MnmtError(
                f"rank {dist.get_rank()} has lost another process. What was saved is whole, and the same command "
                f"resumes from it. ({error})"
            ) from None
        raise
    finally:
        dist.destroy_process_group(host_group())
        if ours:
            dist.destroy_process_group()
