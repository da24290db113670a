"""mBART's noise: an example's sentences change places, and spans of its words become one mask each.

A whole batch is noised by a fixed number of array operations, so the cost does not show in an update.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from mnmt.data.prepared import Integers
from mnmt.data.vocabulary import EOS, Vocabulary
from mnmt.settings import Settings


class NoiseSettings(Settings):
    mask: float = Field(default=0.35, ge=0, le=1)  # the share of words
    span: float = Field(default=3.5, gt=0, le=1000)  # the mean of the spans' Poisson distribution, in words
    permute: bool = True


def add_noise(
    examples: Sequence[NDArray[Any]], settings: NoiseSettings, vocabulary: Vocabulary, rng: np.random.Generator
) -> list[Integers]:
    """Within an example, `</s>` separates the sentences. A span of no words adds a mask, so one may grow."""
    ends = np.fromiter(map(len, examples), np.int64).cumsum()
    tokens = np.insert(np.concatenate(examples, dtype=np.int64), ends, EOS)  # now every sentence ends in one
    ends += np.arange(1, len(ends) + 1)
    if settings.permute:
        sentence, example = np.cumsum(tokens == EOS) - (tokens == EOS), np.repeat(ends, np.diff(ends, prepend=0))
        tokens = tokens[np.argsort(example * len(tokens) + rng.permutation(sentence[-1] + 1)[sentence], kind="stable")]

    starts_word = (vocabulary.starts_word[tokens] | (np.roll(tokens, 1) == EOS)) & (tokens != EOS)
    word_places = np.append(np.flatnonzero(starts_word), len(tokens))
    word_ends = np.searchsorted(word_places, ends)
    counts = np.diff(word_ends, prepend=0)
    owner, first, size = _spans(counts, settings, rng)
    start, stop = (  # a span at an example's end stays in front of its last </s>
        np.minimum(word_places[(word_ends - counts)[owner] + word], ends[owner] - 1) for word in (first, first + size)
    )
    hidden = np.cumsum(np.bincount(start, minlength=len(tokens)) - np.bincount(stop, minlength=len(tokens))) > 0
    kept = np.insert(~hidden | (tokens == EOS), start, True)
    ends = kept.cumsum()[ends + np.searchsorted(start, ends) - 1].tolist()
    tokens = np.insert(tokens, start, vocabulary.mask)[kept]
    return [tokens[begin : end - 1] for begin, end in zip([0, *ends], ends, strict=False)]


def _spans(words: Integers, settings: NoiseSettings, rng: np.random.Generator) -> tuple[Integers, Integers, Integers]:
    """Each span's example, first word and size, in order. Spans never overlap, so the masked share is as asked."""
    budget = (settings.mask * words + rng.random(len(words))).astype(np.int64)[:, None]  # rounded without bias
    spent = np.minimum(rng.poisson(settings.span, (len(words), budget.max() + 4)).cumsum(1), budget)
    spent[:, -1:] = budget
    sizes = np.diff(spent, prepend=0)
    used = spent - sizes < budget  # the last one is cut to fit
    order = np.where(used, rng.random(used.shape), 1).argsort(1)  # and may come anywhere
    sizes = np.take_along_axis(sizes, order, 1)
    kept_before = np.where(used, rng.integers(words[:, None] - budget + 1, size=used.shape), words[:, None])
    first = np.sort(kept_before, 1) + sizes.cumsum(1) - sizes
    return used.nonzero()[0], first[used], sizes[used]
