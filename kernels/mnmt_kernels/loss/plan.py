"""The loss from logits, once its settings are known: the forward and the backward, on tensors that have memory."""

from collections.abc import Sequence

import torch
from torch import Tensor

from mnmt_kernels.loss import backends, layout
from mnmt_kernels.loss.passes import Backend, Passes
from mnmt_kernels.loss.terms import Rows, Terms, Top, Variant, Work, loss_dtype
from mnmt_kernels.loss.top_k import TopKPasses, check_indices

#: Up to this many numbers on the host, Python's own arithmetic is quicker than one call of numpy's or torch's.
FEW = 128


class Plan:
    """What a loss's settings decide. It holds no tensor, so it serves every call with the same settings."""

    def __init__(
        self,
        terms: Sequence[float],
        backend: str,
        *,
        has_pair: bool,
        weighted: bool,
        stats: int = 0,
        ignore_index: int | None = None,
        group: str | None = None,
    ) -> None:
        self.terms = Terms(*map(float, terms))  # an integer among them would compile a Triton kernel of its own
        self.work = self.terms.work(stats=stats, has_pair=has_pair, weighted=weighted)
        self.trained = self.terms.work(weighted=weighted)  # without what only the stats ask for
        if self.work & Work.PAIRED and not has_pair:
            raise ValueError(f"{self.terms} needs a second set of logits")
        self.backend = backend
        self.ignore_index = ignore_index
        self.group = group

    def rows(
        self,
        a: Tensor,
        b: Tensor | None,
        target: Tensor,
        class_weight: Tensor | None,
        work: int,
        indices: Tensor | None = None,
    ) -> Rows:
        """Logits [..., V] and their targets, in the form that backends take. `b` is dropped if nothing reads it.

        With `indices` [..., k], `b` is a teacher's log-probabilities of those classes.
        """
        top = None
        if indices is not None and b is not None:
            top = Top.of(indices, b)
            b = None
        b = layout.as_rows(b) if b is not None and work & Work.PAIRED else None
        if class_weight is not None:
            class_weight = class_weight.to(loss_dtype(a.dtype)).contiguous()
        if target.ndim != 1:
            target = target.flatten()
        return Rows(layout.as_rows(a), b, target.contiguous(), self.terms, work, class_weight, top)

    def forward(
        self,
        a: Tensor,
        b: Tensor | None,
        target: Tensor,
        class_weight: Tensor | None,
        indices: Tensor | None,
        saved: Tensor,
    ) -> tuple[Tensor, int | None]:
        """Fills `saved` [rows, Saved.WIDTH]. Returns the loss [rows], and the counted rows if the host knows them."""
        rows = self.rows(a, b, target, class_weight, self.work, indices)
        vocab = a.shape[-1]
        passes = self.passes(
            a.device, a.dtype, Variant(vocab, self.work, None, None if b is None else b.dtype), indices is not None
        )
        counted = self.check_classes(target, indices, vocab)
        count = target.numel()
        loss = saved.new_empty(count)
        if count:
            passes.forward(rows, loss, saved)
        return loss, counted if self.group is None else None  # so that all ranks take their mean alike

    def passes(
        self,
        device: torch.device,
        dtype: torch.dtype,
        variant: Variant | None,
        has_top: bool,
        owns_logits: bool = False,
    ) -> Passes | TopKPasses:
        """What computes such rows."""
        if has_top:
            return TopKPasses(self.backend, self.ignore_index, self.group, owns_logits)
        return Passes(backends.choose_checked(self.backend, device, dtype, variant), self.ignore_index, self.group)

    def check_classes(self, target: Tensor, indices: Tensor | None, vocab: int) -> int | None:
        """`check_targets`, and the same for a teacher's `indices`. Those of a slice were checked while whole."""
        counted = check_targets(target, vocab, self.ignore_index, self.work)
        if indices is not None and self.group is None:
            check_indices(indices, target, vocab, self.ignore_index)
        return counted

    def gradients(
        self, rows: Rows, saved: Tensor, upstream: Tensor, need_a: bool, need_b: bool, inplace: bool = False
    ) -> tuple[Tensor | None, Tensor | None]:
        """Those that are needed, shaped like `rows.a`: the logits themselves if `inplace`, and otherwise contiguous."""
        a = rows.a
        kernels = backends.choose_checked(self.backend, a.device, a.dtype)
        if inplace:
            grad_a = a if need_a else None
            grad_b = rows.b if need_b else None
        else:
            grad_a = _fresh(a, kernels) if need_a else None
            grad_b = _fresh(a, kernels) if need_b else None
        if rows.target.numel():
            passes = self.passes(a.device, a.dtype, None, rows.top is not None)
            passes.backward(rows, saved.contiguous(), upstream.contiguous(), grad_a, grad_b)
        return grad_a, grad_b


def _fresh(like: Tensor, kernels: Backend) -> Tensor:
    gradient = torch.empty_like(like, memory_format=torch.contiguous_format)
    kernels.prepare_output(gradient)
    return gradient


def check_targets(target: Tensor, vocab: int, ignore_index: int | None, work: int = 0) -> int | None:
    """Names the first target outside the vocabulary, or returns how many are not ignored.

    It returns None where it does not look: on CUDA the kernels assert instead, with no host sync.
    """
    if target.is_cuda or work & Work.SLICED:  # a slice's targets are made from whole ones that were checked
        return None
    if target.numel() <= FEW:
        few = [each for each in (target if target.ndim == 1 else target.flatten()).tolist() if each != ignore_index]
        if not few or (min(few) >= 0 and max(few) < vocab):
            return len(few)
    values = target.numpy(force=True)  # whose operations cost a fraction of torch's
    wrong = (values < 0) | (values >= vocab)
    if ignore_index is not None:
        wrong &= values != ignore_index
    if wrong.any():
        where = torch.as_tensor(wrong).nonzero()[0].tolist()
        raise IndexError(
            f"target{where or ''} is {target[tuple(where)].item()}, which is outside the vocabulary "
            f"[0, {vocab}) and is not ignore_index={ignore_index}"
        )
    return values.size if ignore_index is None else int((values != ignore_index).sum())
