"""Chooses the backend that computes the rows."""

import functools
import importlib
import warnings

import torch

from mnmt_kernels import checks
from mnmt_kernels.backends import native, obstacle
from mnmt_kernels.loss import reference
from mnmt_kernels.loss.check import check_loss
from mnmt_kernels.loss.passes import Backend
from mnmt_kernels.loss.terms import Variant

NAMES = ("auto", "triton", "cpu", "torch")
_MODULES = {"cpu": "mnmt_kernels.loss.cpu", "triton": "mnmt_kernels.loss.gpu"}

_passed: set[tuple[torch.device, torch.dtype, Variant | None]] = set()
_failed: set[torch.device] = set()


def choose_checked(name: str, device: torch.device, dtype: torch.dtype, variant: Variant | None = None) -> Backend:
    """`choose`, but on a card "auto" first checks the variant's kernels, once, and leaves Triton if they are wrong."""
    kernels = choose(name, device, dtype)
    if name != "auto" or kernels.__name__ != _MODULES["triton"]:
        return kernels
    key = (device, dtype, variant)
    if variant is not None and key not in _passed and device not in _failed and not _is_capturing(device):
        if reason := checks.failure(lambda: check_loss(kernels, device, dtype, variant)):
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
