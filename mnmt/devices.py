"""Which device and precision to run in."""

import contextlib
from typing import Any, Literal

import torch

from mnmt.errors import MnmtError
from mnmt_kernels.products import product_dtype

Precision = Literal["auto", "fp32", "bf16", "fp16"]
_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def choose_device(name: str | torch.device = "auto") -> torch.device:
    try:
        device = torch.device(("cuda" if torch.cuda.is_available() else "cpu") if name == "auto" else name)
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise MnmtError(f"cannot use device {str(name)!r}: {str(error).splitlines()[0]}") from None


def choose_dtype(precision: str, device: torch.device) -> torch.dtype:
    """`auto` is bf16 where the hardware computes in it, fp16 on an older GPU, and otherwise fp32."""
    old_gpu = device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 0)
    if precision == "auto":
        return torch.float16 if old_gpu else product_dtype(device, torch.bfloat16)
    if precision not in _DTYPES:
        raise MnmtError(f"precision must be auto, {', '.join(_DTYPES)}; got {precision!r}")
    if precision == "bf16" and old_gpu:
        raise MnmtError(f"{torch.cuda.get_device_name(device)} has no bf16 arithmetic; use fp16 or auto")
    return _DTYPES[precision]


def autocast(device: torch.device, dtype: torch.dtype) -> contextlib.AbstractContextManager[Any]:
    return contextlib.nullcontext() if dtype == torch.float32 else torch.autocast(device.type, dtype)
