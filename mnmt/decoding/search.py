"""Batched beam search with a key-value cache."""

import math
from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor

from mnmt.data.vocabulary import EOS
from mnmt.model.packing import Packed
from mnmt.model.transformer import DecoderLayer, LayerCache, Transformer


class Decoder:
    """The network's state while it extends K beams of each of B sentences, a token at a time."""

    def __init__(self, network: Transformer, source: Packed) -> None:
        self.network, self.mask, self.position = network, source.mask, 0
        self.layers = cast(Sequence[DecoderLayer], network.decoder)
        memory = network.encode(source)
        sources = [layer.cross.keys_and_values(memory, source).contiguous() for layer in self.layers]
        self.caches = [LayerCache(kv, kv.new_empty((1, *kv[:, :, :, 0].shape))) for kv in sources]

    def logits(self, tokens: Tensor) -> Tensor:
        """[B·K] → [B·K, V]."""
        x = self.network.decoder_input(self.network.embedding(tokens), self.position)
        for layer, cache in zip(self.layers, self.caches, strict=True):
            x = layer.step(x, cache, self.mask)
        self.position += 1
        return self.network.logits(self.network.decoder_norm(x))

    def keep(self, beams: Tensor, sentences: Tensor | None) -> None:
        """Goes on with these beams, of these sentences or of all. The cache gets room for one more step."""
        for cache in self.caches:
            past = cache.past.new_empty((self.position + 1, 2, len(beams), *cache.past.shape[3:]))
            torch.index_select(cache.past, 2, beams, out=past[:-1])
            cache.past = past
            if sentences is not None:
                cache.source = cache.source.index_select(1, sentences)
        if sentences is not None:
            self.mask = self.mask[sentences]


@torch.inference_mode()
def beam_search(
    network: Transformer,
    sources: Sequence[Any],
    limits: Sequence[int],
    banned: Sequence[int],
    beam: int,
    length_penalty: float,
    prefix: Sequence[int] = (EOS,),
) -> list[list[int]]:
    """The best translation of each source, of 1 to `limits[i]` tokens, without the decoder's `prefix` or `</s>`.

    A hypothesis scores Σ log p / length^penalty, with `</s>` counted. It ends when `</s>` is among its sentence's
    `beam` best candidates. A sentence stops once `beam` have ended and no live one scores better as it stands.
    Nothing depends on the other sentences of the batch.
    """
    device = network.device
    decoder = Decoder(network, Packed.of(sources, device))
    results: list[list[int]] = [[] for _ in sources]
    banned_ids, limit = torch.tensor(banned, dtype=torch.int64, device=device), torch.tensor(limits, device=device)
    names = torch.arange(len(sources), device=device)  # each live sentence's place in `results`
    best, ended = torch.full(names.shape, -math.inf, device=device), torch.zeros_like(names)
    # [B, K] and [B, K, steps]. K is 1 at the first step.
    scores, history = torch.zeros_like(best)[:, None], torch.full((len(sources), 1, 1), prefix[-1], device=device)
    for token in prefix[:-1]:
        decoder.logits(torch.full_like(names, token))
        decoder.keep(names, None)

    for step in range(max(limits) + 1):
        logits = decoder.logits(history[:, :, -1].flatten()).index_fill_(1, banned_ids, -math.inf)
        log_p = logits.log_softmax(1, dtype=torch.float32)
        end_scores = scores + log_p[:, EOS].view_as(scores) - (math.inf if step == 0 else 0)
        log_p[:, EOS] = -math.inf
        width, fan = scores.shape[1], min(beam, log_p.shape[1])
        top, tokens = log_p.topk(fan, sorted=False)
        scores, chosen = (scores[:, :, None] + top.view(-1, width, fan)).flatten(1).topk(min(beam, width * fan))

        at_limit = limit[:, None] == step
        cutoff = torch.cat([scores, end_scores], 1).topk(scores.shape[1]).values[:, -1:]
        ends = ((end_scores >= cutoff) | at_limit) & (end_scores > -math.inf)
        divisor = (step + 1) ** length_penalty
        score, which = (end_scores / divisor).masked_fill(~ends, -math.inf).max(1)
        (better,) = (score > best).nonzero(as_tuple=True)
        for name, hypothesis in zip(names[better].tolist(), history[better, which[better], 1:].tolist(), strict=True):
            results[name] = hypothesis
        best, ended = torch.maximum(best, score), ended + ends.sum(1)

        done = at_limit[:, 0] | ((ended >= beam) & (best >= scores[:, 0] / divisor))
        (live,) = (~done).nonzero(as_tuple=True)
        if not len(live):
            break
        parents = (chosen // fan + width * torch.arange(len(names), device=device)[:, None])[live]
        tokens = tokens.view(len(names), -1).gather(1, chosen)[live]
        history = torch.cat([history.flatten(0, 1)[parents], tokens[:, :, None]], 2)
        decoder.keep(parents.flatten(), live if len(live) < len(names) else None)
        names, scores, best, ended, limit = (x[live] for x in (names, scores, best, ended, limit))
    return results
