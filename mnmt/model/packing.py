"""Sentences laid end to end. Nothing but attention ever sees them padded."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor


@dataclasses.dataclass(frozen=True)
class Packed:
    """Built on the host, so that no shape depends on a value on the device."""

    tokens: Tensor  # [T]
    positions: Tensor  # [T], each token's place in its sentence
    slots: Tensor  # [T], each token's place in the flattened [B, L]
    sources: Tensor  # [B, L], each slot's token; padding repeats the sentence's last
    mask: Tensor  # [B, L], true for real tokens
    spans: Tensor  # [B, 2], each sentence's first token and its length

    @classmethod
    def of(cls, sentences: Sequence[Any], device: torch.device) -> "Packed":
        lengths = np.fromiter(map(len, sentences), np.int64)[:, None]
        places = np.arange(lengths.max())
        mask = places < lengths
        slots = np.flatnonzero(mask)
        starts = lengths.cumsum(0) - lengths
        sources, spans = starts + np.minimum(places, lengths - 1), np.hstack([starts, lengths])
        arrays = np.concatenate(sentences, dtype=np.int64), slots % len(places), slots, sources, mask, spans
        return cls(*(torch.from_numpy(array).to(device, non_blocking=True) for array in arrays))

    def pad(self, states: Tensor) -> Tensor:
        """[T, D] → [B, L, D]. Whatever is computed from the padding must be dropped or masked."""
        return _Pad.apply(states, self.sources, self.slots)

    def unpad(self, states: Tensor) -> Tensor:
        """[B, L, D] → [T, D]."""
        return _Unpad.apply(states, self.slots)


# Autograd's own rule for a gather adds into zeros, which is slower, and on a GPU uses atomics.
class _Pad(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, states: Tensor, sources: Tensor, slots: Tensor) -> Tensor:
        ctx.slots = slots
        return states.index_select(0, sources.flatten()).unflatten(0, sources.shape)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient.flatten(0, 1).index_select(0, ctx.slots), None, None


class _Unpad(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, states: Tensor, slots: Tensor) -> Tensor:
        ctx.slots, ctx.shape = slots, states.shape
        return states.flatten(0, 1).index_select(0, slots)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        padded = gradient.new_zeros(ctx.shape)
        padded.flatten(0, 1).index_copy_(0, ctx.slots, gradient)
        return padded, None
