"""Chooses the backend that computes the rows."""

import functools
import importlib
import subprocess
import warnings
from typing import Protocol

import torch
from torch import Tensor

from mnmt_kernels import checks, reference
from mnmt_kernels.terms import Rows, Variant, Writes

NAMES = ("auto", "triton", "cpu", "torch")
_MODULES = {"cpu": "mnmt_kernels.cpu", "triton": "mnmt_kernels.gpu.launch"}
_NATIVE_TO = {"cpu": "cpu", "cuda": "triton"}

_passed: set[tuple[torch.device, torch.dtype, Variant | None]] = set()
_failed: set[torch.device] = set()


class Backend(Protocol):
    def prepare_output(self, fresh: Tensor) -> None:
        """Readies a contiguous tensor that nothing has written yet."""

    def forward(self, rows: Rows, ignore_index: int | None, loss: Tensor, saved: Tensor) -> None:
        """Fills `loss` [rows] and `saved` [rows, Saved.WIDTH], both contiguous. An ignored row gets zeros."""

    def backward(
        self, rows: Rows, saved: Tensor, upstream: Tensor, grad_a: Tensor | None, grad_b: Tensor | None
    ) -> None:
        """Fills the gradients, each row scaled by the contiguous `upstream` [rows].

        Those asked for are all fresh and contiguous, or all the very objects `rows.a` and `rows.b`, which then
        have unit column stride and do not overlap.
        """

    def fused(
        self, rows: Rows, ignore_index: int | None, upstream: Tensor, loss: Tensor, saved: Tensor, writes: Writes
    ) -> None:
        """`forward`, and then `backward` in place. Both logits are [1, rows, V], with the same strides."""


def native(device: torch.device) -> str:
    """The name of the backend that is written for this device."""
    return _NATIVE_TO.get(device.type, "torch")


def choose_checked(name: str, device: torch.device, dtype: torch.dtype, variant: Variant | None = None) -> Backend:
    """`choose`, but on a card "auto" first checks the variant's kernels, once, and leaves Triton if they are wrong."""
    kernels = choose(name, device, dtype)
    if name != "auto" or kernels is reference or native(device) != "triton":
        return kernels
    key = (device, dtype, variant)
    if variant is not None and key not in _passed and device not in _failed and not _is_capturing(device):
        if reason := checks.failure(lambda: checks.check_loss(kernels, device, dtype, variant)):
            _failed.add(device)
            _warn_of_fallback("triton", device, f"failed its check ({reason})")
        else:
            _passed.add(key)
    return reference if device in _failed else kernels


def _is_capturing(device: torch.device) -> bool:
    """A check reads its results, which a CUDA graph's capture forbids. The warm-up before the capture has made it."""
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def _warn_of_fallback(name: str, device: torch.device, reason: str) -> None:
    warnings.warn(
        f'mnmt\'s losses are using their slow "torch" backend on {device}: backend="{name}" {reason}. '
        'Pass backend="torch", or in a recipe plain = ["loss"], to accept that without this warning.',
        RuntimeWarning,
        stacklevel=1,
    )


@functools.cache
def choose(name: str, device: torch.device, dtype: torch.dtype) -> Backend:
    """The named backend, or an error that says why it cannot run. "auto" falls to "torch", warning once."""
    if name == "auto":
        name = native(device)
        if name != "torch" and (reason := obstacle(name, device, dtype)):
            _warn_of_fallback(name, device, reason)
            name = "torch"
    if name == "torch":
        return reference
    if reason := obstacle(name, device, dtype):
        raise RuntimeError(f'backend="{name}" {reason}')
    return importlib.import_module(_MODULES[name])


def obstacle(name: str, device: torch.device, dtype: torch.dtype) -> str | None:
    """Why "cpu" or "triton" cannot run on such tensors, or None if it can."""
    if dtype == torch.float64:
        return f"takes float32, float16 and bfloat16, not {dtype}"
    if name == "triton" and torch.version.hip:
        return "is written for NVIDIA's warps of 32 threads, and this is ROCm"
    try:
        module = importlib.import_module(_MODULES[name])
    except ImportError as error:
        remedy = "install Triton 3.6 or newer" if name == "triton" else "reinstall mnmt to build it"
        return f"did not load ({error}); {remedy}"
    interpreted = name == "triton" and device.type == "cpu" and module.INTERPRETED
    if _NATIVE_TO.get(device.type) != name and not interpreted:
        return f"needs {'CUDA' if name == 'triton' else 'CPU'} tensors, and these are on {device}"
    if name == "triton" and not interpreted:
        try:
            importlib.import_module("triton.runtime").driver.active.get_current_target()
        except (RuntimeError, OSError, subprocess.CalledProcessError) as error:
            return f"cannot launch ({error}); Triton builds its launcher with a C compiler and Python's headers"
    return None
