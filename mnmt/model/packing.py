"""Sentences laid end to end. Nothing but torch's attention ever sees them padded.

Everything is worked out on the host, so that no shape depends on a value on the device.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from mnmt.data.prepared import Integers
from mnmt.support.devices import to_device
from mnmt_kernels.attention.reference import Sentences


class Padding(NamedTuple):
    """How T packed rows go to and from B sentences of L slots."""

    slots: Tensor  # [T], each row's place in the flattened [B, L]. Filler is in the last sentence, which is empty
    sources: Tensor  # [B, L], each slot's row; padding repeats the sentence's last
    mask: Tensor  # [B, L], true for real tokens, and for an empty sentence's first slot, to keep its softmax finite

    @property
    def length(self) -> int:
        """L, the slots of each sentence."""
        return self.mask.shape[1]

    def pad(self, states: Tensor) -> Tensor:
        """[T, D] → [B, L, D]. Whatever is computed from the padding must be dropped or masked."""
        return _Pad.apply(states, self.sources, self.slots)

    def unpad(self, states: Tensor) -> Tensor:
        """[B, L, D] → [T, D]."""
        return _Unpad.apply(states, self.slots)


class Packed(NamedTuple):
    """T rows, each a token or filler. Filler brings a batch to a fixed shape, and no token ever attends to it."""

    tokens: Tensor  # [T]
    positions: Tensor  # [T], each token's place in its sentence
    sentences: Sentences
    padding: Padding | None  # None: the batch is for mnmt's attention kernels alone
    dropout_keys: Tensor | None  # [T], which decide each row's dropout. None: there is no dropout

    @classmethod
    def of(cls, sentences: Sequence[Any], device: torch.device, padded_length: int = 0) -> "Packed":
        """For inference: with no filler and no dropout. Its padded layout has `padded_length` slots, or the fewest."""
        lengths = list(map(len, sentences))
        padded_length = max(padded_length, *lengths)
        packed = pack([sentences], rows=[sum(lengths)], sentences=len(lengths), padded_length=padded_length)
        return to_device(packed, device)


def pack(
    groups: Sequence[Sequence[Any]],
    *,
    rows: Sequence[int],
    sentences: int,
    padded_length: int = 0,
    dropout: np.random.Generator | None = None,
) -> Packed:
    """Groups of sentences, one after another, on the CPU.

    Group i is brought to `rows[i]` rows by filler, and to `sentences` sentences by empty ones. With a `padded_length`
    and filler, the last group must leave room for an empty sentence.
    """
    table = np.zeros((len(groups), sentences), np.int64)  # each sentence's length, by group
    for group, group_lengths in zip(groups, table, strict=True):
        group_lengths[: len(group)] = list(map(len, group))
    assert (table.sum(1) <= rows).all(), "the sentences do not fit"

    # These have an entry for each sentence. An empty one starts at row 0.
    group_starts = np.cumsum(rows) - rows
    starts_in_group = table.cumsum(1) - table
    starts = np.where(table > 0, group_starts[:, None] + starts_in_group, 0).ravel()
    lengths = table.ravel()
    tokens_before = lengths.cumsum() - lengths

    # These have an entry for each real token.
    owners = np.repeat(np.arange(len(lengths)), lengths)  # its sentence
    positions = np.arange(len(owners)) - tokens_before[owners]  # its place in that sentence
    tokens = np.concatenate([sentence for group in groups for sentence in group], dtype=np.int64)
    places = starts[owners] + positions  # its row

    def with_filler(values: Integers, filler: int = 0) -> Tensor:
        """A value for each real token → [T]."""
        column = np.full(sum(rows), filler, np.int64)
        column[places] = values
        return torch.from_numpy(column)

    padding = None
    if padded_length:
        slots = np.arange(padded_length)
        last = np.maximum(lengths - 1, 0)[:, None]  # [B, 1], each sentence's last real slot
        filler_slot = (len(lengths) - 1) * padded_length  # the last sentence's first
        padding = Padding(
            slots=with_filler(owners * padded_length + positions, filler=filler_slot),
            sources=torch.from_numpy(starts[:, None] + np.minimum(slots, last)),
            mask=torch.from_numpy(slots <= last),
        )

    dropout_keys = None
    if dropout is not None:
        dropout_keys = with_filler(dropout.integers(2**32, size=len(tokens)))

    spans = torch.from_numpy(np.stack([starts, lengths], 1))
    return Packed(
        tokens=with_filler(tokens),
        positions=with_filler(positions),
        sentences=Sentences(spans, with_filler(owners, filler=-1)),
        padding=padding,
        dropout_keys=dropout_keys,
    )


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
        ctx.slots = slots
        ctx.shape = states.shape
        return states.flatten(0, 1).index_select(0, slots)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        padded = gradient.new_zeros(ctx.shape)
        padded.flatten(0, 1).index_copy_(0, ctx.slots, gradient)
        return padded, None
