"""Launches the Triton kernels: tile sizes, the split of rows, and whether loads can be 16 bytes wide."""

import contextlib
import functools
from collections.abc import Iterator

import numpy as np
import torch
import triton
from torch import Tensor

from mnmt_kernels.gpu.backward import gradients
from mnmt_kernels.gpu.forward import PART_WIDTH, finish, summarize
from mnmt_kernels.gpu.tiles import THREADS
from mnmt_kernels.terms import Rows, Work

#: TRITON_INTERPRET=1 was set when the kernels were defined, so they run on CPU tensors.
INTERPRETED = not isinstance(summarize, triton.JITFunction)

WARPS = THREADS.value // 32
MAX_PARTS = 128
_PROGRAMS_PER_PROCESSOR = 8  # several waves, so that the last one's idle processors cost little


def prepare_output(fresh: Tensor) -> None:
    """Nothing to do."""


def forward(rows: Rows, ignore_index: int | None, loss: Tensor, saved: Tensor) -> None:
    count, (_, inner, vocab) = rows.target.numel(), rows.a.shape
    width = _load_width(rows.a, rows.b)
    parts = split(count, triton.cdiv(vocab, _lanes(width) * width), _processors(rows.a.device))
    summaries = loss.new_empty((count, parts, PART_WIDTH.value))
    # In float32, both KLs need just over 64 registers, and ptxas would spill to stay there. 80 fits three programs.
    registers = 80 if rows.work & Work.KL_BA and rows.a.dtype == torch.float32 else None
    with _launching_on(rows.a):
        summarize[(count * parts,)](
            *_logits(rows), rows.target, ignore_index, summaries, inner, vocab, parts,
            WORK=rows.work, LANES=_lanes(width), WIDTH=width, num_warps=WARPS, enable_fp_fusion=True, maxnreg=registers,
        )  # fmt: skip
        finish[(count,)](
            summaries, rows.target, ignore_index, loss, saved, _terms(rows), vocab, parts,
            WORK=rows.work, MAX_PARTS=MAX_PARTS, num_warps=1, enable_fp_fusion=True,
        )  # fmt: skip


def backward(rows: Rows, saved: Tensor, upstream: Tensor, grad_a: Tensor | None, grad_b: Tensor | None) -> None:
    _, inner, vocab = rows.a.shape
    inplace = grad_a is rows.a or (grad_b is not None and grad_b is rows.b)
    width = _load_width(rows.a, rows.b, grad_a, grad_b)
    block = _lanes(width) * width
    with _launching_on(rows.a):
        gradients[(rows.target.numel() * triton.cdiv(vocab, block),)](
            *_logits(rows), grad_a, grad_b, rows.target, saved, upstream, _terms(rows), inner, vocab,
            WORK=rows.work, INPLACE=inplace, BLOCK=block, WIDTH=width, num_warps=WARPS, enable_fp_fusion=True,
        )  # fmt: skip


def split(rows: int, tiles: int, processors: int) -> int:
    """Into how many parts to cut each row, so that few rows of a huge vocabulary still fill the card."""
    return min(triton.cdiv(_PROGRAMS_PER_PROCESSOR * processors, rows), tiles, MAX_PARTS)


def _lanes(width: int) -> int:
    """Loads in a tile. Each thread has two wide ones of each row in flight, or four narrow ones."""
    return THREADS.value * (2 if width > 1 else 4)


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


@functools.cache
def _processors(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 1


@contextlib.contextmanager
def _launching_on(tensor: Tensor) -> Iterator[None]:
    """Triton launches on the current device. Its interpreter is numpy, which would warn of every infinity."""
    with np.errstate(all="ignore") if INTERPRETED else torch.cuda.device(tensor.device):
        yield
