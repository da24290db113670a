"""Batched beam search with a key-value cache."""

import dataclasses
import math
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from mnmt.data.vocabulary import EOS
from mnmt.decoding.cache import Cache, make_cache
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
            to_source = partial(self.cache.attend_to_source, i)
            self.branches += layer.cached_branches(to_past, to_source)

    def logits(self, tokens: Tensor) -> Tensor:
        """[B·K] → [B·K, V]. Call `cache.keep` before the next."""
        states = self.network.decode_step(tokens, self.position, self.branches)
        self.position += 1
        return self.network.logits(states)


class _Candidates(NamedTuple):
    """The ways to go on from K beams of each of B sentences. K' is the next step's K."""

    scores: Tensor  # [B, K'], Σ log p of the best continuations other than `</s>`, best first
    parents: Tensor  # [B, K'], the beam that each continues, from 0 to K - 1
    tokens: Tensor  # [B, K'], the token that each adds
    end_scores: Tensor  # [B, K], Σ log p of each present beam if `</s>` comes next


@dataclasses.dataclass
class _Search:
    """K beams of each of the B sentences still being translated. K is 1 at the first step, and B only shrinks."""

    beam: int
    length_penalty: float
    results: list[list[int]]  # the best ended hypothesis of every source, including those that are done
    places: Tensor  # [B], each sentence's place in `results`
    limits: Tensor  # [B], the most tokens that its translation may have
    best: Tensor  # [B], the length-normalised score of its entry in `results`
    ended: Tensor  # [B], how many of its hypotheses have ended
    scores: Tensor  # [B, K], each beam's Σ log p
    history: Tensor  # [B, K, 1 + step], the prefix's last token, then each beam's tokens
    step: int = 0  # how many tokens each beam has

    @classmethod
    def start(
        cls, limits: Sequence[int], *, first_token: int, beam: int, length_penalty: float, device: torch.device
    ) -> "_Search":
        """One empty beam for each sentence."""
        count = len(limits)
        return cls(
            beam=beam,
            length_penalty=length_penalty,
            results=[[] for _ in range(count)],
            places=torch.arange(count, device=device),
            limits=torch.tensor(limits, device=device),
            best=torch.full((count,), -math.inf, device=device),
            ended=torch.zeros(count, dtype=torch.int64, device=device),
            scores=torch.zeros((count, 1), device=device),
            history=torch.full((count, 1, 1), first_token, device=device),
        )

    def last_tokens(self) -> Tensor:
        """[B·K], the decoder's next input."""
        return self.history[:, :, -1].flatten()

    def extend(self, logits: Tensor) -> _Candidates:
        """Chooses each sentence's best continuations, given its beams' logits, [B·K, V]."""
        sentences, beams = self.scores.shape
        per_beam = min(self.beam, logits.shape[1])
        log_p, tokens, end_log_p = best_of_rows(logits, per_beam, EOS)  # [B·K, per_beam] twice, and [B·K]

        end_scores = self.scores + end_log_p.view_as(self.scores)
        if self.step == 0:
            end_scores = end_scores - math.inf  # a translation is never empty

        continued = self.scores[:, :, None] + log_p.view(sentences, beams, per_beam)
        scores, chosen = continued.flatten(1).topk(min(self.beam, beams * per_beam))
        return _Candidates(
            scores=scores,
            parents=chosen // per_beam,
            tokens=tokens.view(sentences, -1).gather(1, chosen),
            end_scores=end_scores,
        )

    def finish(self, candidates: _Candidates) -> Tensor:
        """Records the hypotheses that end at this step. Returns the indices, into B, of the sentences that go on."""
        scores = candidates.scores
        end_scores = candidates.end_scores
        divisor = (self.step + 1) ** self.length_penalty

        # A beam ends if `</s>` is among its sentence's K' best candidates, or if it may grow no longer.
        at_limit = self.limits == self.step  # [B]
        cutoff = torch.cat([scores, end_scores], 1).topk(scores.shape[1]).values[:, -1:]  # [B, 1]
        ends = ((end_scores >= cutoff) | at_limit[:, None]) & (end_scores > -math.inf)  # [B, K]
        self.ended = self.ended + ends.sum(1)

        # Each sentence keeps only the best hypothesis that has ended.
        best_now, best_beam = (end_scores / divisor).masked_fill(~ends, -math.inf).max(1)
        (improved,) = (best_now > self.best).nonzero(as_tuple=True)
        hypotheses = self.history[improved, best_beam[improved], 1:].tolist()
        for place, hypothesis in zip(self.places[improved].tolist(), hypotheses, strict=True):
            self.results[place] = hypothesis
        self.best = torch.maximum(self.best, best_now)

        unbeaten = self.best >= scores[:, 0] / divisor
        done = at_limit | ((self.ended >= self.beam) & unbeaten)
        (live,) = (~done).nonzero(as_tuple=True)
        return live

    def compact(self, candidates: _Candidates, live: Tensor, cache: Cache) -> None:
        """Makes the `live` sentences' candidates the next step's beams, and drops the rest, here and in the cache."""
        sentences, beams = self.scores.shape
        first_rows = beams * torch.arange(sentences, device=live.device)
        parent_rows = (candidates.parents + first_rows[:, None])[live]  # [live, K'], into B·K
        cache.keep(parent_rows.flatten(), live if len(live) < sentences else None)

        inherited = self.history.flatten(0, 1)[parent_rows]
        self.history = torch.cat([inherited, candidates.tokens[live][:, :, None]], 2)
        self.scores = candidates.scores[live]
        self.places = self.places[live]
        self.limits = self.limits[live]
        self.best = self.best[live]
        self.ended = self.ended[live]
        self.step += 1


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
    banned_ids = torch.tensor(banned, dtype=torch.int64, device=device)
    search = _Search.start(limits, first_token=prefix[-1], beam=beam, length_penalty=length_penalty, device=device)

    # The prefix is forced, so all but its last token only fill the cache.
    for token in prefix[:-1]:
        decoder.logits(torch.full_like(search.places, token))
        decoder.cache.keep(search.places, None)

    for _ in range(max(limits) + 1):
        logits = decoder.logits(search.last_tokens())
        logits.index_fill_(1, banned_ids, -math.inf)
        candidates = search.extend(logits)
        live = search.finish(candidates)
        if len(live) == 0:
            break
        search.compact(candidates, live, decoder.cache)
    return search.results
