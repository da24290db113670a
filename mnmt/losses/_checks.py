"""Checks on the tensors that a loss is given. Each error names the argument and what it held."""

import torch
from torch import Tensor
from torch.autograd import forward_ad

_FLOATS = (torch.float32, torch.float16, torch.bfloat16, torch.float64)
MAX_SIZE = 2**30  # of rows and of classes: the kernels count each in 32 bits, and only their product in 64


def check_floats(name: str, value: Tensor) -> None:
    _check_tensor(name, value)
    if value.dtype not in _FLOATS:
        raise TypeError(f"{name} must be float32, float16, bfloat16 or float64, got {value.dtype}")
    if forward_ad.unpack_dual(value).tangent is not None:  # a custom operator would drop it without a word
        raise NotImplementedError(f"{name} carries a tangent, but mnmt's losses have no forward-mode derivative")
    if value.dim() == 0 or value.shape[-1] == 0:
        raise ValueError(f"{name} needs a last dimension that is not empty, got shape {tuple(value.shape)}")


def check_pair(name: str, first: Tensor, paired: Tensor) -> None:
    check_floats(f"paired_{name}", paired)
    if paired.shape != first.shape:
        raise ValueError(f"paired_{name} has shape {tuple(paired.shape)}, but {name} has {tuple(first.shape)}")
    check_device(f"paired_{name}", paired, name, first)


def check_output_layer(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> None:
    check_floats("weight", weight)
    if weight.dim() != 2 or weight.shape[0] == 0 or weight.shape[1] != hidden.shape[-1]:
        raise ValueError(
            f"weight has shape {tuple(weight.shape)}, but hidden of shape {tuple(hidden.shape)} needs "
            f"(vocabulary, {hidden.shape[-1]})"
        )
    check_device("weight", weight, "hidden", hidden)
    if bias is not None:
        check_floats("bias", bias)
        if bias.shape != weight.shape[:1]:
            raise ValueError(f"bias has shape {tuple(bias.shape)}, but weight needs {tuple(weight.shape[:1])}")
        check_device("bias", bias, "hidden", hidden)


def check_target(target: Tensor, name: str, rows: Tensor, vocab: int) -> None:
    _check_tensor("target", target)
    if target.dtype not in (torch.int64, torch.int32):
        raise TypeError(f"target must hold class indices as int64 or int32, got {target.dtype}")
    if target.shape != rows.shape[:-1]:
        raise ValueError(
            f"target has shape {tuple(target.shape)}, but {name} of shape {tuple(rows.shape)} needs "
            f"{tuple(rows.shape[:-1])}: one target for each vector along the last dimension"
        )
    check_device("target", target, name, rows)
    if vocab > MAX_SIZE or target.numel() > MAX_SIZE:
        raise ValueError(f"{name} has {target.numel()} rows over {vocab} classes; the limit on each is {MAX_SIZE}")


def check_dtype(name: str, value: Tensor, other_name: str, other: Tensor) -> None:
    if value.dtype != other.dtype:
        raise TypeError(f"{name} is {value.dtype}, but {other_name} is {other.dtype}; cast one to the other")


def check_device(name: str, value: Tensor, other_name: str, other: Tensor) -> None:
    if value.device != other.device:
        raise ValueError(f"{name} is on {value.device}, but {other_name} is on {other.device}")


def _check_tensor(name: str, value: object) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")
    if hasattr(value, "device_mesh"):
        raise TypeError(f"{name} is a DTensor, and the kernels need a local tensor: pass {name}.full_tensor()")
    if value.layout != torch.strided or value.is_nested:
        raise TypeError(f"{name} must be a dense tensor, got {'a nested one' if value.is_nested else value.layout}")
