"""A chunk's products in bytes, around the same row kernels as the dense ones."""

import dataclasses
import importlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from mnmt_kernels.loss import reference as row_reference
from mnmt_kernels.loss.in_bytes import reference
from mnmt_kernels.loss.in_bytes.guard import WORST_MEDIAN_ROW, Guard, Head, Side, least_variance
from mnmt_kernels.loss.in_bytes.reference import GROUP, Centred, Frame, Split, padded
from mnmt_kernels.loss.output_layer import Chunk
from mnmt_kernels.loss.passes import Backend
from mnmt_kernels.loss.problem import Gradients, Needs, Problem
from mnmt_kernels.loss.terms import Rows
from mnmt_kernels.matmul import products

BEST = 32  # of each side's rounded logits, that join the head
SAMPLES = GROUP  # classes whose rows of the weight's gradient are checked
_ABOVE_THE_MEDIAN = 41  # the sampled row of this rank is worse than the median of all rows, 99 times in 100
_FRAME_ROWS = 256  # of each side's hidden states, that set the frame


def row_stride(vocab: int) -> int:
    """An odd number of cache lines, or the rows of a column would evict each other."""
    return padded(vocab) + 16


def spaced_rows(total: int, kept: Tensor | None, most: int) -> Tensor:
    """The numbers of a few of the rows that count, from all over the call."""
    counted = torch.arange(total, device="cpu") if kept is None else kept
    return counted[:: -(-len(counted) // most)]


class _Layer:
    """A rounded output layer, with room for a chunk of its logits."""

    def __init__(self, kernels: Any, weight: Tensor, bias: Tensor | None, states: Tensor, rows: int) -> None:
        mean, of_weight = kernels.moments(weight)
        centre, of_states = kernels.moments(states)
        balance = (_spread(of_weight) / _spread(of_states)).sqrt()
        bias = None if bias is None else bias.float().contiguous()
        self.rounded = kernels.Layer(weight, bias, Frame(mean, centre, balance))
        self.vocab = len(weight)
        self.room = mean.new_empty(rows, row_stride(self.vocab))

    def logits(self, hidden: Tensor) -> Tensor:
        logits = self.room[: len(hidden), : self.vocab]
        self.rounded.logits(hidden, logits)
        return logits


def _spread(variance: Tensor) -> Tensor:
    """Each column's standard deviation, but never so small that dividing by it could do harm."""
    return (variance + 1e-6 * variance.mean() + 1e-30).sqrt()


@dataclasses.dataclass(frozen=True)
class _Trained:
    """The sides of a chunk whose logits have a gradient, stacked."""

    gradient: Split
    hidden: Tensor
    centred: Centred


class ByteProducts:
    """`DenseProducts` in bytes. It keeps what it learns of one chunk until the next `forward`."""

    dtype = teacher_dtype = torch.float32  # in which it takes hidden states

    def __init__(
        self,
        problem: Problem,
        backend: Backend,
        sides: Sequence[Tensor],
        teacher: Tensor | None,
        kept: Tensor | None,
        rows: int,
    ) -> None:
        is_reference = backend is row_reference
        self._kernels: Any = reference if is_reference else importlib.import_module("mnmt_kernels.loss.in_bytes.cpu")
        self._terms = problem.terms
        some = spaced_rows(len(sides[0]), kept, _FRAME_ROWS)
        states = torch.cat([side[some].float() for side in sides]).contiguous()
        self._layer = _Layer(self._kernels, problem.weight, problem.bias, states, len(sides) * rows)
        backend.prepare_output(self._layer.room)
        self._teacher = None
        if teacher is not None and problem.teacher_weight is not None:
            states = teacher[some].float().contiguous()
            self._teacher = _Layer(self._kernels, problem.teacher_weight, problem.teacher_bias, states, rows)
            backend.prepare_output(self._teacher.room)
        self._sample = (2 * torch.arange(SAMPLES, device=some.device) + 1) * self._layer.vocab // (2 * SAMPLES)

    def forward(self, chunk: Chunk, hidden: Tensor, teacher_hidden: Tensor | None) -> list[Tensor]:
        """Each side's logits and then the teacher's, rounded but for the head."""
        count = len(chunk.target)
        self._hidden = hidden.contiguous()
        logits = list(self._layer.logits(self._hidden).split(count))
        factors = [(self._layer, states) for states in self._hidden.split(count)]
        if self._teacher and teacher_hidden is not None:
            factors.append((self._teacher, teacher_hidden.contiguous()))
            logits.append(self._teacher.logits(factors[-1][1]))

        best = [self._kernels.best_classes(side, chunk.target, BEST) for side in logits]
        self._head = _head_of(chunk, best)
        terms = self._terms
        slopes = (terms.gain_a * (terms.squash_a or 1), terms.gain_b * (terms.squash_b or 1))
        self._sides = [
            self._make_head_exact(*of_side, side, classes[:, -1:], slope)
            for of_side, side, classes, slope in zip(factors, logits, best, slopes, strict=False)
        ]
        return logits

    def _make_head_exact(self, layer: _Layer, hidden: Tensor, logits: Tensor, last: Tensor, slope: float) -> Side:
        classes = self._head.classes
        edge = logits.gather(1, last)
        exact = layer.rounded.exact(hidden, classes)
        errors = (logits.gather(1, classes) - exact).where(self._head.is_first & (exact != -torch.inf), 0)
        right = layer.rounded.exact(hidden, self._sample.expand(len(hidden), -1))

        def at_the_sample() -> tuple[Tensor, Tensor]:
            sample = logits[:, self._sample]
            return sample, (sample - right).where(right != -torch.inf, 0)

        # Noise raises the mean of the tail's exponentials as much as this does. Softmax takes it off both again.
        rise = slope * least_variance(errors, at_the_sample()[1])[:, None] / 2
        exact += rise
        right += rise
        logits.scatter_(1, classes, exact)
        return Side(exact, errors, edge, *at_the_sample(), hidden.shape[1])

    def accepts(self, chunk: Chunk, rows: Rows, trained: int, needs: Needs) -> bool:
        """Whether the results are accurate enough to keep. The first `trained` sides now hold gradients."""
        a, *others = self._sides
        guard = Guard(rows, chunk.saved, self._head, a, others[0] if others else None)
        guard.remove_noise_from_kl(chunk.losses)
        if not guard.promises_the_loss(chunk.losses):
            return False
        if not trained:
            return True

        room = self._layer.room[: trained * len(chunk.target)]
        whole = room[:, self._sample]
        gradient = self._split(room, chunk.weights, rows, trained)
        tail = room[:, self._sample]
        above_floor = tail - gradient.floor[:, None]
        if not guard.promises_the_gradient(chunk.weights, gradient, above_floor):
            return False
        hidden = self._hidden[: len(room)]
        self._trained = _Trained(gradient, hidden, self._centred(hidden))
        if not needs.weight or guard.has_less_noise():
            return True
        return self._median_row_error(whole, tail, guard.sampled_errors(chunk.weights, above_floor)) <= WORST_MEDIAN_ROW

    def _split(self, room: Tensor, upstream: Tensor, rows: Rows, trained: int) -> Split:
        """Takes the head out of the gradient in `room`. Any floor would be right, and this one leaves the least."""
        terms = rows.terms
        vocab = self._layer.vocab
        spread = 0.0 if rows.class_weight is not None else terms.smoothing / vocab
        weights = (terms.w0 * terms.gain_a * (terms.squash_a or 1), terms.w1 * terms.gain_b * (terms.squash_b or 1))
        floor = torch.cat([upstream * (-weight * spread) for weight in weights[:trained]])
        head = self._head.classes.repeat(trained, 1)
        of_head = (room.gather(1, head) - floor[:, None]).where(self._head.is_first.repeat(trained, 1), 0)
        room.scatter_(1, head, floor[:, None].expand_as(head))
        room[:, vocab:] = floor[:, None]
        return Split(room[:, :vocab], floor, head, of_head)

    def _centred(self, hidden: Tensor) -> Centred:
        centre, variance = self._kernels.moments(hidden)
        apart = hidden - centre
        norms = (apart / _spread(variance)).square_().mean(1).sqrt_().clamp_(min=1e-3)
        return Centred(centre, norms, apart.div_(norms[:, None]))

    def _median_row_error(self, whole: Tensor, tail: Tensor, noise: Tensor) -> float:
        """A bound on it for the weight's gradient, from the sampled columns [rows, samples] of the logits' gradient."""
        hidden = self._trained.hidden
        floor = self._trained.gradient.floor
        rounded, right, sizes = hidden.new_empty(3, SAMPLES, hidden.shape[1])
        self._kernels.weight_tail(
            tail.contiguous(), floor, self._trained.centred, torch.zeros_like(hidden[0]), rounded, True
        )
        products.multiply((tail - floor[:, None] - noise).T, hidden, right)
        products.multiply((whole - noise).T, hidden, sizes)
        unit = sizes.abs().amax(1, keepdim=True).clamp_(min=1e-30)  # so that no square overflows or vanishes
        errors = ((rounded - right) / unit).norm(dim=1) / (sizes / unit).norm(dim=1).clamp_(min=1)
        return errors.sort().values[_ABOVE_THE_MEDIAN].item() if errors.isfinite().all() else torch.inf

    def hidden_gradient(self, rows: slice) -> Tensor:
        """[rows, D], of these of the stacked rows."""
        return self._layer.rounded.hidden_gradient(Split(*(part[rows] for part in self._trained.gradient)))

    def add_layer_gradients(self, totals: Gradients, needs: Needs, rows: slice, first: bool) -> None:
        """Those of the weight and the bias, from all the `rows` that have a gradient."""
        gradient = self._trained.gradient
        hidden = self._trained.hidden
        of_floor = self._kernels.moments(gradient.floor[:, None] * hidden)[0] * len(hidden)
        weight = totals.weight if needs.weight else None
        sums = self._kernels.weight_tail(gradient.tail, gradient.floor, self._trained.centred, of_floor, weight, first)
        if needs.weight:
            self._kernels.add_weight_head(totals.weight, gradient, hidden)
        if needs.bias:
            sums.add_(gradient.floor.sum()).index_add_(0, gradient.head.flatten(), gradient.of_head.flatten())
            totals.bias.copy_(sums if first else sums.add_(totals.bias))


def _head_of(chunk: Chunk, best: list[Tensor]) -> Head:
    """The target, each side's best classes, and those that a teacher lists."""
    target = chunk.target[:, None]
    listed = [] if chunk.top is None else [chunk.top.indices.where(chunk.top.indices >= 0, target)]
    classes = torch.cat([target, *best, *listed], 1).sort().values
    is_first = classes.diff(prepend=torch.full_like(target, -1)) != 0
    return Head(classes, is_first, is_first & (classes == target))
