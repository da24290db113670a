"""Replays steps of training or decoding as CUDA graphs, so that the card does not wait for Python.

A step takes tensors from the host, and returns nothing: its effects are on tensors that outlive it. So no graph keeps a
result that another could overwrite, and all share one pool of memory.
"""

import collections
import contextlib
import dataclasses
import functools
import gc
import threading
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch
from torch import Tensor

from mnmt.support.devices import map_tensors, pinned_for, to_device
from mnmt.support.terminal import console
from mnmt_kernels import torch_private
from mnmt_kernels.checks import describe

Step = Callable[[], None]
_recording = threading.Lock()  # torch allows one capture at a time, and it would take in another thread's warm-up


class Recorder:
    """Makes graphs, which no other graph's end can harm."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.stream = _side_stream(device)
        self.start_afresh()

    def start_afresh(self) -> None:
        """Later captures share no memory with earlier ones, which frees it once they are gone."""
        self.pool = torch.cuda.graph_pool_handle()

    def warm_up(self, step: Step) -> None:
        """Runs the step, so that whatever it compiles, times or checks is done before the capture."""
        main = torch.cuda.current_stream(self.device)
        with _recording:
            self.stream.wait_stream(main)
            try:
                with torch.cuda.stream(self.stream):
                    step()
            finally:
                main.wait_stream(self.stream)

    def capture(self, step: Step) -> Step:
        """Records the step without running it, and returns its replay."""
        graph = torch.cuda.CUDAGraph()
        try:
            # The stream's context puts it back even if the capture fails as it ends. NCCL's watchdog thread makes
            # calls that the default error mode would take for a fault of the capture.
            with (
                _recording,
                _own_workspaces(),
                _own_generator(self.stream.device_index),
                _no_collection(),
                torch.cuda.device(self.device),
                torch.cuda.stream(self.stream),
                torch.cuda.graph(graph, pool=self.pool, stream=self.stream, capture_error_mode="thread_local"),
            ):
                step()
        except Exception:
            # Some versions of torch leave the allocator recording after a capture that CUDA has invalidated.
            torch_private.stop_allocating_to_pool(self.stream.device_index, self.pool)
            self.start_afresh()
            raise
        return graph.replay


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """A capture cannot be on the default stream. One serves all, since torch has only 32 to hand out in turn."""
    return torch.cuda.Stream(device)


@contextlib.contextmanager
def _own_workspaces() -> Iterator[None]:
    """Makes cuBLAS take its workspaces from the graph's pool, which lives as long as the graph.

    Otherwise the graph would use the stream's, and from torch 2.12 on, the end of any graph of that stream frees those.
    """
    torch_private.free_cublas_workspaces()
    try:
        yield
    finally:
        torch_private.free_cublas_workspaces()


@contextlib.contextmanager
def _own_generator(device_index: int) -> Iterator[None]:
    """Before torch 2.13, a failed capture leaves the generator's state unusable. So a copy stands in for it."""
    generator = torch.cuda.default_generators[device_index]
    callers = generator.graphsafe_get_state()
    generator.graphsafe_set_state(generator.clone_state())
    try:
        yield
    finally:
        generator.graphsafe_set_state(callers)


@contextlib.contextmanager
def _no_collection() -> Iterator[None]:
    """The garbage collector may find a dead graph at any time, and to destroy one would ruin the capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def recorder_for(device: torch.device) -> Recorder | None:
    """None for a device that has no graphs."""
    return Recorder(device) if device.type == "cuda" else None


@dataclasses.dataclass(frozen=True)
class _Captured:
    inputs: Any  # on the device, where the graph reads them
    replay: Step


class Graphs:
    """Runs each step eagerly `eager_runs` times, and from then on as a graph. With no recorder, there are no graphs.

    `warning` is printed if graphs have to be given up, with its {device} and {reason} filled in.
    """

    def __init__(
        self, device: torch.device, recorder: Recorder | None = None, *, warning: str, eager_runs: int = 1
    ) -> None:
        self.device = device
        self.recorder = recorder
        self.eager_runs = eager_runs
        self._warning = warning
        self._captured: dict[Hashable, _Captured] = {}
        self._runs: collections.Counter[Hashable] = collections.Counter()
        self._warm: set[Hashable] = set()

    def run(self, key: Hashable, step: Callable[[Any], None], inputs: Any, rewind: Step = lambda: None) -> None:
        """`step(inputs)`, with the nested tuples `inputs` on the device.

        Calls with one key must differ in nothing but the values in their tensors. A step that runs out of memory
        is taken again, once the graphs have given up theirs, and `rewind` has undone what it did.
        """
        if key in self._captured:
            map_tensors(self._copy, self._captured[key].inputs, inputs)
            self._captured[key].replay()
            return
        on_device = to_device(inputs, self.device)
        self._runs[key] += 1
        if self.recorder is None or self._runs[key] < self.eager_runs:
            step(on_device)
            return

        own = map_tensors(torch.clone, on_device)  # later calls overwrite them, and on a CPU they are the caller's
        bound = functools.partial(step, own)
        was_warm = key in self._warm
        if not was_warm:
            self._warm_up(self.recorder, bound, rewind)
            self._warm.add(key)
        try:
            self._captured[key] = _Captured(own, self.recorder.capture(bound))
        except Exception as error:
            self.give_up(f"a capture failed ({describe(error)})")
        if was_warm:  # its graph had been dropped, and nothing has taken the step yet
            self.run(key, step, inputs, rewind)

    def drop(self) -> None:
        """Frees the graphs and their memory. Each is captured again when its key recurs."""
        self._captured.clear()
        self._runs.clear()
        if self.recorder is not None:
            self.recorder.start_afresh()

    def give_up(self, reason: str) -> None:
        """Says why, and runs every later step eagerly."""
        console.print(self._warning.format(device=self.device, reason=reason))
        self.recorder = None
        self._captured.clear()

    def _warm_up(self, recorder: Recorder, step: Step, rewind: Step) -> None:
        """It cannot use the graphs' memory. If it needs that, they are dropped, to be captured again as they recur."""
        try:
            recorder.warm_up(step)
            return
        except torch.OutOfMemoryError:
            if not self._captured:
                raise
        # Outside the handler, whose traceback holds on to the failed step's memory.
        self.drop()
        recorder.warm_up(rewind)
        recorder.warm_up(step)

    def _copy(self, destination: Tensor, source: Tensor) -> Tensor:
        return destination.copy_(pinned_for(self.device, source), non_blocking=True)
