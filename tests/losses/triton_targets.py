"""Compiles the Triton kernels for real GPUs, which needs none, and prints what the compiler made of them as JSON.

The real launch code runs on CPU tensors with a stand-in driver, so the kernels are specialised as they are in use.
TRITON_INTERPRET must be unset. Usage: python triton_targets.py 70 80 90
"""

import contextlib
import json
import re
import subprocess
import sys
import tempfile
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from mnmt_kernels.gpu import launch
from mnmt_kernels.logits_op import make_rows
from mnmt_kernels.terms import Terms, empty_results

CROSSCONST, RDROP = Terms(1, 0, 0.25, 0, 0.1), Terms(1, 1, 2.5, 2.5, 0.1)
CASES = {  # dtype, terms, stats, transposed, in place
    "crossconst fp16": (torch.float16, CROSSCONST, False, False, False),
    "crossconst bf16 in place": (torch.bfloat16, CROSSCONST, True, False, True),
    "cross-entropy fp16": (torch.float16, Terms(1, 0, 0, 0, 0), False, False, False),
    "rdrop fp32": (torch.float32, RDROP, True, False, False),
    "rdrop fp16": (torch.float16, RDROP, True, False, False),
    "rdrop fp16 transposed": (torch.float16, RDROP, True, True, False),
}


class Recorder:
    """Stands in for a kernel, and compiles it in place of a launch."""

    def __init__(self, kernel):
        self.kernel, self.variants = kernel, {}

    def __getitem__(self, grid):
        def compile_only(*args, **kwargs):
            compiled = self.kernel.warmup(*args, grid=grid, **kwargs)
            self.variants[compiled.hash] = compiled

        return compile_only


def exercise(dtype, terms, stats, transposed, inplace):
    """Batches of many shapes, over a vocabulary whose rows are not aligned."""
    for shape in ((1, 1), (1, 16), (3, 7), (2, 48), (1, 1100)):
        a, b = (torch.empty(*shape, 8003, dtype=dtype) for _ in range(2))
        if transposed:
            a, b = (torch.empty(8003, 2, *shape, dtype=dtype)[:, 0].movedim(0, -1) for _ in range(2))
        rows = make_rows(a, b, torch.zeros(shape, dtype=torch.int64), terms, stats)
        loss, saved = empty_results(rows.target.numel(), a)
        launch.forward(rows, -100, loss, saved)
        grads = [x if inplace or x is None else x.new_empty(x.shape) for x in (rows.a, rows.b)]
        launch.backward(rows._replace(work=terms.work()), saved, loss, *grads)


def describe(compiled):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(compiled.asm["cubin"])
        cubin.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name], text=True)
    ptx = compiled.asm["ptx"]
    loops = re.findall(r"^(\$L__BB\w+):(.*?)bra(?:\.uni)?\s+\1;", ptx, re.DOTALL | re.MULTILINE)
    return {
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "local_bytes": sum(int(re.search(rf"{kind}:(\d+)", usage)[1]) for kind in ("STACK", "LOCAL")),
        "wide_loads": len(re.findall(r"ld\.global\S*\.v4\.b32", ptx)),
        "wide_stores": len(re.findall(r"st\.global\S*\.v4\.b32", ptx)),
        "loops": len(loops),
        "exchanges_in_loops": sum(len(re.findall(r"bar(?:rier)?\.\S*sync|shfl\.", body)) for _, body in loops),
        "asserts": "__assertfail" in ptx,
    }


def report(capability):
    driver = mock.Mock()
    driver.get_current_target.return_value = GPUTarget("cuda", capability, 32)
    driver.get_current_device.return_value = capability  # the key of Triton's own cache of kernels
    triton.runtime.driver.set_active(driver)
    for case, arguments in CASES.items():
        kernels = {name: Recorder(getattr(launch, name)) for name in ("summarize", "finish", "gradients")}
        with mock.patch.multiple(launch, _launching_on=contextlib.nullcontext, **kernels):
            exercise(*arguments)
        for name, recorder in kernels.items():
            for compiled in recorder.variants.values():
                yield {"sm": capability, "case": case, "kernel": name, **describe(compiled)}


if __name__ == "__main__":
    for capability in sys.argv[1:]:
        for line in report(int(capability)):
            print(json.dumps(line))
