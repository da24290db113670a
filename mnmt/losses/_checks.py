"""Checks on the tensors that a loss is given. Each error names the argument and what it held."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

_FLOATS = (torch.float32, torch.float16, torch.bfloat16, torch.float64)
MAX_SIZE = 2**30  # of rows and of classes: the kernels count each in 32 bits, and only their product in 64


def floats(name: str, value: Any, may_be_empty: bool = False) -> Tensor:
    """`value`, if it is a dense tensor of floats with a last dimension."""
    tensor = _dense(name, value)
    if tensor.dtype not in _FLOATS:
        raise TypeError(f"{name} must be float32, float16, bfloat16 or float64, got {tensor.dtype}")
    if forward_ad.unpack_dual(tensor).tangent is not None:  # a custom operator would drop it without a word
        raise NotImplementedError(f"{name} carries a tangent, but mnmt's losses have no forward-mode derivative")
    if tensor.dim() == 0 or (tensor.shape[-1] == 0 and not may_be_empty):
        raise ValueError(f"{name} needs a last dimension that is not empty, got shape {tuple(tensor.shape)}")
    return tensor


def check_pair(name: str, first: Tensor, paired: Tensor) -> None:
    """Of `paired_NAME`, which has the shape and the device of `NAME`."""
    if paired.shape != first.shape:
        raise ValueError(f"paired_{name} has shape {tuple(paired.shape)}, but {name} has {tuple(first.shape)}")
    check_device(f"paired_{name}", paired, name, first)


def check_teacher(name: str, student: Tensor, teacher: Tensor) -> None:
    """Of `teacher_NAME`, which has the rows and the device of `NAME`."""
    if teacher.shape[:-1] != student.shape[:-1]:
        raise ValueError(
            f"teacher_{name} has shape {tuple(teacher.shape)}, but {name} has {tuple(student.shape)}: "
            "the teacher needs one vector for each of the student's"
        )
    check_device(f"teacher_{name}", teacher, name, student)


def check_top_k(indices: Any, log_probs: Any, name: str, rows: Tensor) -> None:
    """Of a teacher's best classes for each vector of `rows`, the argument of this name."""
    classes = _dense("teacher_indices", indices)
    if classes.dtype not in (torch.int64, torch.int32):
        raise TypeError(f"teacher_indices must hold class indices as int64 or int32, got {classes.dtype}")
    floats("teacher_log_probs", log_probs)
    if classes.shape != log_probs.shape or classes.shape[:-1] != rows.shape[:-1]:
        raise ValueError(
            f"teacher_indices has shape {tuple(classes.shape)} and teacher_log_probs {tuple(log_probs.shape)}, but "
            f"{name} of shape {tuple(rows.shape)} needs both to be {tuple(rows.shape[:-1])} followed by k"
        )
    check_device("teacher_indices", classes, name, rows)
    check_device("teacher_log_probs", log_probs, name, rows)


def check_same_vocabulary(name: str, student: int, teacher: int) -> None:
    """Of the number of classes in `NAME` and in `teacher_NAME`."""
    if teacher != student:
        raise ValueError(
            f"teacher_{name} has {teacher} classes, but {name} has {student}: distillation needs one vocabulary. "
            f"If the larger is only padded, keep its first {min(student, teacher)} classes"
        )


def output_layer(prefix: str, hidden: Tensor, weight: Any, bias: Any, is_slice: bool) -> Tensor:
    """The weight, if it and the bias fit `hidden`. The three arguments' names begin with `prefix`."""
    matrix = floats(f"{prefix}weight", weight)
    if matrix.dim() != 2 or matrix.shape[1] != hidden.shape[-1] or (matrix.shape[0] == 0 and not is_slice):
        raise ValueError(
            f"{prefix}weight has shape {tuple(matrix.shape)}, but {prefix}hidden of shape {tuple(hidden.shape)} "
            f"needs (vocabulary, {hidden.shape[-1]})"
        )
    check_device(f"{prefix}weight", matrix, f"{prefix}hidden", hidden)
    if bias is not None:
        floats(f"{prefix}bias", bias, may_be_empty=is_slice)
        if bias.shape != matrix.shape[:1]:
            raise ValueError(
                f"{prefix}bias has shape {tuple(bias.shape)}, but {prefix}weight needs {tuple(matrix.shape[:1])}"
            )
        check_device(f"{prefix}bias", bias, f"{prefix}hidden", hidden)
    return matrix


def check_target(value: Any, name: str, rows: Tensor) -> None:
    """Of a target with one class for each vector of `rows`, the argument of this name."""
    target = _dense("target", value)
    if target.dtype not in (torch.int64, torch.int32):
        raise TypeError(f"target must hold class indices as int64 or int32, got {target.dtype}")
    if target.shape != rows.shape[:-1]:
        raise ValueError(
            f"target has shape {tuple(target.shape)}, but {name} of shape {tuple(rows.shape)} needs "
            f"{tuple(rows.shape[:-1])}: one target for each vector along the last dimension"
        )
    check_device("target", target, name, rows)


def check_size(name: str, rows: int, vocab: int) -> None:
    """Refuses more than the kernels can count."""
    if vocab > MAX_SIZE or rows > MAX_SIZE:
        raise ValueError(f"{name} has {rows} rows over {vocab} classes; the limit on each is {MAX_SIZE}")


def check_class_weight(value: Any) -> None:
    """Of the option alone, before the vocabulary's size is known."""
    class_weight = floats("class_weight", value, may_be_empty=True)
    if class_weight.dim() != 1:
        raise ValueError(f"class_weight must have one dimension, got shape {tuple(class_weight.shape)}")
    if class_weight.requires_grad:
        raise ValueError("class_weight requires a gradient, but the loss gives it none: pass class_weight.detach()")


def check_dtype(name: str, value: Tensor, other_name: str, other: Tensor) -> None:
    """Refuses two dtypes."""
    if value.dtype != other.dtype:
        raise TypeError(f"{name} is {value.dtype}, but {other_name} is {other.dtype}; cast one to the other")


def check_device(name: str, value: Tensor, other_name: str, other: Tensor) -> None:
    """Refuses two devices."""
    if value.device != other.device:
        raise ValueError(f"{name} is on {value.device}, but {other_name} is on {other.device}")


def is_dtensor(value: object) -> bool:
    """Without importing torch.distributed.tensor, which takes a second."""
    return hasattr(value, "device_mesh") and isinstance(value, Tensor)


def _dense(name: str, value: object) -> Tensor:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")
    if value.layout != torch.strided or value.is_nested:
        raise TypeError(f"{name} must be a dense tensor, got {'a nested one' if value.is_nested else value.layout}")
    return value
