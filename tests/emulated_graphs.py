"""A CUDA graph's rules, on a CPU: a capture records operators with their tensors and numbers, and has no effect.

A replay runs those operators again on the same memory, and no Python of the step. So whatever a real graph would freeze
is frozen here, and a read on the host, which a real capture forbids, is an error. `Card` stands in
for torch.cuda's streams, pools and graphs, with what aten/src/ATen/cuda/CUDAGraph.cpp does to them.
"""

import contextlib
import dataclasses
import functools
import itertools
from types import SimpleNamespace

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from mnmt.support import graphs

HOST_READS = {torch.ops.aten._local_scalar_dense.default, torch.ops.aten.nonzero.default}


def ignore(*_):
    pass


def tensors_in(nest):
    return [x for x in tree_leaves(nest) if isinstance(x, torch.Tensor)]


class Tape(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls, self.overwritten = [], []

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        if function in HOST_READS:
            raise RuntimeError(f"{function} is not permitted while a stream is capturing")
        options = options or {}
        given = dict(zip((each.name for each in function._schema.arguments), arguments, strict=False)) | options
        written = [given.get(x.name) for x in function._schema.arguments if x.alias_info and x.alias_info.is_write]
        self.overwritten += [(x, x.clone()) for x in tensors_in(written)]
        result = function(*arguments, **options)
        if not function.is_view and function.namespace != "profiler":
            self.calls.append((function, arguments, options, tensors_in(result)))
        return result

    def undo(self):
        for tensor, before in reversed(self.overwritten):
            tensor.data.copy_(before)

    @torch.no_grad()
    def replay(self):
        for function, arguments, options, results in self.calls:
            for old, new in zip(results, tensors_in(function(*arguments, **options)), strict=True):
                if old.data_ptr() != new.data_ptr():
                    old.data.copy_(new)


@dataclasses.dataclass
class Workspace:
    """cuBLAS keeps one for each stream, and every step is taken to use it."""

    pool: int | None  # None: torch's ordinary memory
    is_free: bool = False


class Generator:
    """As in torch 2.11, a capture marks its state, and only one that ends well clears the mark."""

    def __init__(self, state=None):
        self.state = state or SimpleNamespace(is_capturing=False)

    def graphsafe_get_state(self):
        return Generator(self.state)

    def graphsafe_set_state(self, other):
        self.state = other.state

    def clone_state(self):
        return Generator()


class Graph:
    def __init__(self, card):
        self.card = card
        self.tape = None

    def replay(self):
        # Memory that was freed within the graph's own pool is still the graph's to use.
        assert not self.workspace.is_free or self.workspace.pool == self.pool, "a replay on a freed cuBLAS workspace"
        self.card.replays += 1
        self.tape.replay()

    def __del__(self):
        if self.tape is not None:  # from torch 2.12 on
            self.card.free_workspace(self.stream.number)


class Card:
    STREAMS = 32

    def __init__(self):
        self.streams = itertools.cycle(range(self.STREAMS))
        self.pools = itertools.count()
        self.workspaces = {}  # by stream
        self.default_generators = [Generator()]
        self.captures = self.replays = 0

    def install(self, monkeypatch):
        """From here on, a CPU has graphs."""
        for name in [
            "Stream",
            "Event",
            "current_stream",
            "stream",
            "graph_pool_handle",
            "CUDAGraph",
            "graph",
            "default_generators",
        ]:
            monkeypatch.setattr(torch.cuda, name, getattr(self, name))
        monkeypatch.setattr(torch._C, "_cuda_clearCublasWorkspaces", self.free_workspaces, raising=False)
        monkeypatch.setattr(torch._C, "_cuda_endAllocateToPool", lambda device, pool: None, raising=False)
        monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
        monkeypatch.setattr(graphs, "_side_stream", functools.cache(graphs._side_stream.__wrapped__))
        monkeypatch.setattr(graphs, "recorder_for", graphs.Recorder)
        return self

    def Stream(self, device):
        return SimpleNamespace(number=next(self.streams), device_index=0, wait_stream=ignore, wait_event=ignore)

    def Event(self, external):
        """A CPU does its work in order, so there is nothing to wait for."""
        assert external, "only an external event can be waited for outside its graph"
        return SimpleNamespace(record=ignore)

    def current_stream(self, device):
        return SimpleNamespace(wait_stream=ignore)

    @contextlib.contextmanager
    def stream(self, stream):
        captures = self.captures
        yield
        if self.captures == captures:  # it was an eager step
            self.workspaces.setdefault(stream.number, Workspace(pool=None))

    def graph_pool_handle(self):
        return next(self.pools)

    def CUDAGraph(self):
        return Graph(self)

    @contextlib.contextmanager
    def graph(self, graph, *, pool, stream, capture_error_mode):
        random_state = self.default_generators[0].state
        random_state.is_capturing = True
        graph.pool, graph.stream = pool, stream
        graph.workspace = self.workspaces.setdefault(stream.number, Workspace(pool))
        tape = Tape()
        try:
            with tape:
                yield
        finally:
            tape.undo()
        random_state.is_capturing = False
        graph.tape = tape
        self.captures += 1

    def free_workspace(self, stream):
        if stream in self.workspaces:
            self.workspaces.pop(stream).is_free = True

    def free_workspaces(self):
        for stream in list(self.workspaces):
            self.free_workspace(stream)


def recorder(monkeypatch, device):
    """Every `Graphs` gets this one: the card's own, or one on the emulation."""
    if torch.device(device).type == "cpu":
        Card().install(monkeypatch)
    one = graphs.recorder_for(torch.device(device))
    monkeypatch.setattr(graphs, "recorder_for", lambda _: one)
    return one
