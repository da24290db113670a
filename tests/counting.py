"""Counts what an update asks of the device, on any device."""

import collections

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

_VIEWS = {"_unsafe_view", "lift_fresh"}


class Operators(TorchDispatchMode):
    """Every operator call but for views, which launch nothing. One of mnmt's fused operators counts once."""

    def __init__(self):
        super().__init__()
        self.calls = collections.Counter()

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        name = function.overloadpacket.__name__
        if not function.is_view and name not in _VIEWS and function.namespace != "profiler":
            self.calls[name] += 1
        return function(*arguments, **(options or {}))


class HostReads(TorchFunctionMode):
    """Calls for which the host would wait for a GPU."""

    NAMES = frozenset(["item", "tolist", "cpu", "nonzero", "__bool__", "__int__", "__float__", "__index__"])

    def __init__(self):
        super().__init__()
        self.count = 0

    def __torch_function__(self, function, types, arguments=(), options=None):
        self.count += getattr(function, "__name__", "") in self.NAMES and isinstance(arguments[0], torch.Tensor)
        return function(*arguments, **(options or {}))
