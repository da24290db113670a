"""What a backend's kernels are, the order in which they run, and what the ranks exchange between them."""

from typing import NamedTuple, Protocol

from torch import Tensor

from mnmt_kernels.loss import reference, shards
from mnmt_kernels.loss.terms import Rows, Saved, Work, Writes


class Backend(Protocol):
    """The row computations. Validation, reduction, autograd and the ranks' exchange are written once, outside."""

    __name__: str  # a backend is a module

    def prepare_output(self, fresh: Tensor) -> None:
        """Readies a tensor that nothing has written yet."""

    def forward(self, rows: Rows, ignore_index: int | None, loss: Tensor, saved: Tensor) -> None:
        """Fills `loss` [rows] and `saved` [rows, Saved.WIDTH], both contiguous. An ignored row gets zeros.

        The JS term is left out, and its columns are 0.
        """

    def mixture(self, rows: Rows, saved: Tensor) -> None:
        """Fills `Saved.KL_AM` and `Saved.KL_BM` with their sums over these columns, from the other saved columns."""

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
        """`forward`, and then `backward` in place. Both logits are [rows, V], with the same strides. No JS."""


class Passes(NamedTuple):
    """Runs `kernels` over some rows. The methods take what those of `Backend` take."""

    kernels: Backend
    ignore_index: int | None
    group: str | None = None  # the ranks that share the vocabulary, by `shards.name_of`

    def forward(self, rows: Rows, loss: Tensor, saved: Tensor) -> None:
        """The whole loss of each row, and all its saved columns."""
        self.kernels.forward(rows, self.ignore_index, loss, saved)
        if self._takes_one_pass(rows):
            return
        if self.group is not None:
            shards.join(self.group, rows, saved)
        if rows.work & Work.MIXED:
            self.kernels.mixture(rows, saved)
            if self.group is not None:
                shards.add_up(self.group, saved[:, Saved.KL_AM : Saved.KL_BM + 1])
        loss.copy_(reference.loss_of(saved, rows.terms))

    def backward(
        self, rows: Rows, saved: Tensor, upstream: Tensor, grad_a: Tensor | None, grad_b: Tensor | None
    ) -> None:
        """It exchanges nothing."""
        self.kernels.backward(rows, saved, upstream, grad_a, grad_b)

    def forward_and_backward(self, rows: Rows, upstream: Tensor, loss: Tensor, saved: Tensor, writes: Writes) -> None:
        """`forward`, and the gradients written over the logits."""
        if self._takes_one_pass(rows):
            self.kernels.fused(rows, self.ignore_index, upstream, loss, saved, writes)
            return
        self.forward(rows, loss, saved)
        grad_a = rows.a if writes.a else None
        grad_b = rows.b if writes.b else None
        self.backward(rows.for_gradient(), saved, upstream, grad_a, grad_b)

    def _takes_one_pass(self, rows: Rows) -> bool:
        return self.group is None and not rows.work & Work.MIXED
