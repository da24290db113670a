"""mBART's noise: an example's sentences change places, and spans of its words become one mask each.

A whole batch is noised by a fixed number of array operations, so the cost does not show in an update.
"""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from mnmt.data.prepared import Integers
from mnmt.data.vocabulary import EOS, Vocabulary
from mnmt.support.settings import Settings


class NoiseSettings(Settings):
    """How much of an example is masked, and whether its sentences are shuffled."""

    mask: float = Field(default=0.35, ge=0, le=1)
    """The share of words that denoising masks"""
    span: float = Field(default=3.5, gt=0, le=1000)
    """The mean length of a masked span, in words. It has a Poisson distribution"""
    permute: bool = True
    """Shuffle an example's sentences"""


class _Spans(NamedTuple):
    """The spans to mask, in order. Every field is [spans]."""

    example: Integers
    first_word: Integers  # counted within the example
    size: Integers  # in words


def add_noise(
    examples: Sequence[NDArray[Any]], settings: NoiseSettings, vocabulary: Vocabulary, rng: np.random.Generator
) -> list[Integers]:
    """A noised copy of each example, whose sentences are separated by `</s>`.

    A span of no words adds a mask, so an example may grow.
    """
    # All the examples in one array, with a </s> after each, so that every sentence ends in one.
    ends = np.fromiter(map(len, examples), np.int64).cumsum()
    tokens = np.insert(np.concatenate(examples, dtype=np.int64), ends, EOS)
    ends += np.arange(1, len(ends) + 1)  # [examples]: one past each example's last </s>
    if settings.permute:
        tokens = _permute_sentences(tokens, ends, rng)

    starts_sentence = np.roll(tokens, 1) == EOS
    starts_word = (vocabulary.starts_word[tokens] | starts_sentence) & (tokens != EOS)
    word_places = np.append(np.flatnonzero(starts_word), len(tokens))  # [words + 1]
    word_ends = np.searchsorted(word_places, ends)  # [examples]: one past each example's last word
    word_counts = np.diff(word_ends, prepend=0)
    spans = _draw_spans(word_counts, settings, rng)

    # From words to places in `tokens`. A span at an example's end stays in front of its last </s>.
    first_word = (word_ends - word_counts)[spans.example] + spans.first_word
    last_eos = ends[spans.example] - 1
    start = np.minimum(word_places[first_word], last_eos)
    stop = np.minimum(word_places[first_word + spans.size], last_eos)
    return _mask_spans(tokens, ends, start, stop, vocabulary.mask)


def _permute_sentences(tokens: Integers, ends: Integers, rng: np.random.Generator) -> Integers:
    """Shuffles the sentences within each example, by sorting the tokens by example and then by a random rank."""
    is_eos = tokens == EOS
    sentence = np.cumsum(is_eos) - is_eos.astype(np.int64)  # [tokens]: a </s> belongs to the sentence that it ends
    example_end = np.repeat(ends, np.diff(ends, prepend=0))  # [tokens]
    rank = rng.permutation(sentence[-1] + 1)[sentence]  # [tokens]
    return tokens[np.argsort(example_end * len(tokens) + rank, kind="stable")]


def _mask_spans(tokens: Integers, ends: Integers, start: Integers, stop: Integers, mask: int) -> list[Integers]:
    """Replaces each `tokens[start:stop]` by one mask, and splits the examples apart without their last `</s>`."""
    opened = np.bincount(start, minlength=len(tokens))
    closed = np.bincount(stop, minlength=len(tokens))
    hidden = np.cumsum(opened - closed) > 0  # [tokens]

    # Insert a mask in front of each span, then drop the hidden tokens. A </s> is never dropped.
    with_masks = np.insert(tokens, start, mask)  # [tokens + spans]
    kept = np.insert(~hidden | (tokens == EOS), start, True)  # [tokens + spans]
    ends_with_masks = ends + np.searchsorted(start, ends)
    noised = with_masks[kept]
    noised_ends = kept.cumsum()[ends_with_masks - 1].tolist()
    return [noised[begin : end - 1] for begin, end in itertools.pairwise([0, *noised_ends])]


def _draw_spans(words: Integers, settings: NoiseSettings, rng: np.random.Generator) -> _Spans:
    """Spans for examples of these numbers of words. Spans never overlap, so the masked share is as asked."""
    examples = len(words)
    # [examples, 1]: how many words to mask, rounded without bias.
    budget = (settings.mask * words + rng.random(examples)).astype(np.int64)[:, None]

    # Draw spans until the budget is spent, and cut the last one to fit. The arrays below are [examples, slots].
    slots = budget.max() + 4
    drawn = rng.poisson(settings.span, (examples, slots))
    spent = np.minimum(drawn.cumsum(1), budget)
    spent[:, -1:] = budget
    sizes = np.diff(spent, prepend=0)
    used = spent - sizes < budget

    # Shuffle the used slots, so that the span that was cut may come anywhere.
    order = np.where(used, rng.random(used.shape), 1).argsort(1)
    sizes = np.take_along_axis(sizes, order, 1)

    # A span starts after a random number of unmasked words, and after the earlier spans. Unused slots sort last.
    unmasked = words[:, None] - budget
    unmasked_before = np.where(used, rng.integers(unmasked + 1, size=used.shape), words[:, None])
    masked_before = sizes.cumsum(1) - sizes
    first_word = np.sort(unmasked_before, 1) + masked_before
    return _Spans(example=used.nonzero()[0], first_word=first_word[used], size=sizes[used])
