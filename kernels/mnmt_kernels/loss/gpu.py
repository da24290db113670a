"""Launches the Triton kernels: tile sizes, the split of rows, and whether loads can be 16 bytes wide."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from mnmt_kernels import card
from mnmt_kernels.loss import gpu_tuning as tuning
from mnmt_kernels.loss.gpu_backward import gradients
from mnmt_kernels.loss.gpu_forward import PART_WIDTH, finish, summarize
from mnmt_kernels.loss.gpu_fused import loss_and_gradients
from mnmt_kernels.loss.gpu_mixture import mix
from mnmt_kernels.loss.layout import strides
from mnmt_kernels.loss.terms import Rows, Saved, Work, Writes, empty_results

MAX_PARTS = 128
_WARP = 32  # threads
_PROGRAMS_PER_PROCESSOR = 8  # several waves, so that the last one's idle processors cost little


def prepare_output(fresh: Tensor) -> None:
    """Nothing to do."""


def forward(rows: Rows, ignore_index: int | None, loss: Tensor, saved: Tensor) -> None:
    """See `Backend`, here and below."""

    def rehearse(scratch: Rows, warps: int) -> Callable[[], None]:
        return functools.partial(_forward, scratch, ignore_index, *_results(scratch), warps)

    _forward(rows, ignore_index, loss, saved, tuning.warps("forward", rows, rehearse))


def mixture(rows: Rows, saved: Tensor) -> None:
    def rehearse(scratch: Rows, warps: int) -> Callable[[], None]:
        _, saved = _results(scratch)
        return functools.partial(_mixture, scratch, saved, warps)

    _mixture(rows, saved, tuning.warps("mixture", rows, rehearse))


def backward(rows: Rows, saved: Tensor, upstream: Tensor, grad_a: Tensor | None, grad_b: Tensor | None) -> None:
    def rehearse(scratch: Rows, warps: int) -> Callable[[], None]:
        upstream, saved = _results(scratch)
        over_b = None if grad_b is None else scratch.b
        return functools.partial(_backward, scratch, saved, upstream, scratch.a, over_b, warps)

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
    width = _load_width(rows.a, rows.b)
    lanes = _lanes(width, warps)
    parts = _parts(rows, lanes * width)
    summaries = loss.new_empty(count, parts, PART_WIDTH.value)
    with card.launching_on(rows.a):
        summarize[(count * parts,)](
            **_logits(rows),
            targets=rows.target,
            ignore_index=ignore_index,
            class_weight=rows.class_weight,
            summaries=summaries,
            parts=parts,
            LANES=lanes,
            WIDTH=width,
            num_warps=warps,
            maxnreg=_registers(rows, warps),
        )
        finish[(count,)](
            summaries=summaries,
            targets=rows.target,
            ignore_index=ignore_index,
            losses=loss,
            saved=saved,
            parts=parts,
            MAX_PARTS=MAX_PARTS,
            num_warps=1,
            **_common(rows),
        )


def _mixture(rows: Rows, saved: Tensor, warps: int) -> None:
    count = rows.target.numel()
    width = _load_width(rows.a, rows.b)
    lanes = _lanes(width, warps)
    parts = _parts(rows, lanes * width)
    sums = saved.new_empty((count, parts, 2))
    with card.launching_on(rows.a):
        mix[(count * parts,)](
            **_logits(rows), saved=saved, sums=sums, parts=parts, LANES=lanes, WIDTH=width, num_warps=warps
        )
    saved[:, Saved.KL_AM : Saved.KL_BM + 1] = sums.sum(1)


def _backward(
    rows: Rows, saved: Tensor, upstream: Tensor, grad_a: Tensor | None, grad_b: Tensor | None, warps: int
) -> None:
    width = _load_width(rows.a, rows.b, grad_a, grad_b)
    block = _lanes(width, warps) * width
    tiles = math.ceil(rows.a.shape[-1] / block)
    with card.launching_on(rows.a):
        gradients[(rows.target.numel() * tiles,)](
            **_logits(rows),
            grad_a=grad_a,
            grad_b=grad_b,
            targets=rows.target,
            class_weight=rows.class_weight,
            saved=saved,
            upstream=upstream,
            INPLACE=grad_a is rows.a or (grad_b is not None and grad_b is rows.b),
            THREADS=warps * _WARP,
            BLOCK=block,
            WIDTH=width,
            num_warps=warps,
        )


def _fused(
    rows: Rows, ignore_index: int | None, upstream: Tensor, loss: Tensor, saved: Tensor, writes: Writes, warps: int
) -> None:
    width = _load_width(rows.a, rows.b)
    with card.launching_on(rows.a):
        loss_and_gradients[(rows.target.numel(),)](
            logits_a=rows.a,
            logits_b=_b_or_stand_in(rows),
            row_stride=rows.a.stride(0),
            targets=rows.target,
            ignore_index=ignore_index,
            class_weight=rows.class_weight,
            upstream=upstream,
            losses=loss,
            saved=saved,
            TRAINED=rows.trained,
            WRITE_A=writes.a,
            WRITE_B=writes.b,
            THREADS=warps * _WARP,
            LANES=_lanes(width, warps),
            WIDTH=width,
            num_warps=warps,
            maxnreg=128 if card.is_before_ampere() else None,  # left alone, ptxas spills there to stay within 64
            sanitize_overflow=False,  # debug=True is there for one assertion, and would check every sum in the loops
            **_common(rows),
        )


def _registers(rows: Rows, warps: int) -> int | None:
    """The most that a thread of `summarize` may take, where ptxas would spill to stay within 64."""
    if warps == 16 or rows.work & (Work.CAPPED_A | Work.CAPPED_B | Work.ENTROPY):
        return 128
    if rows.work & Work.KL_BA and rows.a.dtype == torch.float32:  # which needs just over 64. 80 fits three programs
        return 80
    return None


def _parts(rows: Rows, tile: int) -> int:
    return split(rows.target.numel(), math.ceil(rows.a.shape[-1] / tile), card.processors(rows.a.device))


def split(rows: int, tiles: int, processors: int) -> int:
    """Into how many parts to cut each row, so that few rows of a huge vocabulary still fill the card."""
    return min(math.ceil(_PROGRAMS_PER_PROCESSOR * processors / rows), tiles, MAX_PARTS)


def _lanes(width: int, warps: int) -> int:
    """Loads in a tile. Each thread has two wide ones of each row in flight, or four narrow ones."""
    return warps * _WARP * (2 if width > 1 else 4)


def _load_width(first: Tensor, *others: Tensor | None) -> int:
    """Elements of the narrowest dtype in 16 bytes, if each row lies alike against such boundaries in all; else 1."""
    tensors = [tensor for tensor in (first, *others) if tensor is not None]
    width = 16 // min([tensor.itemsize for tensor in tensors])
    for tensor in tensors:
        if tensor.stride(-1) != 1 or tensor.data_ptr() % 16 or _drifts(tensor, first, width):
            return 1
    return width


def _drifts(tensor: Tensor, first: Tensor, width: int) -> bool:
    """Whether some row starts elsewhere within a load than that of `first` does."""
    if tensor.stride() == first.stride():
        return False
    axes = zip(first.shape, tensor.stride(), first.stride(), strict=True)
    return any(size > 1 and (stride - other) % width for size, stride, other in axes)


def _b_or_stand_in(rows: Rows) -> Tensor:
    """Without a pair, b is not read."""
    return rows.a if rows.b is None else rows.b


def _common(rows: Rows) -> dict[str, Any]:
    """The arguments of every kernel."""
    return {
        "terms": rows.terms,
        "vocab": rows.a.shape[-1],
        "WORK": rows.work,
        "enable_fp_fusion": True,
    }


def _logits(rows: Rows) -> dict[str, Any]:
    """The arguments of the kernels that take logits of any strides."""
    a = rows.a
    b = _b_or_stand_in(rows)
    arguments = _common(rows)
    arguments["a_outer"], arguments["a_inner"], arguments["a_column"] = strides(a)
    arguments["b_outer"], arguments["b_inner"], arguments["b_column"] = strides(b)
    arguments.update(a=a, b=b, inner=a.shape[-2])
    return arguments
