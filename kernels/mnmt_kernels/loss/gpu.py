"""Launches the Triton kernels: tile sizes, the split of rows, and whether loads can be 16 bytes wide."""

import functools
from collections.abc import Callable

import torch
import triton
from torch import Tensor

from mnmt_kernels import card
from mnmt_kernels.loss import gpu_tuning as tuning
from mnmt_kernels.loss.gpu_backward import gradients
from mnmt_kernels.loss.gpu_forward import PART_WIDTH, finish, summarize
from mnmt_kernels.loss.gpu_fused import loss_and_gradients
from mnmt_kernels.loss.terms import Rows, Work, Writes, empty_results

MAX_PARTS = 128
_WARP = 32  # threads
_PROGRAMS_PER_PROCESSOR = 8  # several waves, so that the last one's idle processors cost little


def prepare_output(fresh: Tensor) -> None:
    """Nothing to do."""


def forward(rows: Rows, ignore_index: int | None, loss: Tensor, saved: Tensor) -> None:
    def rehearse(scratch: Rows, warps: int) -> Callable[[], None]:
        return functools.partial(_forward, scratch, ignore_index, *_results(scratch), warps)

    _forward(rows, ignore_index, loss, saved, tuning.warps("forward", rows, rehearse))


def backward(rows: Rows, saved: Tensor, upstream: Tensor, grad_a: Tensor | None, grad_b: Tensor | None) -> None:
    def rehearse(scratch: Rows, warps: int) -> Callable[[], None]:
        upstream, saved = _results(scratch)
        return functools.partial(_backward, scratch, saved, upstream, scratch.a, scratch.b, warps)

    _backward(rows, saved, upstream, grad_a, grad_b, tuning.warps("backward", rows, rehearse))


def fused(rows: Rows, ignore_index: int | None, upstream: Tensor, loss: Tensor, saved: Tensor, writes: Writes) -> None:
    def rehearse(scratch: Rows, warps: int) -> Callable[[], None]:
        ones = loss.new_ones(len(scratch.target))
        return functools.partial(_fused, scratch, ignore_index, ones, *_results(scratch), writes, warps)

    _fused(rows, ignore_index, upstream, loss, saved, writes, tuning.warps("fused", rows, rehearse))


def _results(scratch: Rows) -> tuple[Tensor, Tensor]:
    """Ones, which are fit to stand for an upstream gradient and for what a forward saved."""
    loss, saved = empty_results(len(scratch.target), scratch.a)
    return loss.fill_(1), saved.fill_(1)


def _forward(rows: Rows, ignore_index: int | None, loss: Tensor, saved: Tensor, warps: int) -> None:
    count = rows.target.numel()
    _, inner, vocab = rows.a.shape
    width = _load_width(rows.a, rows.b)
    lanes = _lanes(width, warps)
    parts = split(count, triton.cdiv(vocab, lanes * width), card.processors(rows.a.device))
    summaries = loss.new_empty((count, parts, PART_WIDTH.value))
    # In float32, both KLs need just over 64 registers, and ptxas would spill to stay there. 80 fits three programs.
    registers = 80 if rows.work & Work.KL_BA and rows.a.dtype == torch.float32 else None
    with card.launching_on(rows.a):
        summarize[(count * parts,)](
            *_logits(rows), rows.target, ignore_index, summaries, inner, vocab, parts,
            WORK=rows.work, LANES=lanes, WIDTH=width, num_warps=warps, enable_fp_fusion=True, maxnreg=registers,
        )  # fmt: skip
        finish[(count,)](
            summaries, rows.target, ignore_index, loss, saved, _terms(rows), vocab, parts,
            WORK=rows.work, MAX_PARTS=MAX_PARTS, num_warps=1, enable_fp_fusion=True,
        )  # fmt: skip


def _backward(
    rows: Rows, saved: Tensor, upstream: Tensor, grad_a: Tensor | None, grad_b: Tensor | None, warps: int
) -> None:
    _, inner, vocab = rows.a.shape
    inplace = grad_a is rows.a or (grad_b is not None and grad_b is rows.b)
    width = _load_width(rows.a, rows.b, grad_a, grad_b)
    block = _lanes(width, warps) * width
    with card.launching_on(rows.a):
        gradients[(rows.target.numel() * triton.cdiv(vocab, block),)](
            *_logits(rows), grad_a, grad_b, rows.target, saved, upstream, _terms(rows), inner, vocab,
            WORK=rows.work, INPLACE=inplace, THREADS=warps * _WARP, BLOCK=block, WIDTH=width,
            num_warps=warps, enable_fp_fusion=True,
        )  # fmt: skip


def _fused(
    rows: Rows, ignore_index: int | None, upstream: Tensor, loss: Tensor, saved: Tensor, writes: Writes, warps: int
) -> None:
    width = _load_width(rows.a, rows.b)
    with card.launching_on(rows.a):
        loss_and_gradients[(rows.target.numel(),)](
            a=rows.a,
            b=rows.a if rows.b is None else rows.b,  # a stand-in, not read
            grad_a=rows.a if writes.a else None,
            grad_b=rows.b if writes.b else None,
            row_stride=rows.a.stride(1),
            targets=rows.target,
            ignore_index=ignore_index,
            upstream=upstream,
            losses=loss,
            saved=saved,
            terms=_terms(rows),
            vocab=rows.a.shape[-1],
            WORK=rows.work,
            TRAINED=rows.terms.work(),
            THREADS=warps * _WARP,
            LANES=_lanes(width, warps),
            WIDTH=width,
            num_warps=warps,
            maxnreg=128 if card.is_before_ampere() else None,  # left alone, ptxas spills there to stay within 64
            enable_fp_fusion=True,
            sanitize_overflow=False,  # debug=True is there for one assertion, and would check every sum in the loops
        )


def split(rows: int, tiles: int, processors: int) -> int:
    """Into how many parts to cut each row, so that few rows of a huge vocabulary still fill the card."""
    return min(triton.cdiv(_PROGRAMS_PER_PROCESSOR * processors, rows), tiles, MAX_PARTS)


def _lanes(width: int, warps: int) -> int:
    """Loads in a tile. Each thread has two wide ones of each row in flight, or four narrow ones."""
    return warps * _WARP * (2 if width > 1 else 4)


def _load_width(first: Tensor, *others: Tensor | None) -> int:
    """Elements in 16 bytes, if each row lies alike against 16-byte boundaries in all tensors; otherwise 1."""
    width = 16 // first.element_size()
    for tensor in (first, *others):
        if tensor is None:
            continue
        drifts = any(first.size(axis) > 1 and (tensor.stride(axis) - first.stride(axis)) % width for axis in (0, 1))
        if drifts or tensor.stride(2) != 1 or tensor.data_ptr() % 16:
            return 1
    return width


def _logits(rows: Rows) -> tuple[Tensor | int, ...]:
    b = rows.a if rows.b is None else rows.b  # a stand-in, not read
    return rows.a, *rows.a.stride(), b, *b.stride()


def _terms(rows: Rows) -> tuple[float, ...]:
    return tuple(map(float, rows.terms))
