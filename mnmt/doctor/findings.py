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

from mnmt.doctor import checks
from mnmt.support import torch_builds
from mnmt.support.errors import MnmtError
from mnmt_kernels import backends
from mnmt_kernels.checks import CPU, TOLERANCE

#: The modules that each extra in pyproject.toml installs.
_EXTRAS = {
    "transformers": ["transformers", "accelerate"],
    "export": ["ctranslate2"],
    "encoders": ["sentence_transformers"],
    "faiss": ["faiss"],
    "plots": ["matplotlib", "sklearn"],
    "moses": ["sacremoses"],
    "ja": ["MeCab"],
    "ko": ["mecab_ko"],
    "parquet": ["pyarrow"],
}
_AMPERE = 8  # the first major version with bfloat16 arithmetic

#: One of `checks`, with its arguments.
_Check = Callable[[], str]


@dataclasses.dataclass(frozen=True)
class Finding:
    """What is "off" is not there to use. What has "FAILED" should work here, and does not."""

    subject: str
    state: Literal["ok", "off", "FAILED"]
    detail: str


def describe() -> str:
    """The versions and the platform, in one line."""
    versions = []
    for name in ("mnmt", "torch", "triton"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions.append(f"{name} {importlib.metadata.version(name)}")
    return f"{', '.join(versions)}, Python {platform.python_version()}, {platform.system()} on {platform.machine()}"


def examine() -> Iterator[Finding]:
    """Each finding as soon as it is made, since compiling for a card takes a while."""
    yield from _cpu()
    yield from _gpus()
    yield _apex()
    yield _extras()


def _cpu() -> Iterator[Finding]:
    """One finding for each instruction set."""
    if reason := backends.obstacle("cpu", CPU, torch.float32):
        yield Finding("CPU kernels", "FAILED", reason)
        return
    from mnmt_kernels import _native, cpu

    forced = os.environ.get("MNMT_CPU_ISA")
    fastest = next(iter(cpu.ISAS))
    in_use = forced or fastest
    dtypes = list(TOLERANCE)
    steps: list[_Check] = [
        functools.partial(checks.check_losses, CPU, "cpu", dtypes),
        functools.partial(checks.check_mining, CPU),
        functools.partial(checks.check_attention, CPU, "cpu", dtypes),
        checks.check_beam,
        functools.partial(checks.check_add_norm, CPU, "cpu", dtypes),
        checks.check_products,
        checks.check_decoder,
    ]
    for isa in _native.Isa:
        subject = f"CPU, {isa.name}"
        if isa.name not in cpu.ISAS:
            yield Finding(subject, "off", "this CPU lacks the instructions")
            continue
        if isa.name == in_use:
            subject += " (in use)"
        with mock.patch.dict(os.environ, MNMT_CPU_ISA=isa.name):
            finding = _check(subject, steps)
        yield finding  # with the caller's own environment back
    if in_use not in cpu.ISAS:
        yield Finding("MNMT_CPU_ISA", "FAILED", f"{forced!r} does not run here; unset it")


def _gpus() -> Iterator[Finding]:
    """Of several cards of one kind, only the first is examined."""
    if not torch.cuda.is_available():
        yield _no_gpu()
        return
    first_of_kind: dict[str, int] = {}
    for index in range(torch.cuda.device_count()):
        first_of_kind.setdefault(torch.cuda.get_device_name(index), index)
    for name, index in first_of_kind.items():
        yield from _gpu(name, torch.device("cuda", index))


def _no_gpu() -> Finding:
    if torch.version.cuda:
        detail = f"torch sees none; it needs a driver for CUDA {torch.version.cuda}"
    else:
        detail = "this torch is built without CUDA"
    if card := torch_builds.find_card():
        detail += f". The driver reports a card; run: {torch_builds.install_command(card)}"
    return Finding("GPU", "off", detail)


def _gpu(name: str, device: torch.device) -> Iterator[Finding]:
    if reason := torch_builds.missing_code(device):
        yield Finding(name, "FAILED", reason)
        return
    major, minor = torch.cuda.get_device_capability(device)
    yield Finding(name, "ok", f"sm_{major}{minor}, with torch built for CUDA {torch.version.cuda}")
    if major < _AMPERE:
        yield Finding("bfloat16", "off", 'this card has no such arithmetic; train with precision = "auto" or "fp16"')
    yield _triton(device, is_before_ampere=major < _AMPERE)
    if backends.obstacle("cpu", CPU, torch.float32) is None:  # mining needs the CPU's module too
        yield _cuda_extension(device)


def _triton(device: torch.device, *, is_before_ampere: bool) -> Finding:
    if reason := backends.obstacle("triton", device, torch.float32):
        return Finding("Triton", "off", f"the losses and the trainer use slow plain torch: it {reason}")
    halves = [torch.float16] if is_before_ampere else [torch.float16, torch.bfloat16]
    dtypes = [torch.float32, *halves]
    steps = [
        functools.partial(checks.check_losses, device, "triton", dtypes),
        functools.partial(checks.check_add_norm, device, "triton", dtypes),
    ]
    if not is_before_ampere:  # an older card uses torch's attention, as float32 does on any
        steps.append(functools.partial(checks.check_attention, device, "triton", halves))
    return _check("Triton", steps)


def _cuda_extension(device: torch.device) -> Finding:
    from mnmt_kernels.mining.backends import cuda_obstacle

    subject = "CUDA extension"
    if torch.version.hip:
        return Finding(subject, "off", "mining uses slow plain torch: it is for NVIDIA's cards")
    if reason := cuda_obstacle(device):
        is_built = importlib.util.find_spec("mnmt_kernels._cuda") is not None
        return Finding(subject, "FAILED" if is_built else "off", f"mining uses slow plain torch: {reason}")
    return _check(subject, [functools.partial(checks.check_mining, device)])


def _apex() -> Finding:
    if not importlib.util.find_spec("apex"):
        return Finding("apex", "off", 'not installed; only optimizer = "apex" needs it')
    from mnmt.training.adam import check_apex

    try:
        check_apex(torch.device("cuda" if torch.cuda.is_available() else "cpu"))
    except MnmtError as error:
        return Finding("apex", "off", str(error))
    return Finding("apex", "ok", "FusedAdam loads")


def _extras() -> Finding:
    absent = []
    for extra, modules in _EXTRAS.items():
        if not all(importlib.util.find_spec(module) for module in modules):
            absent.append(extra)
    if absent:
        return Finding("extras", "off", f"not installed: {', '.join(absent)}")
    return Finding("extras", "ok", "all")


def _check(subject: str, steps: Sequence[_Check]) -> Finding:
    """Runs the checks on the same random numbers every time, and leaves the caller's alone."""
    try:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            passed = [step() for step in steps]
    except Exception as error:  # whatever went wrong is the finding
        return Finding(subject, "FAILED", f"{type(error).__name__}: {error}")
    return Finding(subject, "ok", f"matches float64: {', '.join(passed)}")
