"""Which backends run on this machine, whether each is right, and what to do about the others."""

import dataclasses
import functools
import importlib.metadata
import importlib.util
import os
import platform
import shutil
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from mnmt import losses
from mnmt.errors import MnmtError
from mnmt_kernels import backends

#: The relative error that rounding a result to each dtype allows.
_TOLERANCE = {torch.float32: 1e-5, torch.float16: 2**-10, torch.bfloat16: 2**-7}
_CPU = torch.device("cpu")
_EXTRAS = {
    "transformers": "transformers", "export": "ctranslate2", "encoders": "sentence_transformers", "faiss": "faiss",
    "plots": "matplotlib", "moses": "sacremoses", "ja": "MeCab",
}  # fmt: skip


@dataclasses.dataclass(frozen=True)
class Finding:
    """What is "off" is not there to use. What has "FAILED" should work here, and does not."""

    subject: str
    state: Literal["ok", "off", "FAILED"]
    detail: str


def describe() -> str:
    installed = {each.name: each.version for each in importlib.metadata.distributions()}
    versions = [f"{name} {installed[name]}" for name in ("mnmt", "torch", "triton") if name in installed]
    return f"{', '.join(versions)}, Python {platform.python_version()}, {platform.system()} on {platform.machine()}"


def examine() -> Iterator[Finding]:
    yield from _cpu()
    yield from _gpus()
    yield _apex()
    absent = [extra for extra, module in _EXTRAS.items() if not importlib.util.find_spec(module)]
    yield Finding("extras", "off" if absent else "ok", f"not installed: {', '.join(absent)}" if absent else "all")


def _cpu() -> Iterator[Finding]:
    if reason := backends.obstacle("cpu", _CPU, torch.float32):
        yield Finding("CPU kernels", "FAILED", reason)
        return
    from mnmt_kernels import _native, cpu

    forced = os.environ.get("MNMT_CPU_ISA")
    checks = (lambda: _losses(_CPU, "cpu", list(_TOLERANCE)), lambda: _mining(_CPU), _attention)
    for name in (isa.name for isa in _native.Isa):
        if name not in cpu.ISAS:
            yield Finding(f"CPU, {name}", "off", "this CPU lacks the instructions")
            continue
        try:
            os.environ["MNMT_CPU_ISA"] = name
            finding = _check(f"CPU, {name}" + " (in use)" * (name == (forced or next(iter(cpu.ISAS)))), checks)
        finally:
            del os.environ["MNMT_CPU_ISA"]
            os.environ.update({"MNMT_CPU_ISA": forced} if forced else {})
        yield finding
    if forced and forced not in cpu.ISAS:
        yield Finding("MNMT_CPU_ISA", "FAILED", f"{forced!r} does not run here; unset it")


def _gpus() -> Iterator[Finding]:
    if not torch.cuda.is_available():
        if not torch.version.cuda:
            advice = "; an NVIDIA driver is here, so install a CUDA build" if shutil.which("nvidia-smi") else ""
            yield Finding("GPU", "off", f"this torch is built without CUDA{advice}")
        else:
            yield Finding("GPU", "off", f"torch sees none; it needs a driver for CUDA {torch.version.cuda}")
        return
    kinds = {torch.cuda.get_device_name(i): i for i in reversed(range(torch.cuda.device_count()))}
    for name, index in kinds.items():
        yield from _gpu(name, torch.device("cuda", index))


def _gpu(name: str, device: torch.device) -> Iterator[Finding]:
    major, minor = torch.cuda.get_device_capability(device)
    if not torch.version.hip and not _has_code_for(10 * major + minor, torch.cuda.get_arch_list()):
        remedy = "install torch's cu126 build, the last for a V100" if (major, minor) == (7, 0) else "install another"
        yield Finding(name, "FAILED", f"this build of torch has no code for sm_{major}{minor}; {remedy}")
        return
    yield Finding(name, "ok", f"sm_{major}{minor}, with torch built for CUDA {torch.version.cuda}")
    dtypes = [dtype for dtype in _TOLERANCE if dtype != torch.bfloat16 or major >= 8]
    if major < 8:
        yield Finding("bfloat16", "off", 'this card has no such arithmetic; train with precision = "auto" or "fp16"')
    if reason := backends.obstacle("triton", device, torch.float32):
        yield Finding("Triton", "off", f"the losses use slow plain torch: it {reason}")
    else:
        yield _check("Triton", [functools.partial(_losses, device, "triton", dtypes)])
    if backends.obstacle("cpu", _CPU, torch.float32) is None:  # mining needs the CPU's module too
        from mnmt_kernels.mining.backends import cuda_obstacle

        if reason := "it is for NVIDIA's cards" if torch.version.hip else cuda_obstacle(device):
            yield Finding("CUDA extension", "off", f"mining uses slow plain torch: {reason}")
        else:
            yield _check("CUDA extension", [functools.partial(_mining, device)])


def _has_code_for(chip: int, targets: Sequence[str]) -> bool:
    """Machine code runs on later chips of its major version, and PTX on any later chip."""
    built = [(kind, int(number.rstrip("af"))) for kind, number in (target.split("_") for target in targets)]
    return any(number <= chip and (kind == "compute" or number // 10 == chip // 10) for kind, number in built)


def _apex() -> Finding:
    if not importlib.util.find_spec("apex"):
        return Finding("apex", "off", 'not installed; only optimizer = "apex" needs it')
    from mnmt.training.optimizer import check_apex

    try:
        check_apex(torch.device("cuda" if torch.cuda.is_available() else "cpu"))
    except MnmtError as error:
        return Finding("apex", "off", str(error))
    return Finding("apex", "ok", "FusedAdam loads")


def _check(subject: str, checks: Sequence[Callable[[], str]]) -> Finding:
    try:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            return Finding(subject, "ok", f"matches float64: {', '.join(check() for check in checks)}")
    except Exception as error:  # whatever went wrong is the finding
        return Finding(subject, "FAILED", f"{type(error).__name__}: {error}")


def _compare(what: str, actual: Sequence[Tensor], wanted: Sequence[Tensor], tolerance: float) -> None:
    for ours, right in zip(actual, wanted, strict=True):
        if (
            not (error := float((ours.detach().cpu().double() - right).norm().detach() / right.detach().norm()))
            <= tolerance
        ):
            raise ArithmeticError(f"{what} is off by {error:.1e}, where {tolerance:.1e} is allowed")


def _losses(device: torch.device, backend: str, dtypes: Sequence[torch.dtype]) -> str:
    rows, width, vocab = 12, 32, 5003  # unaligned rows, of more than one block
    target = torch.randint(vocab, (rows,)).index_fill(0, torch.tensor(3), -100)

    def run(loss: Any, inputs: list[Tensor], backend: str) -> list[Tensor]:
        leaves = [x.detach().requires_grad_() for x in inputs]
        value = loss(*leaves, target.to(leaves[0].device), label_smoothing=0.1, backend=backend)
        return [value, *torch.autograd.grad(value * 1024, leaves)]

    for dtype in dtypes:
        logits = [(3 * torch.randn(rows, vocab)).to(dtype) for _ in range(2)]
        hidden = [x.to(dtype) for x in (*torch.randn(2, rows, width), torch.randn(vocab, width) / 4)]
        # The linear loss also rounds its logits and their gradient.
        for loss, inputs, slack in ((losses.crossconst_loss, logits, 1), (losses.linear_crossconst_loss, hidden, 2)):
            ours, right = (
                run(loss, [x.to(device) for x in inputs], backend),
                run(loss, [x.double() for x in inputs], "torch"),
            )
            _compare(f"{loss.__name__} in {dtype}", ours, right, slack * _TOLERANCE[dtype])
    return "losses"


def _mining(device: torch.device) -> str:
    """Few rows take float32 tiles, and many the rounded ones."""
    from mnmt.mining import two_way_top_k

    for rows in (70, 3000):
        x, y = torch.randn(rows, 48) + 0.3, torch.randn(rows + 5, 48) + 0.3
        cosines = torch.nn.functional.normalize(x.double()) @ torch.nn.functional.normalize(y.double()).T
        for found, table in zip(two_way_top_k(x, y, device=device, progress=False), (cosines, cosines.T), strict=True):
            _compare("mining", [found.cosine, table.gather(1, found.index)], [table.topk(4).values] * 2, 1e-6)
    return "mining"


def _attention() -> str:
    from mnmt_kernels.attention import Groups, attend

    qkv, span = torch.randn(20, 3 * 64, requires_grad=True), torch.tensor([[0, 20]])
    wide = qkv.detach().double().requires_grad_()
    query, key, value = wide.view(20, 3, 2, 32).permute(1, 2, 0, 3)
    right = torch.nn.functional.scaled_dot_product_attention(query, key, value).transpose(0, 1).flatten(1)
    results = [
        [y, *torch.autograd.grad(y.square().sum(), x)]
        for x, y in ((qkv, attend(qkv, None, 2, Groups(span, span))), (wide, right))
    ]
    _compare("attention", results[0], results[1], _TOLERANCE[torch.float32])
    return "attention"
