"""Which calls take their products in bytes, and in chunks of what size. Neither depends on the threads."""

import functools
import importlib
from typing import NamedTuple

import torch
from torch import Tensor

from mnmt_kernels.loss import top_k
from mnmt_kernels.loss.in_bytes.products import BEST, SAMPLES, row_stride, spaced_rows
from mnmt_kernels.loss.in_bytes.reference import GROUP, ROW_TILE, padded
from mnmt_kernels.loss.passes import Backend
from mnmt_kernels.loss.problem import Problem
from mnmt_kernels.matmul import products

_MOST_WIDTH = 2**16  # a sum of as many products of bytes fits 32 bits
_TURNED_TILES = 4  # as in csrc/loss/bytes/bytes.h

# A chunk's rows, of all the sides together. With more, the hidden states' bytes would leave the cache. With fewer,
# most of its time would go to reading the weight and its gradient.
_MOST_ROWS = 640
_LEAST_ROWS = 96

# What bytes cost beside their products, in units of what they save on one multiplication in bfloat16. These are from
# Zen 5, with room to spare.
_FOR_EACH_WEIGHT = 300  # to round it
_FOR_EACH_LOGIT = 200  # which is float32, and is read three more times
_FOR_EACH_ROW = 18_000_000  # for its head, and for the guard, which only one thread computes
_SAVING_OVER_FLOAT32 = 3

_TRIED_ROWS = 256
# A target loses to an arbitrary class in half the rows by chance, and in very few once it is learnt.
_MOST_LOST = 0.25


class Load(NamedTuple):
    """What a call computes for each row."""

    layers: list[Tensor]  # the weight of each side's logits, a teacher's included
    backward_products: int


def can_run(problem: Problem) -> bool:
    """Whether the caller allows it, and asked for no more than half precision of layers that the kernels take."""
    if problem.dense or problem.dtype.itemsize != 2 or not problem.weight.is_cpu or problem.group is not None:
        return False
    if problem.teacher_dtype is not None and problem.teacher_dtype.itemsize != 2:
        return False
    return len(problem.weight) >= GROUP and all(
        weight.shape[1] % GROUP == 0 and weight.shape[1] <= _MOST_WIDTH and weight.stride(1) == 1
        for weight in _weights(problem)
    )


def is_faster(problem: Problem, kernels: Backend, load: Load, rows: int, in_a_chunk: int) -> bool:
    """Than the dense products."""
    if in_a_chunk < rows and in_a_chunk * len(load.layers) < _LEAST_ROWS:
        return False
    multiplications = sum(weight.numel() for weight in load.layers) + load.backward_products * problem.weight.numel()
    for_each_row = len(load.layers) * (_FOR_EACH_ROW + _FOR_EACH_LOGIT * len(problem.weight))
    at_first = _FOR_EACH_WEIGHT * sum(weight.numel() for weight in _weights(problem))
    return rows * (_saving(problem, kernels) * multiplications - for_each_row) > at_first


def is_at_chance(problem: Problem, hidden: Tensor, target: Tensor, kept: Tensor | None) -> bool:
    """Whether these states [rows, D] know nothing of their targets, like an untrained model's or random ones."""
    rows = spaced_rows(len(target), kept, _TRIED_ROWS)
    arbitrary = torch.arange(len(rows), device=rows.device) * len(problem.weight) // len(rows)
    classes = torch.stack([target[rows], arbitrary])
    logits = (problem.weight[classes].float() * hidden[rows].float()).sum(2)
    if problem.bias is not None:
        logits += problem.bias[classes]
    return bool((logits[0] < logits[1]).float().mean() > _MOST_LOST)


def most_rows(problem: Problem, load: Load, budget: int) -> int:
    """In a chunk. The rounded weights count in the budget, and a default one grows by the teacher's."""
    rounded = _weights(problem) if problem.budget else [problem.weight]
    listed = 0 if problem.teacher_indices is None else problem.teacher_indices.shape[-1]
    slots = 1 + BEST * len(load.layers) + listed
    per_row = sum(_bytes_per_row(weight, slots) for weight in load.layers) + top_k.BYTES_PER_SLOT * listed
    return min((budget - sum(map(_fixed_bytes, rounded))) // per_row, _MOST_ROWS // len(load.layers))


def _weights(problem: Problem) -> list[Tensor]:
    return [weight for weight in (problem.weight, problem.teacher_weight) if weight is not None]


def _saving(problem: Problem, kernels: Backend) -> int:
    """On each multiplication, where one in bfloat16 is 1."""
    if kernels.__name__ != "mnmt_kernels.loss.cpu":
        return 0
    isa = importlib.import_module("mnmt_kernels.cpu").isa_name()
    if products.product_dtype(problem.weight.device, problem.dtype) == torch.float32:
        return 0 if isa == "portable" else _SAVING_OVER_FLOAT32
    return 1 if isa == "avx512_vnni" and not _has_matrix_tiles() else 0


@functools.cache
def _has_matrix_tiles() -> bool:
    """Intel's AMX multiplies bfloat16 faster than VNNI does bytes."""
    return bool(torch.cpu.get_capabilities().get("amx_bf16"))


def _fixed_bytes(weight: Tensor) -> int:
    """A layer's rounded copy, and the part of it that is turned at a time."""
    vocab, width = weight.shape
    return padded(vocab) * (width + 32) + min(padded(vocab), _TURNED_TILES * ROW_TILE) * (width + 16)


def _bytes_per_row(weight: Tensor, slots: int) -> int:
    """For one side: its logits, the copies of its hidden state, and the figures of its head and its sample."""
    vocab, width = weight.shape
    return 4 * (row_stride(vocab) + 7 * width + ROW_TILE // 4 + 16 * (slots + SAMPLES))
