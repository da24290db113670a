"""Which device and precision to run in, and how tensors get there."""

import contextlib
from collections.abc import Callable
from typing import Any, Literal, TypeVar, cast

import torch
from torch import Tensor

from mnmt.support import torch_builds
from mnmt.support.errors import MnmtError
from mnmt_kernels.matmul.products import product_dtype

Precision = Literal["auto", "fp32", "bf16", "fp16"]
Nest = TypeVar("Nest")
_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def choose_device(name: str | torch.device = "auto") -> torch.device:
    """The device with its index, or an error that says why it cannot be used. `auto` is a GPU if there is one."""
    wanted = name
    if name == "auto":
        wanted = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.empty(0, device=torch.device(wanted)).device  # only an allocation shows that it is there
    except (RuntimeError, AssertionError, ImportError) as error:
        first_line = str(error).splitlines()[0]
        raise MnmtError(f"cannot use device {str(name)!r}: {first_line}") from None
    if device.type == "cuda" and (reason := torch_builds.missing_code(device)):
        raise MnmtError(f"cannot use {torch.cuda.get_device_name(device)}: {reason}")
    return device


def choose_dtype(precision: str, device: torch.device) -> torch.dtype:
    """`auto` is bf16 where the hardware computes in it, fp16 on an older GPU, and otherwise fp32."""
    is_before_ampere = device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 0)
    if precision == "auto":
        return torch.float16 if is_before_ampere else product_dtype(device, torch.bfloat16)
    if precision not in _DTYPES:
        raise MnmtError(f"precision must be auto, {', '.join(_DTYPES)}; got {precision!r}")
    if precision == "bf16" and is_before_ampere:
        raise MnmtError(f"{torch.cuda.get_device_name(device)} has no bf16 arithmetic; use fp16 or auto")
    return _DTYPES[precision]


def autocast(device: torch.device, dtype: torch.dtype) -> contextlib.AbstractContextManager[Any]:
    """`torch.autocast`, or nothing for float32, which that does not take."""
    if dtype == torch.float32:
        return contextlib.nullcontext()
    return torch.autocast(device.type, dtype)


def map_tensors(function: Callable[..., Tensor], nest: Nest, *others: Nest) -> Nest:
    """Applies `function` to each tensor in nested tuples, with the tensors that are in the same place in `others`."""
    if isinstance(nest, Tensor):
        return cast(Nest, function(nest, *others))
    if not isinstance(nest, tuple):
        return nest
    places = zip(nest, *cast(Any, others), strict=True)
    items = [map_tensors(function, *place) for place in places]
    rebuild = getattr(nest, "_make", tuple)  # a NamedTuple keeps its class
    return cast(Nest, rebuild(items))


def to_device(nest: Nest, device: torch.device) -> Nest:
    """Moves nested tuples of CPU tensors, without waiting for the device."""
    return map_tensors(lambda tensor: pinned_for(device, tensor).to(device, non_blocking=True), nest)


def pinned_for(device: torch.device, tensor: Tensor) -> Tensor:
    """Only a copy from pinned memory never waits for a GPU. torch does not reuse that memory until the copy is done."""
    return tensor.pin_memory() if device.type == "cuda" else tensor
