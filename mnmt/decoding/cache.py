"""The decoder's keys and values, while it extends K beams of each of B sentences. K is 1 at the first step."""

from typing import Protocol

import torch
from torch import Tensor

from mnmt.model import attention
from mnmt.model.packing import Packed
from mnmt_kernels.attention import cpu as native


class Cache(Protocol):
    """What the decoder's layers attend to, one step at a time."""

    def attend_to_past(self, layer: int, qkv: Tensor) -> Tensor:
        """[B·K, 3·width] → [B·K, width]. It stores this step's keys and values."""

    def attend_to_source(self, layer: int, q: Tensor) -> Tensor:
        """[B·K, width] → the same. A sentence's beams share its source."""

    def keep(self, beams: Tensor, sentences: Tensor | None) -> None:
        """The next step has these beams, of these sentences or of all."""


def make_cache(sources: list[Tensor], packed: Packed, heads: int) -> Cache:
    """`sources` are each layer's keys and values of the source, [S, 2·width]."""
    if attention.is_native(sources[0]):
        return _Indexed(sources, packed, heads)
    return _Padded(sources, packed, heads)


class _Padded:
    """For torch's attention, which takes whole tensors, so choosing beams copies their past."""

    def __init__(self, sources: list[Tensor], packed: Packed, heads: int) -> None:
        assert packed.padding is not None
        self.heads = heads
        self.mask = packed.padding.mask  # [B, L]
        # For each layer, [2, B, heads, L, d].
        self.sources = [attention.split_heads(packed.padding.pad(kv), 2, heads).contiguous() for kv in sources]
        # [steps, 2, B·K, heads, d]. Steps come first so that choosing beams and making room take one copy.
        self.pasts = [kv.new_empty((1, *kv[:, :, :, 0].shape)) for kv in self.sources]

    def attend_to_past(self, layer: int, qkv: Tensor) -> Tensor:
        split = attention.split_heads(qkv[:, None], 3, self.heads)  # [3, B·K, heads, 1, d]
        past = self.pasts[layer]
        past[-1] = split[1:, :, :, 0]
        key, value = past.permute(1, 2, 3, 0, 4)
        return attention.padded_attention(split[0], key, value, None)[:, 0]

    def attend_to_source(self, layer: int, q: Tensor) -> Tensor:
        by_sentence = q.unflatten(0, (len(self.mask), -1))  # [B, K, width]
        (query,) = attention.split_heads(by_sentence, 1, self.heads)
        key, value = self.sources[layer]
        return attention.padded_attention(query, key, value, self.mask).flatten(0, 1)

    def keep(self, beams: Tensor, sentences: Tensor | None) -> None:
        for layer, old in enumerate(self.pasts):
            self.pasts[layer] = old.new_empty((len(old) + 1, 2, len(beams), *old.shape[3:]))
            torch.index_select(old, 2, beams, out=self.pasts[layer][:-1])
        if sentences is not None:
            self.sources = [kv.index_select(1, sentences) for kv in self.sources]
            self.mask = self.mask[sentences]


class _Indexed:
    """For the native kernel. Keys and values stay where they were written, and each beam lists its rows."""

    def __init__(self, sources: list[Tensor], packed: Packed, heads: int) -> None:
        self.heads = heads
        self.sources = sources  # for each layer, [S, 2·width]
        self.spans = packed.sentences.spans  # [B, 2], each sentence's first row in `sources`, and its length
        self.pasts = [kv.new_empty((0, kv.shape[1])) for kv in sources]  # for each layer, [capacity, 2·width]
        self.used = 0  # rows of each past, including this step's
        self.rows = self.spans.new_empty((len(self.spans), 0))  # [B·K, steps], each beam's rows in the pasts
        self._begin_step()

    def attend_to_past(self, layer: int, qkv: Tensor) -> Tensor:
        past = self.pasts[layer]
        width = qkv.shape[1] // 3
        past[self.used - len(qkv) : self.used] = qkv[:, width:]
        return native.attend_to_cache(qkv[:, :width], past, self.heads, self.own)

    def attend_to_source(self, layer: int, q: Tensor) -> Tensor:
        return native.attend_to_cache(q, self.sources[layer], self.heads, self.cross)

    def keep(self, beams: Tensor, sentences: Tensor | None) -> None:
        self.rows = self.rows[beams]
        if sentences is not None:
            self.spans = self.spans[sentences]
        self._begin_step()

    def _begin_step(self) -> None:
        """Gives each beam a new row, and says which queries attend to which rows."""
        beams = len(self.rows)
        start = self.used
        self.used += beams
        new_rows = torch.arange(start, self.used, device="cpu")
        self.rows = torch.cat([self.rows, new_rows[:, None]], 1)

        if self.used > len(self.pasts[0]):
            capacity = max(2 * start, 32 * beams) + beams  # pages that are never written cost nothing
            for layer, old in enumerate(self.pasts):
                self.pasts[layer] = old.new_empty((capacity, old.shape[1]))
                self.pasts[layer][:start] = old[:start]

        steps = self.rows.shape[1]
        sentences = len(self.spans)
        self.own = native.Groups(_even_spans(beams, 1), _even_spans(beams, steps), self.rows)
        self.cross = native.Groups(_even_spans(sentences, beams // sentences), self.spans)


def _even_spans(count: int, size: int) -> Tensor:
    """[count, 2], the start and length of consecutive spans of one size."""
    starts = torch.arange(0, count * size, size, device="cpu")
    return torch.stack([starts, torch.full_like(starts, size)], 1)
