"""A CUDA graph's rules, on a CPU: a capture records operators with their tensors and numbers, and has no effect.

A replay runs those operators again on the same memory, and no Python of the step. So whatever a real graph would freeze
is frozen here, and a read on the host, which a real capture forbids, is an error.
"""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

HOST_READS = {torch.ops.aten._local_scalar_dense.default, torch.ops.aten.nonzero.default}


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


class Recorder:
    def start_afresh(self):
        pass

    def warm_up(self, step):
        step()

    def capture(self, step):
        tape = Tape()
        try:
            with tape:
                step()
        finally:
            tape.undo()
        return tape.replay
