"""What mining asks of the card itself. The tests' emulation of CUDA replaces these functions."""

import contextlib
import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

_BLOCK = 128  # cuBLAS gives a multiprocessor this many rows and columns of a product, or twice the rows
# Of blocks, in a tile. A V100's cache holds one wave, which at 512 dimensions is less work than a tile's two launches.
_LEAST_WAVES = 5
_ROUNDING_SETTINGS = ("allow_fp16_reduced_precision_reduction", "allow_fp16_accumulation")


class Stream(NamedTuple):
    """csrc/mining/cuda/bindings.cpp reads the fields by name."""

    device: int
    handle: int


class Shape(NamedTuple):
    """Of a tile."""

    rows: int
    columns: int


def stream(device: torch.device) -> Stream:
    """torch's current stream on `device`."""
    return Stream(device=device.index, handle=torch.cuda.current_stream(device).cuda_stream)


def half_product(x: Tensor, y_transposed: Tensor, out: Tensor) -> None:
    """All three are float16. Call it within `rounding_once`."""
    torch.mm(x, y_transposed, out=out)


@contextlib.contextmanager
def rounding_once() -> Iterator[None]:
    """torch's settings can let cuBLAS round a product's partial sums to float16. The bound allows for the last only."""
    settings = torch.backends.cuda.matmul
    allowed = [name for name in _ROUNDING_SETTINGS if getattr(settings, name)]
    for name in allowed:
        setattr(settings, name, False)
    try:
        yield
    finally:
        for name in allowed:
            setattr(settings, name, True)


def cached_tile(device: torch.device) -> Shape:
    """A float16 tile that gives every multiprocessor as many blocks.

    It takes up to half of the L2 cache, unless the card would finish such a tile before the host could launch the next.
    """
    card = torch.cuda.get_device_properties(device)
    bytes_in_a_wave = card.multi_processor_count * _BLOCK * _BLOCK * torch.float16.itemsize
    waves = max(_LEAST_WAVES, card.L2_cache_size // 2 // bytes_in_a_wave)
    blocks = waves * card.multi_processor_count
    blocks_down = max(1, math.isqrt(blocks) // 2 * 2)
    return Shape(rows=blocks_down * _BLOCK, columns=blocks // blocks_down * _BLOCK)
