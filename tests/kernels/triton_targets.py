"""Compiles the Triton kernels for real GPUs, which needs none, and prints what the compiler made of them as JSON.

The real launch code runs on CPU tensors with a stand-in driver, so the kernels are specialised as they are in use.
TRITON_INTERPRET must be unset. Usage: python triton_targets.py 90 [WORDS OF CASES TO SKIP ...]
"""

import contextlib
import functools
import json
import re
import subprocess
import sys
import tempfile
from typing import NamedTuple
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from mnmt_kernels import card
from mnmt_kernels.add_norm import gpu as add_norm_gpu
from mnmt_kernels.add_norm.op import add_norm
from mnmt_kernels.add_norm.reference import Dropout, Inputs
from mnmt_kernels.attention import gpu as attention_gpu
from mnmt_kernels.attention.op import packed_attention
from mnmt_kernels.attention.reference import Sentences
from mnmt_kernels.loss import gpu as launch
from mnmt_kernels.loss import gpu_tuning as tuning
from mnmt_kernels.loss.plan import Plan
from mnmt_kernels.loss.terms import Terms, Work, Writes, empty_results

CROSSCONST = Terms(1, 0, 0.25, 0, 0.1)
RDROP = Terms(1, 1, 2.5, 2.5, 0.1)
DISTILLATION = Terms(0.5, 0, 0, 2, 0, soften=0.5, gain_b=0.5)
CAPPED_JSD = Terms(0.5, 0, 0, 0, 0.1, js=2, beta=0.5, soften=0.5, gain_a=30, squash_a=0.1, gain_b=15, squash_b=0.1)
ALL_STATS = Work.STATS | Work.ENTROPY


class Logits(NamedTuple):
    dtype: torch.dtype
    terms: Terms
    stats: int = 0
    transposed: bool = False
    inplace: bool = False
    weighted: bool = False
    teacher_dtype: torch.dtype | None = None


LOGITS_CASES = {
    "crossconst fp16": Logits(torch.float16, CROSSCONST),
    "crossconst bf16 in place": Logits(torch.bfloat16, CROSSCONST, Work.STATS, inplace=True),
    "cross-entropy fp16": Logits(torch.float16, Terms(1, 0, 0, 0, 0)),
    "weighted cross-entropy of a slice": Logits(torch.float16, Terms(1, 0, 0, 0, 0.1, share=0.5), weighted=True),
    "rdrop fp32": Logits(torch.float32, RDROP, Work.STATS),
    "rdrop fp16 transposed": Logits(torch.float16, RDROP, Work.STATS, transposed=True),
    "distillation fp32 from fp16": Logits(torch.float32, DISTILLATION, teacher_dtype=torch.float16),
    "capped JSD fp16": Logits(torch.float16, CAPPED_JSD, ALL_STATS, teacher_dtype=torch.float16),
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


def make_rows(a, b, target, terms, stats, class_weight=None):
    plan = Plan(terms, "triton", has_pair=b is not None, weighted=class_weight is not None, stats=stats)
    return plan.rows(a, b, target, class_weight, plan.work)


def exercise_logits(case):
    """Batches of many shapes, over a vocabulary whose rows are not aligned."""
    dtypes = (case.dtype, case.teacher_dtype or case.dtype)
    class_weight = torch.ones(8003) if case.weighted else None
    for shape in ((1, 1), (1, 16), (3, 7), (2, 48), (1, 1100)):
        a, b = (torch.empty(*shape, 8003, dtype=dtype) for dtype in dtypes)
        if case.transposed:
            a, b = (torch.empty(8003, 2, *shape, dtype=dtype)[:, 0].movedim(0, -1) for dtype in dtypes)
        target = torch.zeros(shape, dtype=torch.int64)
        rows = make_rows(a, b if case.terms.paired else None, target, case.terms, case.stats, class_weight)
        loss, saved = empty_results(rows.target.numel(), a)
        launch.forward(rows, -100, loss, saved)
        if rows.work & Work.MIXED:
            launch.mixture(rows, saved)
        trained = (rows.a, None if case.teacher_dtype else rows.b)
        grads = [x if case.inplace or x is None else x.new_empty(x.shape) for x in trained]
        launch.backward(rows.for_gradient(), saved, loss, *grads)


def exercise_fused(dtype, terms, stats=Work.STATS):
    """As a linear loss's chunk has them: one buffer, with its rows padded."""
    for count in (1, 16, 21):
        a, b = torch.empty(2 * count, 8008, dtype=dtype)[:, :8003].chunk(2)
        rows = make_rows(a, b if terms.paired else None, torch.zeros(count, dtype=torch.int64), terms, stats)
        loss, saved = empty_results(count, a)
        launch.fused(rows, -100, loss, loss, saved, Writes(True, terms.paired and terms is not DISTILLATION))


def exercise_add_norm(dtype, width, post):
    for site, rows in enumerate((1, 16, 21)):
        vectors = [torch.empty(width, requires_grad=True) for _ in range(3)]
        matrices = [torch.empty(rows, width, dtype=each, requires_grad=True) for each in (dtype, torch.float32)]
        inputs = Inputs(matrices[0], vectors[0], matrices[1], *vectors[1:], torch.arange(rows))
        outputs = add_norm(inputs, Dropout.of(0.1, site), dtype, wants_wide=post, backend="triton")
        results = [outputs.normed, outputs.wide if post else outputs.total]
        torch.autograd.grad(results, matrices, [x.detach() for x in results])


def exercise_attention(dtype, size, causal):
    for rows in (1, 16, 21):
        qkv = torch.empty(rows, 3 * 8 * size, dtype=dtype, requires_grad=True)
        layout = Sentences(torch.tensor([[0, rows]]), torch.zeros(rows, dtype=torch.int64))
        out = packed_attention(qkv, None, layout, layout, heads=8, causal=causal, backend="triton")
        torch.autograd.grad(out, qkv, out.detach())


def with_warps(warps, exercise):
    with mock.patch.object(tuning, "WARPS", (warps,)):
        exercise()


def cases(capability):
    """The trainer's dtype is fp16 on a V100, which has no attention kernel."""
    half = torch.float16 if capability < 80 else torch.bfloat16
    found = {name: functools.partial(exercise_logits, case) for name, case in LOGITS_CASES.items()}
    found["fused crossconst"] = functools.partial(exercise_fused, half, CROSSCONST)
    found["fused cross-entropy"] = functools.partial(exercise_fused, half, Terms(1, 0, 0, 0, 0.1))
    found["fused rdrop"] = functools.partial(exercise_fused, half, RDROP)
    found["fused distillation"] = functools.partial(exercise_fused, half, DISTILLATION)
    for warps in tuning.WARPS[1:]:
        for name in ("crossconst fp16", "fused crossconst"):
            found[f"{name}, {warps} warps"] = functools.partial(with_warps, warps, found[name])
    for width, post in ((128, False), (512, True), (1024, False)):
        found[f"add_norm {width}"] = functools.partial(exercise_add_norm, half, width, post)
    for size, causal in ((32, False), (64, True), (128, False)) if capability >= 80 else ():
        found[f"attention {size}"] = functools.partial(exercise_attention, half, size, causal)
    return found


def cuobjdump(compiled, flag):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(compiled.asm["cubin"])
        cubin.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, flag, cubin.name]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def describe(compiled):
    usage = cuobjdump(compiled, "-res-usage")
    ptx = compiled.asm["ptx"]
    loops = re.findall(r"^(\$L__BB\w+):(.*?)bra(?:\.uni)?\s+\1;", ptx, re.DOTALL | re.MULTILINE)
    return {
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "local_bytes": sum(int(re.search(rf"{kind}:(\d+)", usage)[1]) for kind in ("STACK", "LOCAL")),
        "wide_loads": len(re.findall(r"ld\.global\S*\.v4\.b32", ptx)),
        "wide_stores": len(re.findall(r"st\.global\S*\.v4\.b32", ptx)),
        "loops": len(loops),
        "exchanges_in_loops": sum(len(re.findall(r"bar(?:rier)?\.\S*sync|shfl\.", body)) for _, body in loops),
        "asserts": len(re.findall(r"call\S*\s+__assertfail", ptx)),
        "tensor_cores": bool(re.search(r"mma(_async)?\.sync", ptx)),
        "atomics": bool(re.search(r"\s(atom|red)\.", ptx)),
    }


def compiled_by(exercise, capability):
    """Each kernel that `exercise` launches, by name, with the variants of it that were compiled for such a card."""
    driver = mock.Mock()
    driver.get_current_target.return_value = GPUTarget("cuda", capability, 32)
    driver.get_current_device.return_value = capability  # the key of Triton's own cache of kernels
    triton.runtime.driver.set_active(driver)
    kernels = {}
    with contextlib.ExitStack() as patches:
        patches.enter_context(mock.patch.object(card, "launching_on", contextlib.nullcontext))
        for module in (launch, add_norm_gpu, attention_gpu):
            for name, value in vars(module).copy().items():
                if isinstance(value, triton.JITFunction):
                    kernels[name] = patches.enter_context(mock.patch.object(module, name, Recorder(value)))
        exercise()
    return {name: list(recorder.variants.values()) for name, recorder in kernels.items()}


def report(capability, skipped=()):
    for case, exercise in cases(capability).items():
        if any(words in case for words in skipped):
            continue
        for name, variants in compiled_by(exercise, capability).items():
            for compiled in variants:
                yield {"sm": capability, "case": case, "kernel": name, **describe(compiled)}


if __name__ == "__main__":
    capability, *skipped = sys.argv[1:]
    for line in report(int(capability), skipped):
        print(json.dumps(line))
