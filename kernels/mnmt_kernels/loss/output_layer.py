"""The output layer's three matrix products."""

import itertools
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from mnmt_kernels.matmul import products

_MAX_TILE = 4096


class OutputLayer:
    """logits = hidden·weightᵀ + bias and its gradients, a tile of the vocabulary at a time.

    Tiles bound the temporaries where the weight has to be widened, or a product widened before it is added.
    """

    def __init__(self, weight: Tensor, bias: Tensor | None, wanted: torch.dtype, budget: int) -> None:
        vocab, width = weight.shape
        dtype = products.product_dtype(weight.device, wanted)
        self.dtype = dtype
        widened = weight.itemsize < dtype.itemsize
        self.weight = weight if widened else weight.to(dtype)  # narrowed once, as autocast would
        self.bias = None if bias is None else bias.to(dtype)
        if widened or (dtype.itemsize < 4 and not weight.is_cuda):
            per_class = width * (4 if widened else 6)
            tile = products.aligned(max(1, min(_MAX_TILE, vocab, budget // 8 // per_class)))
            self.scratch_bytes = tile * per_class
        else:
            tile = products.aligned(vocab) if weight.is_cuda else vocab
            self.scratch_bytes = 0
        self._tile = tile
        self._wide = weight.new_empty((tile, width), dtype=dtype) if widened else None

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
            yield rows if self._wide is None else self._wide[: len(rows)].copy_(rows)
