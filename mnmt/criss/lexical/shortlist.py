"""The pairs that are worth scoring: the nearest neighbours among bags of translated words."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from mnmt.criss.lexical.lexicon import Entries, Lexicon
from mnmt.criss.lexical.words import Words
from mnmt.data.prepared import Integers
from mnmt.mining import two_way_top_k

_HALF_WIDTH = 128  # of a bag's vector: one half for each language's words
_NEIGHBOURS = 8


def shortlist(x: Words, y: Words, lexicon: Lexicon, k: int, device: torch.device) -> tuple[Integers, Integers]:
    """Sentences of x and of y, sorted by x's, without repeats. A sentence with no known word is in no pair."""
    mutual = _mutual(lexicon, len(y.stems))
    generator = torch.Generator().manual_seed(0)
    x_signs = torch.randn(len(x.stems), _HALF_WIDTH, generator=generator, dtype=torch.float32).sign()
    y_signs = torch.randn(len(y.stems), _HALF_WIDTH, generator=generator, dtype=torch.float32).sign()
    x_own, x_translated = _halves(mutual, x_signs, y_signs)
    y_own, y_translated = _halves(mutual.transposed(), y_signs, x_signs)
    x_bags = _bags(x, torch.cat([x_own, x_translated], 1))
    y_bags = _bags(y, torch.cat([y_translated, y_own], 1))

    x_known = x_bags.any(1).nonzero()[:, 0]
    y_known = y_bags.any(1).nonzero()[:, 0]
    if len(x_known) == 0 or len(y_known) == 0:
        return np.zeros(0, np.int64), np.zeros(0, np.int64)
    count = max(k, _NEIGHBOURS)
    forward, backward = two_way_top_k(x_bags[x_known], y_bags[y_known], count, device=device, progress=False)
    forward_codes = x_known[:, None] * len(y_bags) + y_known[forward.index]  # [x_known, count]
    backward_codes = x_known[backward.index] * len(y_bags) + y_known[:, None]  # [y_known, count]
    codes = torch.cat([forward_codes.flatten(), backward_codes.flatten()])
    return np.divmod(_distinct(codes.numpy()), len(y_bags))


def _mutual(lexicon: Lexicon, y_stems: int) -> Entries:
    """The geometric mean of the two directions' probabilities."""
    forward = lexicon.forward
    backward = lexicon.backward.transposed()
    codes = [entries.first * y_stems + entries.second for entries in (forward, backward)]
    _, i, j = np.intersect1d(codes[0], codes[1], assume_unique=True, return_indices=True)
    return Entries(forward.first[i], forward.second[i], np.sqrt(forward.weights[i] * backward.weights[j]))


def _halves(entries: Entries, own: Tensor, other: Tensor) -> tuple[Tensor, Tensor]:
    """For each word, its own random vector as far as it has translations, and the sum of theirs."""
    first, second, weights = map(torch.from_numpy, entries)
    known = own.new_zeros(len(own)).index_add_(0, first, weights).clamp(max=1)
    translated = torch.zeros_like(own).index_add_(0, first, weights[:, None] * other[second])
    return known[:, None] * own, translated


def _bags(text: Words, vectors: Tensor) -> Tensor:
    """[sentences, width]: the sum of each one's distinct words, weighted by their inverse document frequency."""
    sentence, word = np.divmod(_distinct(text.sentence * len(text.stems) + text.tokens), len(text.stems))
    idf = np.log((len(text.lengths) + 1) / np.bincount(word)).astype(np.float32)
    starts = np.searchsorted(sentence, np.arange(len(text.lengths)))
    weighted = torch.from_numpy(idf)[:, None] * vectors
    return F.embedding_bag(torch.from_numpy(word), weighted, torch.from_numpy(starts), mode="sum")


def _distinct(codes: Integers) -> Integers:
    """Sorted. `np.unique` hashes plain integers, which takes many times as long."""
    codes = np.sort(codes)
    return codes[np.diff(codes, prepend=-1) > 0]
