"""The loss from hidden states, a chunk of rows at a time, with each chunk's gradient written over its logits."""

import dataclasses
import math
from typing import NamedTuple

import torch
from torch import Tensor

from mnmt_kernels.loss import backends, reference
from mnmt_kernels.loss.op import check_targets, make_rows
from mnmt_kernels.loss.output_layer import OutputLayer
from mnmt_kernels.loss.terms import Terms, Variant, Work, Writes, empty_results, loss_dtype
from mnmt_kernels.matmul import products

# On a CPU, a chunk of this many rows already dwarfs the weight, and a larger one would only leave the cache.
_CPU_ROWS = 512
_CPU_ROWS_PER_WIDTH = 4


class Needs(NamedTuple):
    """Which gradients to compute."""

    a: bool = False
    b: bool = False
    weight: bool = False
    bias: bool = False


class Gradients(NamedTuple):
    """In float32 or float64, shaped like the inputs. One that is not needed is empty."""

    a: Tensor
    b: Tensor
    weight: Tensor
    bias: Tensor


@dataclasses.dataclass(frozen=True)
class Problem:
    """One call's inputs and settings. The logits of side a are a·weightᵀ + bias, and likewise those of b."""

    a: Tensor  # [..., D]
    b: Tensor | None
    weight: Tensor  # [V, D]
    bias: Tensor | None
    target: Tensor  # [...]
    terms: Terms
    ignore_index: int | None
    drop_ignored: bool  # ignored rows reach no product, at the price of one host synchronisation
    detach_b: bool  # no gradient passes through b's logits, not to the weight either
    dtype: torch.dtype  # the precision asked of the products
    budget: int | None  # bytes
    backend: str


@dataclasses.dataclass(frozen=True)
class Result:
    """What one pass over the chunks computes."""

    losses: Tensor  # [rows]
    saved: Tensor  # [rows, Saved.WIDTH]
    gradients: Gradients


def default_budget(weight: Tensor) -> int:
    """Each chunk streams the whole weight and its gradient through memory, so a large weight needs large chunks."""
    return max((96 if weight.device.type == "cpu" else 256) * 2**20, 2 * weight.numel())


def empty_gradients(
    a: Tensor, b: Tensor | None, weight: Tensor, bias: Tensor | None, needs: Needs, dtype: torch.dtype
) -> Gradients:
    """Room for the gradients of products in `dtype`."""

    def room(like: Tensor | None, is_needed: bool) -> Tensor:
        shape = like.shape if is_needed and like is not None else (0,)
        return a.new_empty(shape, dtype=loss_dtype(dtype))

    return Gradients(room(a, needs.a), room(b, needs.b), room(weight, needs.weight), room(bias, needs.bias))


def run(problem: Problem, needs: Needs, upstream: Tensor | None = None, stats: bool = False) -> Result:
    """Each row's loss, and the gradients of their sum, weighted by `upstream` [rows] if there is one."""
    with torch.autocast(problem.a.device.type, enabled=False):
        return _Pass(problem, needs, stats).run(upstream)


class _Pass:
    def __init__(self, problem: Problem, needs: Needs, stats: bool) -> None:
        self.problem = problem
        self.needs = needs
        self.stats = stats
        a = problem.a
        b = problem.b
        weight = problem.weight
        dtype = products.product_dtype(a.device, problem.dtype)
        work = problem.terms.work(stats=stats, has_pair=b is not None)

        # Sides are numbered 0 and 1. A chunk stacks them, so that each product serves both at once.
        self.sides = [a.reshape(-1, a.shape[-1])]  # each [rows, D]
        if b is not None and work & Work.PAIRED:
            self.sides.append(b.reshape(-1, b.shape[-1]))

        # The sides whose hidden states get a gradient, and those whose logits must have one for any input's sake.
        flowing = [0, 1] if problem.terms.paired and not problem.detach_b else [0]
        self.to_hidden = [side for side in flowing if needs[side]]
        self.to_logits = flowing if needs.weight or needs.bias else self.to_hidden
        self.writes = Writes(a=0 in self.to_logits, b=1 in self.to_logits) if self.to_logits else None

        self.kernels = backends.choose_checked(
            problem.backend, a.device, dtype, Variant(len(weight), work, self.writes)
        )
        check_targets(problem.target, len(weight), problem.ignore_index)
        self.budget = problem.budget or default_budget(weight)
        self.layer = OutputLayer(weight, problem.bias, dtype, self.budget)
        self.gradients = empty_gradients(a, b, weight, problem.bias, needs, dtype)

    def run(self, upstream: Tensor | None) -> Result:
        problem = self.problem
        target = problem.target.reshape(-1)
        kept = None  # the rows to compute, unless that is all of them
        if problem.ignore_index is not None and problem.drop_ignored:
            kept = (target != problem.ignore_index).nonzero().squeeze(1)  # the one host synchronisation
        count = len(target if kept is None else kept)

        losses, saved = empty_results(len(target), self.gradients.a)
        losses.zero_()
        saved.zero_()
        size = self._chunk_rows(count)
        vocab = len(problem.weight)
        buffer = self.sides[0].new_empty((len(self.sides) * size, products.padded(vocab)), dtype=self.layer.dtype)
        for fresh in (buffer, *self.gradients):
            self.kernels.prepare_output(fresh)
        self.gradients.a.zero_()
        self.gradients.b.zero_()
        if count == 0:  # otherwise the first chunk overwrites these two
            self.gradients.weight.zero_()
            self.gradients.bias.zero_()

        weights = self._row_weights(target, upstream)
        scale = self._scale(weights) if count and self.to_logits else None
        if scale is not None:
            weights = weights * scale
        for start in range(0, count, size):
            stop = min(start + size, count)
            index = slice(start, stop) if kept is None else kept[start:stop]
            logits = buffer[: len(self.sides) * (stop - start), :vocab]
            losses[index], saved[index] = self._chunk(index, target[index], weights[index], logits, first=start == 0)
        if scale is not None:
            for gradient in self.gradients:
                gradient.div_(scale)
        return Result(losses, saved, self.gradients)

    def _row_weights(self, target: Tensor, upstream: Tensor | None) -> Tensor:
        """Contiguous. Whatever comes from upstream for an ignored row must not decide the scale."""
        if upstream is None:
            return self.gradients.a.new_ones(len(target))
        if self.problem.ignore_index is None:
            return upstream.contiguous()
        return upstream.masked_fill(target == self.problem.ignore_index, 0)

    def _chunk(
        self, index: Tensor | slice, target: Tensor, weights: Tensor, logits: Tensor, first: bool
    ) -> tuple[Tensor, Tensor]:
        """Computes the rows at `index` in `logits` [sides·rows, V]. Returns their losses and saved columns."""
        count = len(target)

        def of(stacked: Tensor, sides: list[int]) -> Tensor:
            """The rows of these sides, which lie next to each other."""
            return stacked[sides[0] * count : (sides[-1] + 1) * count]

        hidden = torch.cat([side[index].to(self.layer.dtype) for side in self.sides])
        self.layer.forward(hidden, logits)
        paired = of(logits, [1]) if len(self.sides) == 2 else None
        rows = make_rows(of(logits, [0]), paired, target, self.problem.terms, self.stats)
        losses, saved = empty_results(count, logits)
        if self.writes is None:
            self.kernels.forward(rows, self.problem.ignore_index, losses, saved)
            return losses, saved

        self.kernels.fused(rows, self.problem.ignore_index, weights, losses, saved, self.writes)
        if self.to_hidden:
            stacked = self.layer.hidden_gradient(of(logits, self.to_hidden), losses.dtype)
            for side, gradient in zip(self.to_hidden, stacked.split(count), strict=True):
                self.gradients[side].view(self.sides[side].shape)[index] = gradient
        if self.needs.weight:
            self.layer.add_weight_gradient(
                self.gradients.weight, of(logits, self.to_logits), of(hidden, self.to_logits), first
            )
        if self.needs.bias:
            self.layer.add_bias_gradient(self.gradients.bias, of(logits, self.to_logits), first)
        return losses, saved

    def _scale(self, weights: Tensor) -> Tensor | None:
        """Our own loss scale for float16 chunks, since the caller's is not known yet.

        No element of a row's gradient exceeds (sum of the four weights)·(1 + its larger KL). Bringing the first
        factor to 256 keeps ε/V a normal number for any real vocabulary, and overflows only past a KL of 254 nats.
        """
        if self.layer.dtype != torch.float16:
            return None
        terms = self.problem.terms
        largest = weights.abs().max() * math.fsum([terms.w0, terms.w1, terms.k0, terms.k1])
        return 256 / largest.clamp(min=1e-30)

    def _chunk_rows(self, total: int) -> int:
        """As few chunks as the budget allows, all about as large."""
        vocab, width = self.problem.weight.shape
        wide = loss_dtype(self.layer.dtype).itemsize
        # Beside its logits, a row has up to four copies of its hidden state or of that state's gradient.
        per_row = len(self.sides) * (products.padded(vocab) * self.layer.dtype.itemsize + 4 * width * wide)
        if self.kernels is reference:
            per_row += reference.TEMPORARIES * vocab * wide
        most = (self.budget - self.layer.scratch_bytes) // per_row
        if most < 1:
            raise ValueError(
                f"memory_budget={self.budget} bytes is too small: one row over {vocab} classes takes {per_row}"
                f", and a chunk should hold hundreds. The budget is in bytes: 2**27 is 128 MiB."
            )
        if self.problem.weight.is_cpu:
            most = min(most, max(_CPU_ROWS, _CPU_ROWS_PER_WIDTH * width) // len(self.sides))
        most = products.aligned(most)
        chunks = max(1, math.ceil(total / most))
        return max(1, min(most, total, products.padded(math.ceil(total / chunks))))
