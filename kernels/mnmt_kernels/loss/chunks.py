"""The loss from hidden states, a chunk of rows at a time, with each chunk's gradient written over its logits."""

import contextlib
import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from mnmt_kernels.loss import backends, reference, shards, top_k
from mnmt_kernels.loss.in_bytes import choice
from mnmt_kernels.loss.in_bytes.products import ByteProducts
from mnmt_kernels.loss.output_layer import Chunk, DenseProducts, OutputLayer
from mnmt_kernels.loss.plan import Plan
from mnmt_kernels.loss.problem import Gradients, Needs, Problem, empty_gradients
from mnmt_kernels.loss.terms import Top, Variant, Work, Writes, empty_results, loss_dtype
from mnmt_kernels.matmul import products

# On a CPU, a chunk of this many rows already dwarfs the weight, and a larger one would only leave the cache.
_CPU_ROWS = 512
_CPU_ROWS_PER_WIDTH = 4
# Each chunk reads and writes the weight's float32 gradient. With R rows of half-precision logits, that product does
# 1/(4/R + 1/D) operations for each byte. At D = 1024 these rows give 341, and an H100 needs about 300 to be busy.
_GPU_ROWS = 2048
_GPU_SHARE = 16  # but those rows get no more than one such part of the card's memory


@dataclasses.dataclass(frozen=True)
class Result:
    """What one pass over the chunks computes."""

    losses: Tensor  # [rows]
    saved: Tensor  # [rows, Saved.WIDTH]
    gradients: Gradients


def default_budget(weight: Tensor, teacher_weight: Tensor | None = None) -> int:
    """For a call with these output layers."""
    shapes = [layer.shape for layer in (weight, teacher_weight) if layer is not None]
    return budget_for(shapes, weight.device.type, lambda: torch.cuda.get_device_properties(weight.device).total_memory)


def budget_for(shapes: Sequence[Sequence[int]], device_type: str, card_memory: Callable[[], int]) -> int:
    """Each chunk streams the whole weight and its gradient through memory, so a large weight needs large chunks."""
    budget = max((96 if device_type == "cpu" else 256) * 2**20, 2 * math.prod(shapes[0]))
    if device_type != "cuda":
        return budget
    wanted = _GPU_ROWS * sum(2 * products.padded(vocab) + 16 * width for vocab, width in shapes)
    if wanted <= budget:
        return budget
    return max(budget, min(wanted, card_memory() // _GPU_SHARE))


def run(
    problem: Problem, needs: Needs, upstream: Tensor | None = None, stats: int = 0, weight_sum: Tensor | None = None
) -> Result:
    """Each row's loss, and the gradients of their sum, weighted by `upstream` [rows] if there is one.

    The weight's gradient is added to `weight_sum`, if there is one, and takes no memory of its own.
    """
    with without_autocast(problem.a.device):
        return _Pass(problem, needs, stats, weight_sum).run(upstream)


def without_autocast(device: torch.device) -> contextlib.AbstractContextManager[object]:
    """The products' dtype is settled by now. Entering a real context would cost a small call too much."""
    is_on = torch.is_autocast_enabled(device.type)
    return torch.autocast(device.type, enabled=False) if is_on else contextlib.nullcontext()


def _matrix(hidden: Tensor) -> Tensor:
    """[..., D] as [rows, D]."""
    return hidden if hidden.ndim == 2 else hidden.reshape(-1, hidden.shape[-1])


def _at(matrix: Tensor, rows: Tensor | slice | None) -> Tensor:
    return matrix if rows is None else matrix[rows]


def _even_size(total: int, most: int) -> int:
    """The rows of as few chunks as possible, all about as large."""
    most = products.aligned(most)
    chunks = max(1, math.ceil(total / most))
    return max(1, min(most, total, products.padded(math.ceil(total / chunks))))


class _Teacher(NamedTuple):
    hidden: Tensor  # [rows, its own D]
    layer: OutputLayer


class _Rows(NamedTuple):
    """All of a call's rows. Each tensor has an entry for every row, but for `kept`."""

    kept: Tensor | None  # those to compute, unless that is all of them
    target: Tensor
    top: Top | None
    weights: Tensor
    losses: Tensor
    saved: Tensor

    def chunks(self, start: int, stop: int, size: int) -> Iterator[Chunk]:
        """Of the rows to compute. A chunk's results are in place once the next one is asked for."""
        for first in range(start, stop, size):
            span = slice(first, min(first + size, stop))
            rows: Tensor | slice | None
            if self.kept is None:
                rows = None if size == self.target.numel() else span
                losses, saved = _at(self.losses, rows), _at(self.saved, rows)
            else:
                rows = self.kept[span]
                losses, saved = empty_results(len(rows), self.losses)
            top = None if self.top is None else Top(*(_at(part, rows) for part in self.top))
            yield Chunk(first, rows, _at(self.target, rows), top, _at(self.weights, rows), losses, saved)
            if self.kept is not None:
                self.losses[rows], self.saved[rows] = losses, saved


class _Pass:
    def __init__(self, problem: Problem, needs: Needs, stats: int, weight_sum: Tensor | None) -> None:
        self.problem = problem
        self.needs = needs
        has = {"has_pair": problem.b is not None, "weighted": problem.class_weight is not None}
        self.plan = Plan(
            problem.terms, problem.backend, **has, stats=stats, ignore_index=problem.ignore_index, group=problem.group
        )
        self.work = self.plan.work
        self.budget = problem.budget or default_budget(problem.weight, problem.teacher_weight)
        self.layer = OutputLayer(problem.weight, problem.bias, problem.dtype, self.budget)

        # The sides that go through `layer` are numbered 0 and 1.
        self.sides = [_matrix(problem.a)]  # each [rows, D]
        self.teacher = None
        self.top = None
        if problem.b is not None and problem.teacher_indices is not None:
            self.top = Top.of(problem.teacher_indices, problem.b)
        elif problem.b is not None and self.work & Work.PAIRED:
            if problem.teacher_weight is None:
                self.sides.append(_matrix(problem.b))
            else:
                dtype = problem.teacher_dtype or problem.dtype
                layer = OutputLayer(problem.teacher_weight, problem.teacher_bias, dtype, self.budget)
                self.teacher = _Teacher(_matrix(problem.b), layer)

        # The sides whose hidden states get a gradient, and those whose logits must have one for any input's sake.
        # Side 1 never has that without side 0.
        flowing = [0, 1] if problem.terms.paired and not problem.detach_b else [0]
        self.to_hidden = [side for side in flowing if needs[side]]
        self.to_logits = flowing if needs.weight or needs.bias or needs.b else self.to_hidden
        self.writes = Writes(a=0 in self.to_logits, b=1 in self.to_logits) if self.to_logits else None

        vocab = problem.weight.shape[0]
        variant = Variant(vocab, self.work, self.writes, dtype_b=self.teacher.layer.dtype if self.teacher else None)
        self.passes = self.plan.passes(problem.a.device, self.layer.dtype, variant, bool(self.top), owns_logits=True)
        self.kernels = backends.choose_checked(problem.backend, problem.a.device, self.layer.dtype)
        self.plan.check_classes(problem.target, problem.teacher_indices, vocab)
        self.adds = weight_sum is not None
        self.gradients = empty_gradients(problem, needs._replace(weight=False) if self.adds else needs)
        if weight_sum is not None:
            self.gradients = self.gradients._replace(weight=weight_sum)

    def run(self, upstream: Tensor | None) -> Result:
        problem = self.problem
        target = problem.target.flatten()
        total = target.numel()
        may_round = self._rows_in_bytes(total) > 0  # then no ignored row may take part in the rounding
        kept = self._kept_rows(target) if problem.drop_ignored or may_round else None
        count = total if kept is None else kept.numel()

        losses, saved = empty_results(total, self.gradients.a)
        if kept is not None:
            losses.zero_()
            saved.zero_()
        most = self._most_dense_rows()
        self._clear_gradients(has_chunks=count > 0, has_all_rows=kept is None)

        weights = self._row_weights(target, upstream)
        scale = self._scale(weights) if count and self.to_logits else None
        if scale is not None:
            weights = weights * scale
            if self.adds:
                self.gradients.weight.mul_(scale)
        rows = _Rows(kept, target, self.top, weights, losses, saved)
        done = self._in_bytes(rows, count) if may_round else 0
        if done < count:
            size = _even_size(count - done, most)
            dense = DenseProducts(
                self.layer, self.teacher.layer if self.teacher else None, self.kernels, len(self.sides), size
            )
            for chunk in rows.chunks(done, count, size):
                self._compute(chunk, dense)
        if scale is not None:
            for gradient in itertools.compress(self.gradients, self.needs):
                gradient.div_(scale)
        if problem.group is not None:  # each slice of the vocabulary gives a part of the hidden states' gradient
            for side in self.to_hidden:
                shards.add_up(problem.group, self.gradients[side])
        return Result(losses, saved, self.gradients)

    def _rows_in_bytes(self, count: int) -> int:
        """How many of that many rows a chunk in bytes should take, or 0 if they should all be dense."""
        problem = self.problem
        if not choice.can_run(problem):
            return 0
        layers = [problem.weight] * len(self.sides)
        if self.teacher and problem.teacher_weight is not None:
            layers.append(problem.teacher_weight)
        load = choice.Load(layers, len(self.to_hidden) + len(self.to_logits) * self.needs.weight)
        most = min(count, choice.most_rows(problem, load, self.budget))
        if most < 1 or not choice.is_faster(problem, self.kernels, load, count, most):
            return 0
        return count if most == count else _even_size(count, most)

    def _in_bytes(self, rows: _Rows, count: int) -> int:
        """Computes chunks until one is not accurate enough, and returns how many rows that was."""
        size = self._rows_in_bytes(count)
        if not size or self._has_no_head(rows):
            return 0
        teacher = self.teacher.hidden if self.teacher else None
        rounded = ByteProducts(self.problem, self.kernels, self.sides, teacher, rows.kept, size)
        for chunk in rows.chunks(0, count, size):
            if not self._compute(chunk, rounded):
                return chunk.start
        return count

    def _has_no_head(self, rows: _Rows) -> bool:
        """CrossConST's second side has only the KL's gradient. Untrained, that is all tail, so bytes would fail."""
        terms = self.problem.terms
        if not terms.w0 or terms.w1 or 1 not in self.to_logits:
            return False
        return choice.is_at_chance(self.problem, self.sides[0], rows.target, rows.kept)

    def _kept_rows(self, target: Tensor) -> Tensor | None:
        """The rows to compute, unless that is all of them."""
        if self.problem.ignore_index is None:
            return None
        kept = (target != self.problem.ignore_index).nonzero().squeeze(1)  # the one host synchronisation
        return None if kept.numel() == target.numel() else kept

    def _clear_gradients(self, has_chunks: bool, has_all_rows: bool) -> None:
        for fresh in self.gradients:
            self.kernels.prepare_output(fresh)
        for side in (0, 1):
            if self.needs[side] and not (has_all_rows and side in self.to_hidden):
                self.gradients[side].zero_()
        if self.adds:
            self.gradients.bias.zero_()
        elif not has_chunks:  # otherwise the first one overwrites these two
            self.gradients.weight.zero_()
            self.gradients.bias.zero_()

    def _row_weights(self, target: Tensor, upstream: Tensor | None) -> Tensor:
        """Contiguous. Whatever comes from upstream for an ignored row must not decide the scale."""
        if upstream is None:
            return self.gradients.a.new_ones(target.shape)
        if self.problem.ignore_index is None:
            return upstream.contiguous()
        return upstream.masked_fill(target == self.problem.ignore_index, 0)

    def _compute(self, chunk: Chunk, by: DenseProducts | ByteProducts) -> bool:
        """Fills the chunk's results and adds its gradients; or returns False, with no gradient changed."""
        count = chunk.target.numel()

        def rows_of(sides: list[int]) -> slice:
            return slice(sides[0] * count, (sides[-1] + 1) * count)

        hidden = torch.cat([_at(side, chunk.rows).to(by.dtype) for side in self.sides])
        teacher_hidden = _at(self.teacher.hidden, chunk.rows).to(by.teacher_dtype) if self.teacher else None
        a, *others = by.forward(chunk, hidden, teacher_hidden)
        rows = self.plan.rows(a, others[0] if others else None, chunk.target, self.problem.class_weight, self.work)
        if chunk.top:
            rows = rows._replace(top=chunk.top)
        if self.writes is None:
            self.passes.forward(rows, chunk.losses, chunk.saved)
            return by.accepts(chunk, rows, 0, self.needs)

        self.passes.forward_and_backward(rows, chunk.weights, chunk.losses, chunk.saved, self.writes)
        if not by.accepts(chunk, rows, len(self.to_logits), self.needs):
            return False
        if self.to_hidden:
            stacked = by.hidden_gradient(rows_of(self.to_hidden))
            for side, gradient in zip(self.to_hidden, stacked.chunk(len(self.to_hidden)), strict=True):
                _matrix(self.gradients[side])[... if chunk.rows is None else chunk.rows] = gradient
        if self.needs.weight or self.needs.bias:
            first = chunk.start == 0 and not self.adds
            by.add_layer_gradients(self.gradients, self.needs, rows_of(self.to_logits), first)
        return True

    def _scale(self, weights: Tensor) -> Tensor | None:
        """Our own loss scale for float16 chunks, since the caller's is not known yet.

        No element of a row's gradient exceeds `steepest`·(1 + its larger KL). Bringing the first factor
        to 256 keeps ε/V a normal number for any real vocabulary, and overflows only past a KL of 254 nats.
        """
        if self.layer.dtype != torch.float16:
            return None
        terms = self.problem.terms
        divergences = [terms.soften * weight for weight in (terms.k0, terms.k1, terms.js)]
        slope = terms.gain_a * (terms.squash_a or 1)
        steepest = weights.abs().max() * (slope * math.fsum([terms.w0, terms.w1, *divergences]))
        if self.problem.class_weight is not None:
            steepest = steepest * self._heaviest_class(self.problem.class_weight)
        return 256 / steepest.clamp(min=1e-30)

    def _heaviest_class(self, class_weight: Tensor) -> Tensor:
        """A bound on the class weights. A slice's gradient grows with the weight of a target in another slice too."""
        heaviest = class_weight.abs().max()
        if self.problem.group is not None:
            shards.add_up(self.problem.group, heaviest)
        return heaviest.clamp(min=1) if self.problem.terms.z_loss else heaviest

    def _most_dense_rows(self) -> int:
        """In a chunk."""
        vocab, width = self.problem.weight.shape
        per_row = self._bytes_per_row()
        scratch = self.layer.scratch_bytes + (self.teacher.layer.scratch_bytes if self.teacher else 0)
        most = (self.budget - scratch) // per_row
        if self.problem.group is not None:  # every rank must take the same chunks, or refuse with the others
            most = shards.least(self.problem.group, most, self.problem.a.device)
        if most < 1:
            raise ValueError(
                f"memory_budget={self.budget} bytes is too small: one row over {vocab} classes takes {per_row}"
                f", and a chunk should hold hundreds. The budget is in bytes: 2**27 is 128 MiB."
            )
        if self.problem.weight.is_cpu:
            most = min(most, max(_CPU_ROWS, _CPU_ROWS_PER_WIDTH * width) // len(self.sides))
        return most

    def _bytes_per_row(self) -> int:
        vocab, width = self.problem.weight.shape
        wide = loss_dtype(self.layer.dtype).itemsize
        # Beside its logits, a row has up to four copies of its hidden state or of that state's gradient.
        total = len(self.sides) * (products.padded(vocab) * self.layer.dtype.itemsize + 4 * width * wide)
        if self.teacher:
            total += products.padded(vocab) * self.teacher.layer.dtype.itemsize
            total += 2 * self.teacher.hidden.shape[1] * wide
        if self.top:
            total += top_k.BYTES_PER_SLOT * self.top.indices.shape[1]
        if self.kernels is reference:
            total += reference.temporaries(self.work) * vocab * wide
        return total
