"""The loss against a teacher of which only the k best classes are known, made of any backend's own row kernels.

The divergence is over k + 1 *bins*: those classes, and the *rest*. With G its gradient with respect to the logarithms
of the student's bins, a listed class gets its own bin's G, and the rest share theirs by their own softmax:

    ∂D/∂a = G[rest]·softmax(a without the listed classes)

That softmax is summed in a pass of its own, since 1 − Σ p would cancel wherever the student is sure of itself. It is
saved as side b.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from mnmt_kernels.loss import backends, reference, shards
from mnmt_kernels.loss.passes import Backend, Passes
from mnmt_kernels.loss.terms import Rows, Saved, Terms, Variant, Work, Writes, empty_results
from mnmt_kernels.torch_private import assert_on_device

UNUSED = -1  # the index of a slot that holds no class
#: The most that this file holds at once for each slot of a row.
BYTES_PER_SLOT = 128
_DIVERGENCES = slice(Saved.KL_AB, Saved.KL_BM + 1)
_COPIED_LOGITS = {"cpu": 2**21, "cuda": 2**26}  # at a time: within a CPU's cache, and worth a GPU's launch


def check_indices(indices: Tensor, target: Tensor, vocab: int, ignore_index: int | None) -> None:
    """Names the first index [..., k] of a counted row that is no class, or is there twice. CUDA asserts instead."""
    ordered = indices.sort().values
    is_outside = (ordered < UNUSED) | (ordered >= vocab)
    is_wrong = is_outside.clone()
    is_wrong[..., 1:] |= (ordered[..., 1:] == ordered[..., :-1]) & (ordered[..., 1:] != UNUSED)
    if ignore_index is not None:
        is_wrong &= (target != ignore_index)[..., None]
    if indices.is_cuda:
        assert_on_device(~is_wrong.any(), "teacher_indices holds a class twice, or one outside the vocabulary")
    elif is_wrong.any():
        *row, slot = is_wrong.nonzero()[0].tolist()
        found = f"teacher_indices{row or ''} holds {ordered[(*row, slot)].item()}"
        if is_outside[(*row, slot)]:
            raise IndexError(f"{found}, which is outside the vocabulary [0, {vocab}). An unused slot is {UNUSED}")
        raise ValueError(f"{found} twice. Give each class once, and {UNUSED} for an unused slot")


class TopKPasses(NamedTuple):
    """`Passes`, for rows that have a `top`."""

    backend: str
    ignore_index: int | None
    group: str | None
    owns_logits: bool  # so that it may change them for a while, and needs no copy

    def forward(self, rows: Rows, loss: Tensor, saved: Tensor) -> None:
        """The whole loss of each row, and all its saved columns."""
        self._forward(_cross_entropy(rows), loss, saved, self.ignore_index, self.group)
        if not rows.work & Work.PAIRED:
            return
        listed = _Listed(rows, saved)
        rest = self._rest(rows, listed)
        saved[:, Saved.MAX_B] = rest[:, Saved.MAX_A]
        saved[:, Saved.LOG_SUM_B] = rest[:, Saved.LOG_SUM_A]

        bins = _student_bins(rows, listed, saved, self.group)
        saved[:, Saved.SOFT_LOG_SUM_A] = bins.logsumexp(1).where(listed.counted, 0)
        of_bins = torch.empty_like(saved)
        self._forward(_compared(rows, listed, bins, saved), loss, of_bins, UNUSED)
        saved[:, _DIVERGENCES] = of_bins[:, _DIVERGENCES]
        loss.copy_(reference.loss_of(saved, rows.terms))

    def backward(
        self, rows: Rows, saved: Tensor, upstream: Tensor, grad_a: Tensor | None, grad_b: Tensor | None
    ) -> None:
        """As `Backend.backward`. It exchanges nothing, since each bin's gradient needs only that bin and `saved`."""
        assert grad_a is not None
        terms = rows.terms
        if not terms.paired:
            self._backward(_cross_entropy(rows), saved, upstream, grad_a)
            return
        listed = _Listed(rows, saved)
        compared = _compared(rows, listed, _student_bins(rows, listed, saved), saved)
        normalised = saved.clone()
        normalised[:, : _DIVERGENCES.start] = 0
        of_bins = self._backward(compared, normalised, torch.ones_like(upstream))

        slope = reference.slope(listed.squashed, terms.gain_a, terms.squash_a)
        of_listed = of_bins[:, :-1] * (slope * terms.soften * upstream[:, None])
        if terms.w0:
            of_listed += self._backward(listed.as_slice(_cross_entropy(rows)), saved, upstream)
        self._backward(*_sharing_the_rest(rows, saved, of_bins[:, -1]), upstream, grad_a)
        listed.put(grad_a, of_listed)

    def forward_and_backward(self, rows: Rows, upstream: Tensor, loss: Tensor, saved: Tensor, writes: Writes) -> None:
        """`forward`, and the gradient written over the logits."""
        self.forward(rows, loss, saved)
        self.backward(rows.for_gradient(), saved, upstream, rows.a, None)

    def _rest(self, rows: Rows, listed: "_Listed") -> Tensor:
        """What a forward saves of the logits at the temperature, with the listed classes masked."""
        terms = rows.terms
        softened = Terms(1.0, 0.0, 0.0, 0.0, 0.0, gain_a=_soft_gain(terms), squash_a=terms.squash_a, share=terms.share)
        whole = Rows(rows.a, None, rows.target, softened, softened.work())
        loss, saved = empty_results(len(rows.target), rows.a)
        masks = listed.logits.masked_fill(listed.has_any, -math.inf)
        start = 0
        for logits in [rows.a] if self.owns_logits else _copies(rows.a):
            span = slice(start, start + len(logits))
            logits.scatter_(1, listed.columns[span], masks[span])
            self._forward(
                whole._replace(a=logits, target=rows.target[span]), loss[span], saved[span], self.ignore_index
            )
            start = span.stop
        if self.owns_logits:
            rows.a.scatter_(1, listed.columns, listed.logits)
        if self.group is not None:
            shards.join(self.group, whole, saved)
        return saved

    def _forward(
        self, rows: Rows, loss: Tensor, saved: Tensor, ignore_index: int | None, group: str | None = None
    ) -> None:
        Passes(self._kernels(rows), ignore_index, group).forward(rows, loss, saved)

    def _backward(self, rows: Rows, saved: Tensor, upstream: Tensor, gradient: Tensor | None = None) -> Tensor:
        gradient = torch.empty_like(rows.a) if gradient is None else gradient
        self._kernels(rows).backward(rows, saved, upstream, gradient, None)
        return gradient

    def _kernels(self, rows: Rows) -> Backend:
        variant = Variant(rows.a.shape[-1], rows.work)
        return backends.choose_checked(self.backend, rows.a.device, rows.a.dtype, variant)


class _Listed:
    """The teacher's classes among these columns. Tensors are [rows, k] or [rows, 1].

    A slot that has no class here repeats one that has, or else column 0, so that no shape depends on a value.
    """

    def __init__(self, rows: Rows, saved: Tensor) -> None:
        assert rows.top is not None
        self.counted = saved[:, Saved.COUNTED] != 0
        indices, self.log_probs = rows.top
        self.is_used = (indices != UNUSED) & self.counted[:, None]
        self.is_here = self.is_used & (indices >= 0) & (indices < rows.a.shape[-1])
        self.has_any, first = self.is_here.max(1, keepdim=True)
        self._slots = torch.arange(indices.shape[1], device=indices.device).where(self.is_here, first)
        self.columns = indices.gather(1, self._slots).where(self.has_any, 0)
        self.logits = self._take(rows.a)
        self.squashed = reference.squashed(self.logits, rows.terms.squash_a, saved.dtype)

    def put(self, matrix: Tensor, values: Tensor) -> None:
        """Writes the `values` of the slots that have a class here."""
        written = values.gather(1, self._slots).to(matrix.dtype).where(self.has_any, self._take(matrix))
        shape = (*matrix.shape[:-1], -1)
        matrix.scatter_(-1, self.columns.view(shape), written.view(shape))

    def as_slice(self, rows: Rows) -> Rows:
        """These logits as a slice of the vocabulary, for a backward."""
        slots = self.columns.shape[1]
        has_target, slot = (self.is_here & (self.columns == rows.target[:, None])).max(1)
        terms = rows.terms._replace(share=rows.terms.share * slots / rows.a.shape[-1])
        logits = self.logits.to(self.squashed.dtype)
        return Rows(logits, None, slot.where(has_target, slots), terms, terms.work() | Work.SLICED)

    def _take(self, matrix: Tensor) -> Tensor:
        return matrix.gather(-1, self.columns.view(*matrix.shape[:-1], -1)).flatten(0, -2)


def _cross_entropy(rows: Rows) -> Rows:
    """These rows without their teacher."""
    terms = rows.terms._replace(k0=0.0, k1=0.0, js=0.0, beta=0.0, soften=1.0)
    work = terms.work(stats=rows.work & (Work.STATS | Work.ENTROPY), weighted=rows.class_weight is not None)
    return rows._replace(terms=terms, work=work, top=None)


def _soft_gain(terms: Terms) -> float:
    return terms.soften * terms.gain_a


def _copies(logits: Tensor) -> Iterator[Tensor]:
    """Contiguous copies [rows, V] of a few rows after another."""
    rows = max(1, _COPIED_LOGITS.get(logits.device.type, _COPIED_LOGITS["cuda"]) // logits.shape[-1])
    stacked = logits if logits.ndim == 3 else logits[None]
    for slab in stacked.split(max(1, rows // stacked.shape[1])):
        for part in slab.split(rows, 1):
            yield part.clone(memory_format=torch.contiguous_format).flatten(0, 1)


def _log_rest(saved: Tensor, terms: Terms) -> Tensor:
    """[rows]: log Σ exp(soften·x) over the classes that are not listed."""
    column = saved.T
    return _soft_gain(terms) * (column[Saved.MAX_B] - column[Saved.MAX_A]) + column[Saved.LOG_SUM_B]


def _student_bins(rows: Rows, listed: _Listed, saved: Tensor, group: str | None = None) -> Tensor:
    """[rows, k + 1], not normalised. The classes of the other ranks are right only with their `group`."""
    soft_x = (_soft_gain(rows.terms) * (listed.squashed - saved[:, Saved.MAX_A, None])).where(listed.is_here, 0)
    if group is not None:
        shards.add_up(group, soft_x)
    is_known = listed.is_here if group is None else listed.is_used
    return torch.cat([soft_x.where(is_known, -math.inf), _log_rest(saved, rows.terms)[:, None]], 1)


def _compared(rows: Rows, listed: _Listed, student_bins: Tensor, saved: Tensor) -> Rows:
    """Both models' log-probabilities of the bins, as the logits of a loss that has only the divergences."""
    log_p = student_bins - saved[:, Saved.SOFT_LOG_SUM_A, None]
    log_q = _teacher_bins(listed, log_p[:, -1])
    terms = Terms(0.0, 0.0, rows.terms.k0, rows.terms.k1, 0.0, js=rows.terms.js, beta=rows.terms.beta)
    work = rows.work & (Work.PAIRED | Work.KL_AB | Work.KL_BA | Work.MIXED)
    return Rows(log_p, log_q, torch.where(listed.counted, 0, UNUSED), terms, work)


def _teacher_bins(listed: _Listed, log_students_rest: Tensor) -> Tensor:
    """[rows, k + 1]. Below what float32 can show, the teacher's rest could be anything down to 0.

    It is then taken to be as near to the student's as that allows, so that neither KL is infinite or set by rounding.
    """
    dtype = log_students_rest.dtype
    log_q = listed.log_probs.where(listed.is_used, -math.inf)
    least = 8 * torch.finfo(dtype if log_q.dtype == torch.float64 else torch.float32).eps
    rest = 1 - log_q.to(torch.float32 if log_q.is_mps else torch.float64).exp().sum(1)
    is_known = (rest > least) & (log_students_rest > -math.inf)
    log_rest = rest.log().to(dtype).where(is_known, log_students_rest.clamp(max=math.log(least)))
    return torch.cat([log_q.to(dtype), log_rest[:, None]], 1).log_softmax(1)


def _sharing_the_rest(rows: Rows, saved: Tensor, of_rest: Tensor) -> tuple[Rows, Tensor]:
    """The rows and saved columns whose backward is the cross-entropy's, plus `of_rest` [rows] times the rest's softmax.

    The gradient of KL(q‖p) is p − q. With the student's logits on both sides, each is a multiple of that softmax, which
    its saved log-sum sets: p carries a positive `of_rest`, and q a negative one. The listed classes come out wrong.
    """
    own = _cross_entropy(rows).terms
    terms = own._replace(k1=1.0, soften=rows.terms.soften, gain_b=_soft_gain(rows.terms), squash_b=own.squash_a)
    saved = saved.clone()
    log_size = of_rest.abs().log()
    saved[:, Saved.SOFT_LOG_SUM_A] = (_log_rest(saved, terms) - log_size).masked_fill(of_rest <= 0, math.inf)
    saved[:, Saved.LOG_SUM_B] = (saved[:, Saved.LOG_SUM_B] - log_size).masked_fill(of_rest >= 0, math.inf)
    return Rows(rows.a, rows.a, rows.target, terms, terms.work() | Work.TEMPERED), saved
