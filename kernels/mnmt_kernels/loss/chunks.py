"""The loss from hidden states, a chunk of rows at a time, with each chunk's gradient written over its logits."""

import contextlib
import dataclasses
import itertools
import math

import torch
from torch import Tensor

from mnmt_kernels.loss import backends, reference, shards, top_k
from mnmt_kernels.loss.output_layer import OutputLayer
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

_Index = Tensor | slice | None  # of a chunk's rows. None is all of them, which spares a small call a dozen views


@dataclasses.dataclass(frozen=True)
class Result:
    """What one pass over the chunks computes."""

    losses: Tensor  # [rows]
    saved: Tensor  # [rows, Saved.WIDTH]
    gradients: Gradients


def default_budget(weight: Tensor, teacher_weight: Tensor | None = None) -> int:
    """Each chunk streams the whole weight and its gradient through memory, so a large weight needs large chunks."""
    budget = max((96 if weight.is_cpu else 256) * 2**20, 2 * weight.numel())
    if not weight.is_cuda:
        return budget
    shapes = [layer.shape for layer in (weight, teacher_weight) if layer is not None]
    wanted = _GPU_ROWS * sum(2 * products.padded(vocab) + 16 * width for vocab, width in shapes)
    if wanted <= budget:
        return budget
    return max(budget, min(wanted, torch.cuda.get_device_properties(weight.device).total_memory // _GPU_SHARE))


def run(problem: Problem, needs: Needs, upstream: Tensor | None = None, stats: int = 0) -> Result:
    """Each row's loss, and the gradients of their sum, weighted by `upstream` [rows] if there is one."""
    with without_autocast(problem.a.device):
        return _Pass(problem, needs, stats).run(upstream)


def without_autocast(device: torch.device) -> contextlib.AbstractContextManager[object]:
    """The products' dtype is settled by now. Entering a real context would cost a small call too much."""
    is_on = torch.is_autocast_enabled(device.type)
    return torch.autocast(device.type, enabled=False) if is_on else contextlib.nullcontext()


def _matrix(hidden: Tensor) -> Tensor:
    """[..., D] as [rows, D]."""
    return hidden if hidden.ndim == 2 else hidden.reshape(-1, hidden.shape[-1])


def _at(rows: Tensor, index: _Index) -> Tensor:
    return rows if index is None else rows[index]


class _Teacher:
    """A teacher's hidden states and its own output layer, with room for one chunk of its logits."""

    def __init__(self, hidden: Tensor, layer: OutputLayer) -> None:
        self.hidden = _matrix(hidden)
        self.layer = layer
        self.buffer = layer.room(0)

    def logits(self, index: _Index) -> Tensor:
        hidden = _at(self.hidden, index).to(self.layer.dtype)
        logits = self.buffer[: len(hidden)]
        self.layer.forward(hidden, logits)
        return logits


class _Pass:
    def __init__(self, problem: Problem, needs: Needs, stats: int) -> None:
        self.problem = problem
        self.needs = needs
        has = {"has_pair": problem.b is not None, "weighted": problem.class_weight is not None}
        self.plan = Plan(
            problem.terms, problem.backend, **has, stats=stats, ignore_index=problem.ignore_index, group=problem.group
        )
        self.work = self.plan.work
        self.budget = problem.budget or default_budget(problem.weight, problem.teacher_weight)
        self.layer = OutputLayer(problem.weight, problem.bias, problem.dtype, self.budget)

        # The sides that go through `layer` are numbered 0 and 1. A chunk stacks them, so each product serves both.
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
                self.teacher = _Teacher(problem.b, layer)

        # The sides whose hidden states get a gradient, and those whose logits must have one for any input's sake.
        flowing = [0, 1] if problem.terms.paired and not problem.detach_b else [0]
        self.to_hidden = [side for side in flowing if needs[side]]
        self.to_logits = flowing if needs.weight or needs.bias else self.to_hidden
        self.writes = Writes(a=0 in self.to_logits, b=1 in self.to_logits) if self.to_logits else None

        vocab = problem.weight.shape[0]
        variant = Variant(vocab, self.work, self.writes, dtype_b=self.teacher.layer.dtype if self.teacher else None)
        self.passes = self.plan.passes(problem.a.device, self.layer.dtype, variant, bool(self.top), owns_logits=True)
        self.kernels = backends.choose_checked(problem.backend, problem.a.device, self.layer.dtype)
        self.plan.check_classes(problem.target, problem.teacher_indices, vocab)
        self.gradients = empty_gradients(problem, needs)

    def run(self, upstream: Tensor | None) -> Result:
        problem = self.problem
        target = problem.target.flatten()
        total = target.numel()
        kept = self._kept_rows(target)
        count = total if kept is None else kept.numel()

        losses, saved = empty_results(total, self.gradients.a)
        if kept is not None:
            losses.zero_()
            saved.zero_()
        size = self._chunk_rows(count)
        buffer = self._room(self.layer, len(self.sides) * size)
        if self.teacher:
            self.teacher.buffer = self._room(self.teacher.layer, size)
        self._clear_gradients(has_chunks=count > 0, has_all_rows=kept is None)

        weights = self._row_weights(target, upstream)
        scale = self._scale(weights) if count and self.to_logits else None
        if scale is not None:
            weights = weights * scale
        for start in range(0, count, size):
            stop = min(start + size, count)
            logits = buffer if stop - start == size else buffer[: len(self.sides) * (stop - start)]
            if kept is None:
                span = None if size == total else slice(start, stop)
                results = _at(losses, span), _at(saved, span)
                self._chunk(span, _at(target, span), _at(weights, span), logits, results, first=start == 0)
            else:
                index = kept[start:stop]
                results = empty_results(stop - start, losses)
                self._chunk(index, target[index], weights[index], logits, results, first=start == 0)
                losses[index], saved[index] = results
        if scale is not None:
            for gradient in itertools.compress(self.gradients, self.needs):
                gradient.div_(scale)
        if problem.group is not None:  # each slice of the vocabulary gives a part of the hidden states' gradient
            for side in self.to_hidden:
                shards.add_up(problem.group, self.gradients[side])
        return Result(losses, saved, self.gradients)

    def _kept_rows(self, target: Tensor) -> Tensor | None:
        """The rows to compute, unless that is all of them."""
        if self.problem.ignore_index is None or not self.problem.drop_ignored:
            return None
        kept = (target != self.problem.ignore_index).nonzero().squeeze(1)  # the one host synchronisation
        return None if kept.numel() == target.numel() else kept

    def _room(self, layer: OutputLayer, rows: int) -> Tensor:
        logits = layer.room(rows)
        self.kernels.prepare_output(logits)
        return logits

    def _clear_gradients(self, has_chunks: bool, has_all_rows: bool) -> None:
        for fresh in self.gradients:
            self.kernels.prepare_output(fresh)
        for side in (0, 1):
            if self.needs[side] and not (has_all_rows and side in self.to_hidden):
                self.gradients[side].zero_()
        if not has_chunks:  # otherwise the first one overwrites these two
            self.gradients.weight.zero_()
            self.gradients.bias.zero_()

    def _row_weights(self, target: Tensor, upstream: Tensor | None) -> Tensor:
        """Contiguous. Whatever comes from upstream for an ignored row must not decide the scale."""
        if upstream is None:
            return self.gradients.a.new_ones(target.shape)
        if self.problem.ignore_index is None:
            return upstream.contiguous()
        return upstream.masked_fill(target == self.problem.ignore_index, 0)

    def _chunk(
        self,
        index: _Index,
        target: Tensor,
        weights: Tensor,
        logits: Tensor,
        results: tuple[Tensor, Tensor],
        first: bool,
    ) -> None:
        """Computes the rows at `index` in `logits` [sides·rows, V]. `results` get their losses and saved columns."""
        count = target.numel()
        losses, saved = results

        def of(stacked: Tensor, sides: list[int]) -> Tensor:
            """The rows of these sides, which lie next to each other."""
            return stacked if len(sides) == len(self.sides) else stacked[sides[0] * count : (sides[0] + 1) * count]

        hidden = torch.cat([_at(side, index).to(self.layer.dtype) for side in self.sides])
        self.layer.forward(hidden, logits)
        paired = None
        if len(self.sides) == 2:
            paired = of(logits, [1])
        elif self.teacher:
            paired = self.teacher.logits(index)
        rows = self.plan.rows(of(logits, [0]), paired, target, self.problem.class_weight, self.work)
        if self.top:
            rows = rows._replace(top=Top(*(_at(part, index) for part in self.top)))
        if self.writes is None:
            self.passes.forward(rows, losses, saved)
            return

        self.passes.forward_and_backward(rows, weights, losses, saved, self.writes)
        if self.to_hidden:
            stacked = self.layer.hidden_gradient(of(logits, self.to_hidden), losses.dtype)
            for side, gradient in zip(self.to_hidden, stacked.chunk(len(self.to_hidden)), strict=True):
                _matrix(self.gradients[side])[... if index is None else index] = gradient
        if self.needs.weight:
            self.layer.add_weight_gradient(
                self.gradients.weight, of(logits, self.to_logits), of(hidden, self.to_logits), first
            )
        if self.needs.bias:
            self.layer.add_bias_gradient(self.gradients.bias, of(logits, self.to_logits), first)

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

    def _chunk_rows(self, total: int) -> int:
        """As few chunks as the budget allows, all about as large."""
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
        most = products.aligned(most)
        chunks = max(1, math.ceil(total / most))
        return max(1, min(most, total, products.padded(math.ceil(total / chunks))))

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
