"""The output layer's three matrix products, dense. in_bytes/ has the other way to take them."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from mnmt_kernels.loss.passes import Backend
from mnmt_kernels.loss.problem import Gradients, Needs
from mnmt_kernels.loss.terms import Rows, Top, loss_dtype
from mnmt_kernels.matmul import products

_MAX_TILE = 4096


class Chunk(NamedTuple):
    """Some of a call's rows."""

    start: int  # the rows that were computed before them
    rows: Tensor | slice | None  # where they are. None is all of them, which spares a small call a dozen views
    target: Tensor
    top: Top | None
    weights: Tensor  # of each row's loss in the gradient
    losses: Tensor  # to be filled, like `saved`
    saved: Tensor


class OutputLayer:
    """logits = hidden·weightᵀ + bias and its gradients, a tile of the vocabulary at a time.

    Tiles bound the temporaries where the weight has to be widened, or a product widened before it is added.
    """

    def __init__(self, weight: Tensor, bias: Tensor | None, wanted: torch.dtype, budget: int) -> None:
        vocab, width = weight.shape
        dtype = products.product_dtype(weight.device, wanted)
        self.dtype = dtype
        widened = weight.itemsize < dtype.itemsize
        self._given = weight
        self._is_widened = widened
        self.bias = None if bias is None else bias.to(dtype)
        if widened or (dtype.itemsize < 4 and not weight.is_cuda):
            per_class = width * (4 if widened else 6)
            tile = products.aligned(max(1, min(_MAX_TILE, vocab, budget // 8 // per_class)))
            self.scratch_bytes = tile * per_class
        else:
            tile = products.aligned(vocab) if weight.is_cuda else vocab
            self.scratch_bytes = 0
        self._tile = tile

    @functools.cached_property
    def weight(self) -> Tensor:
        """Narrowed once, as autocast would, and not before a product needs it."""
        return self._given if self._is_widened else self._given.to(self.dtype)

    @functools.cached_property
    def _wide(self) -> Tensor:
        return self.weight.new_empty((self._tile, self.weight.shape[1]), dtype=self.dtype)

    def room(self, rows: int) -> Tensor:
        """For the logits [rows, V] of a chunk, with each row aligned for tensor cores."""
        vocab = self.weight.shape[0]
        padded = self.weight.new_empty(rows, products.padded(vocab), dtype=self.dtype)
        return padded if padded.shape[1] == vocab else padded[:, :vocab]

    def forward(self, hidden: Tensor, logits: Tensor) -> None:
        """Writes the `logits` [rows, V] of `hidden` [rows, D]."""
        biases = itertools.repeat(None) if self.bias is None else self._tiles(self.bias, 0)
        for weight, out, bias in zip(self._weights(), self._tiles(logits, 1), biases, strict=False):
            products.multiply(hidden, weight.T, out, bias)

    def hidden_gradient(self, grad_logits: Tensor, dtype: torch.dtype) -> Tensor:
        """[rows, D], summed in `dtype`."""
        total = grad_logits.new_empty(grad_logits.shape[0], self.weight.shape[1], dtype=dtype)
        for i, (part, weight) in enumerate(zip(self._tiles(grad_logits, 1), self._weights(), strict=True)):
            products.accumulate(total, part, weight, first=i == 0)
        return total

    def add_weight_gradient(self, total: Tensor, grad_logits: Tensor, hidden: Tensor, first: bool) -> None:
        """Adds to `total` [V, D]; the `first` call overwrites it."""
        for out, part in zip(self._tiles(total, 0), self._tiles(grad_logits, 1), strict=True):
            products.accumulate(out, part.T, hidden, first)

    def add_bias_gradient(self, total: Tensor, grad_logits: Tensor, first: bool) -> None:
        """The bias is the weight of an input that is always 1."""
        self.add_weight_gradient(total[:, None], grad_logits, grad_logits.new_ones((len(grad_logits), 1)), first)

    def _tiles(self, tensor: Tensor, classes_axis: int) -> Sequence[Tensor]:
        return [tensor] if tensor.shape[classes_axis] <= self._tile else tensor.split(self._tile, classes_axis)

    def _weights(self) -> Iterator[Tensor]:
        """Each tile of the weight, in the products' dtype. A widened one lasts until the next is taken."""
        for rows in self._tiles(self.weight, 0):
            yield self._wide[: len(rows)].copy_(rows) if self._is_widened else rows


class DenseProducts:
    """Of one chunk after another. The sides that share `layer` are stacked, so each product serves both."""

    def __init__(
        self, layer: OutputLayer, teacher: OutputLayer | None, backend: Backend, sides: int, rows: int
    ) -> None:
        self.dtype = layer.dtype  # in which it takes hidden states
        self.teacher_dtype = teacher.dtype if teacher else layer.dtype
        self._layer = layer
        self._teacher = teacher
        self._room = layer.room(sides * rows)
        backend.prepare_output(self._room)
        if teacher:
            self._teachers_room = teacher.room(rows)
            backend.prepare_output(self._teachers_room)

    def forward(self, chunk: Chunk, hidden: Tensor, teacher_hidden: Tensor | None) -> list[Tensor]:
        """Each side's logits [rows, V], and then the teacher's."""
        count = chunk.target.numel()
        self._hidden = hidden
        self._logits = _rows(self._room, slice(0, hidden.shape[0]))
        self._layer.forward(hidden, self._logits)
        logits = [self._logits] if hidden.shape[0] == count else list(self._logits.split(count))
        if self._teacher and teacher_hidden is not None:
            logits.append(self._teachers_room[:count])
            self._teacher.forward(teacher_hidden, logits[-1])
        return logits

    def accepts(self, chunk: Chunk, rows: Rows, trained: int, needs: Needs) -> bool:
        """These products are the standard that others must meet."""
        return True

    def hidden_gradient(self, rows: slice) -> Tensor:
        """[rows, D], once these of the stacked logits have become their gradient."""
        return self._layer.hidden_gradient(_rows(self._logits, rows), loss_dtype(self.dtype))

    def add_layer_gradients(self, totals: Gradients, needs: Needs, rows: slice, first: bool) -> None:
        """Those of the weight and the bias, from these of the stacked rows. The `first` call overwrites them."""
        gradient = _rows(self._logits, rows)
        if needs.weight:
            self._layer.add_weight_gradient(totals.weight, gradient, _rows(self._hidden, rows), first)
        if needs.bias:
            self._layer.add_bias_gradient(totals.bias, gradient, first)


def _rows(matrix: Tensor, rows: slice) -> Tensor:
    return matrix if rows.stop - rows.start == matrix.shape[0] else matrix[rows]
