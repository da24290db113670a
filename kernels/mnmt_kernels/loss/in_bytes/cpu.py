"""Hands addresses and strides to csrc/loss/bytes/. reference.py says what each function does.

Every tensor is float32 or int64 with adjacent columns, but for the weight and what `moments` takes.
"""

import torch
from torch import Tensor

from mnmt_kernels import _native
from mnmt_kernels.cpu import DTYPES, address, machine, prepare_output
from mnmt_kernels.loss.in_bytes.reference import Centred, Frame, Split, padded


def moments(matrix: Tensor) -> tuple[Tensor, Tensor]:
    mean, variance = matrix.new_empty(2, matrix.shape[1], dtype=torch.float32)
    _native.moments(machine(), _matrix(matrix), mean.data_ptr(), variance.data_ptr())
    return mean, variance


def best_classes(logits: Tensor, target: Tensor, k: int) -> Tensor:
    target = target.contiguous()
    best = target.new_empty(len(target), k)
    _native.best_classes(machine(), _matrix(logits), target.data_ptr(), k, best.data_ptr())
    return best


class Layer:
    def __init__(self, weight: Tensor, bias: Tensor | None, frame: Frame) -> None:
        vocab, self._width = weight.shape
        panels = frame.mean.new_empty(padded(vocab), _native.PANEL_HEADER_WORDS + self._width // 4)
        prepare_output(panels)
        tensors = (bias, *frame, panels, panels.new_empty(len(panels)))
        self._held = (weight, tensors)  # the native layer has only their addresses
        self._native = _native.ByteLayer(_matrix(weight), *map(address, tensors))
        self._native.round(machine())

    def logits(self, hidden: Tensor, out: Tensor) -> None:
        assert out.stride(0) >= padded(out.shape[1]), "whole groups are written"
        self._native.logits(machine(), _matrix(hidden), _matrix(out))

    def exact(self, hidden: Tensor, classes: Tensor) -> Tensor:
        classes = classes.contiguous()
        values = hidden.new_empty(classes.shape)
        self._native.exact(machine(), _matrix(hidden), _head(classes, values))
        return values

    def hidden_gradient(self, gradient: Split) -> Tensor:
        tail, floor, head, of_head = gradient
        out = tail.new_empty(len(tail), self._width)
        self._native.hidden_gradient(machine(), _matrix(tail), floor.data_ptr(), _head(head, of_head), _matrix(out))
        return out


def weight_tail(
    tail: Tensor, floor: Tensor, hidden: Centred, constant: Tensor, total: Tensor | None, first: bool
) -> Tensor:
    sums = tail.new_empty(tail.shape[1])
    states = (_matrix(hidden.unit), hidden.norms.data_ptr(), hidden.centre.data_ptr(), constant.data_ptr())
    _native.weight_tail(machine(), _matrix(tail), floor.data_ptr(), *states, address(total), not first, sums.data_ptr())
    return sums


def add_weight_head(total: Tensor, gradient: Split, hidden: Tensor) -> None:
    _native.add_weight_head(machine(), _head(gradient.head, gradient.of_head), _matrix(hidden), _matrix(total))


def _matrix(matrix: Tensor) -> "tuple[int, _native.Dtype, int, int, int]":
    assert matrix.stride(1) == 1
    return matrix.data_ptr(), DTYPES[matrix.dtype], matrix.shape[0], matrix.shape[1], matrix.stride(0)


def _head(classes: Tensor, values: Tensor) -> tuple[int, int, int]:
    assert classes.is_contiguous()
    assert values.is_contiguous()
    return classes.data_ptr(), values.data_ptr(), classes.shape[1]
