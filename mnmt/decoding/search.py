"""Batched beam search with a key-value cache."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor

from mnmt.data.vocabulary import EOS
from mnmt.decoding.cache import make_cache
from mnmt.model.packing import Packed
from mnmt.model.transformer import Branch, DecoderLayer, Transformer
from mnmt_kernels.best.op import best_of_rows


class Decoder:
    """The network's state while it extends K beams of each of B sentences, a token at a time."""

    def __init__(self, network: Transformer, source: Packed) -> None:
        self.network = network
        self.position = 0
        layers = cast(Sequence[DecoderLayer], network.decoder)
        memory = network.encode(source)
        self.cache = make_cache([layer.cross.kv(memory) for layer in layers], source, network.settings.heads)
        self.branches: list[Branch] = []
        for i, layer in enumerate(layers):
            to_past = partial(self.cache.attend_to_past, i)
            self.branches += layer.cached_branches(to_past, partial(self.cache.attend_to_source, i))

    def logits(self, tokens: Tensor) -> Tensor:
        """[B·K] → [B·K, V]. Call `cache.keep` before the next."""
        states = self.network.decode_step(tokens, self.position, self.branches)
        self.position += 1
        return self.network.logits(states)


@torch.no_grad()  # under inference_mode, autocast would cast every weight again at every step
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
        decoder.cache.keep(names, None)

    for step in range(max(limits) + 1):
        logits = decoder.logits(history[:, :, -1].flatten()).index_fill_(1, banned_ids, -math.inf)
        width, fan = scores.shape[1], min(beam, logits.shape[1])
        top, tokens, ending = best_of_rows(logits, fan, EOS)
        end_scores = scores + ending.view_as(scores) - (math.inf if step == 0 else 0)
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
        decoder.cache.keep(parents.flatten(), live if len(live) < len(names) else None)
        names, scores, best, ended, limit = (x[live] for x in (names, scores, best, ended, limit))
    return results
