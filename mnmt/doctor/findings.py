"""Which backends run on this machine, whether each is right, and what to do about the others."""

import contextlib
import dataclasses
import functools
import importlib.metadata
import importlib.util
import os
import platform
from collections.abc import Callable, Iterator, Sequence
from typing import Literal
from unittest import mock

import torch

from mnmt import torch_builds
from mnmt.doctor import checks
from mnmt.errors import MnmtError
from mnmt_kernels import backends
from mnmt_kernels.checks import TOLERANCE

_CPU = torch.device("cpu")
_EXTRAS = {
    "transformers": ["transformers", "accelerate"], "export": ["ctranslate2"], "encoders": ["sentence_transformers"],
    "faiss": ["faiss"], "plots": ["matplotlib", "sklearn"], "moses": ["sacremoses"], "ja": ["MeCab"],
}  # fmt: skip


@dataclasses.dataclass(frozen=True)
class Finding:
    """What is "off" is not there to use. What has "FAILED" should work here, and does not."""

    subject: str
    state: Literal["ok", "off", "FAILED"]
    detail: str


def describe() -> str:
    versions = []
    for name in ("mnmt", "torch", "triton"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions.append(f"{name} {importlib.metadata.version(name)}")
    return f"{', '.join(versions)}, Python {platform.python_version()}, {platform.system()} on {platform.machine()}"


def examine() -> Iterator[Finding]:
    yield from _cpu()
    yield from _gpus()
    yield _apex()
    absent = [extra for extra, modules in _EXTRAS.items() if not all(map(importlib.util.find_spec, modules))]
    yield Finding("extras", "off" if absent else "ok", f"not installed: {', '.join(absent)}" if absent else "all")


def _cpu() -> Iterator[Finding]:
    if reason := backends.obstacle("cpu", _CPU, torch.float32):
        yield Finding("CPU kernels", "FAILED", reason)
        return
    from mnmt_kernels import _native, cpu

    forced = os.environ.get("MNMT_CPU_ISA")
    dtypes = list(TOLERANCE)
    own: list[Callable[[], str]] = [
        functools.partial(checks.check_losses, _CPU, "cpu", dtypes),
        functools.partial(checks.check_mining, _CPU),
        functools.partial(checks.check_attention, _CPU, "cpu", dtypes),
        checks.check_beam,
        functools.partial(checks.check_add_norm, _CPU, "cpu", dtypes),
        checks.check_products,
    ]
    for name in (isa.name for isa in _native.Isa):
        if name not in cpu.ISAS:
            yield Finding(f"CPU, {name}", "off", "this CPU lacks the instructions")
            continue
        with mock.patch.dict(os.environ, MNMT_CPU_ISA=name):
            finding = _check(f"CPU, {name}" + " (in use)" * (name == (forced or next(iter(cpu.ISAS)))), own)
        yield finding
    if forced and forced not in cpu.ISAS:
        yield Finding("MNMT_CPU_ISA", "FAILED", f"{forced!r} does not run here; unset it")


def _gpus() -> Iterator[Finding]:
    if not torch.cuda.is_available():
        if not torch.version.cuda:
            problem = "this torch is built without CUDA"
        else:
            problem = f"torch sees none; it needs a driver for CUDA {torch.version.cuda}"
        card = torch_builds.find_card()
        advice = f". The driver reports a card; run: {torch_builds.install_command(card)}" if card else ""
        yield Finding("GPU", "off", problem + advice)
        return
    kinds = {torch.cuda.get_device_name(i): i for i in reversed(range(torch.cuda.device_count()))}
    for name, index in kinds.items():
        yield from _gpu(name, torch.device("cuda", index))


def _gpu(name: str, device: torch.device) -> Iterator[Finding]:
    major, minor = torch.cuda.get_device_capability(device)
    if reason := torch_builds.missing_code(device):
        yield Finding(name, "FAILED", reason)
        return
    yield Finding(name, "ok", f"sm_{major}{minor}, with torch built for CUDA {torch.version.cuda}")
    dtypes = [dtype for dtype in TOLERANCE if dtype != torch.bfloat16 or major >= 8]
    if major < 8:
        yield Finding("bfloat16", "off", 'this card has no such arithmetic; train with precision = "auto" or "fp16"')
    if reason := backends.obstacle("triton", device, torch.float32):
        yield Finding("Triton", "off", f"the losses and the trainer use slow plain torch: it {reason}")
    else:
        steps = [
            functools.partial(check, device, "triton", dtypes) for check in (checks.check_losses, checks.check_add_norm)
        ]
        if major >= 8:
            steps.append(functools.partial(checks.check_attention, device, "triton", [torch.float16, torch.bfloat16]))
        yield _check("Triton", steps)
    if backends.obstacle("cpu", _CPU, torch.float32) is None:  # mining needs the CPU's module too
        from mnmt_kernels.mining.backends import cuda_obstacle

        if reason := "it is for NVIDIA's cards" if torch.version.hip else cuda_obstacle(device):
            built = importlib.util.find_spec("mnmt_kernels._cuda") and not torch.version.hip
            yield Finding("CUDA extension", "FAILED" if built else "off", f"mining uses slow plain torch: {reason}")
        else:
            yield _check("CUDA extension", [functools.partial(checks.check_mining, device)])


def _apex() -> Finding:
    if not importlib.util.find_spec("apex"):
        return Finding("apex", "off", 'not installed; only optimizer = "apex" needs it')
    from mnmt.training.adam import check_apex

    try:
        check_apex(torch.device("cuda" if torch.cuda.is_available() else "cpu"))
    except MnmtError as error:
        return Finding("apex", "off", str(error))
    return Finding("apex", "ok", "FusedAdam loads")


def _check(subject: str, steps: Sequence[Callable[[], str]]) -> Finding:
    try:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            return Finding(subject, "ok", f"matches float64: {', '.join(step() for step in steps)}")
    except Exception as error:  # whatever went wrong is the finding
        return Finding(subject, "FAILED", f"{type(error).__name__}: {error}")
