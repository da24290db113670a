"""Derives a dictionary from pairs of sentences, by IBM model 1 (Brown et al., 1993) in both directions."""

import collections
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from mnmt.data.dictionary import Dictionary, word_pattern
from mnmt.data.prepared import Integers

_ITERATIONS = 5
_LONGEST = 40  # words. A pair's cost is the product of its lengths, and a long one says little about any word
_LEAST_COUNT = 2.0  # of the times that two words are expected to be aligned. Once may be chance
_LEAST_PROBABILITY = 0.1  # of each word, given the other


class _Side(NamedTuple):
    """The sentences of one language."""

    words: list[str]  # each distinct word in lower case, by its number
    spellings: list[str]  # how each is most often written
    tokens: Integers  # [tokens]: the words' numbers, end to end
    lengths: Integers  # [sentences]


def derive_dictionary(pairs: Iterable[tuple[str, str]]) -> Dictionary:
    """The words of the first language, each with those of the second that it is likely to be aligned with."""
    split = [(word_pattern().findall(x), word_pattern().findall(y)) for x, y in pairs]
    kept = [(x, y) for x, y in split if 0 < len(x) <= _LONGEST and 0 < len(y) <= _LONGEST]
    if not kept:
        return {}
    first = _numbered([x for x, _ in kept])
    second = _numbered([y for _, y in kept])

    # A link joins a token to one of the other sentence. An entry is a distinct pair of words that some link joins.
    first_token, second_token = token_links(first.lengths, second.lengths)  # [links]
    codes = first.tokens[first_token] * len(second.words) + second.tokens[second_token]
    distinct, entry = np.unique(codes, return_inverse=True)  # [entries], [links]
    first_word, second_word = np.divmod(distinct, len(second.words))  # [entries]

    forward = model_1(entry, given=first_word, explained=second_token)
    backward = model_1(entry, given=second_word, explained=first_token)
    is_likely = np.minimum(forward.probabilities, backward.probabilities) >= _LEAST_PROBABILITY
    is_frequent = np.minimum(forward.counts, backward.counts) >= _LEAST_COUNT
    entries: Dictionary = {}
    for i in np.flatnonzero(is_likely & is_frequent):
        entries.setdefault(first.words[first_word[i]], []).append(second.spellings[second_word[i]])
    return entries


def _numbered(sentences: Sequence[list[str]]) -> _Side:
    written = collections.Counter(word for sentence in sentences for word in sentence)
    spellings: dict[str, str] = {}
    for word, _ in written.most_common():
        spellings.setdefault(word.lower(), word)
    numbers = {word: number for number, word in enumerate(spellings)}
    return _Side(
        words=list(spellings),
        spellings=list(spellings.values()),
        tokens=np.array([numbers[word.lower()] for sentence in sentences for word in sentence], np.int64),
        lengths=np.array(list(map(len, sentences)), np.int64),
    )


def token_links(first_lengths: Integers, second_lengths: Integers) -> tuple[Integers, Integers]:
    """For every two tokens of a pair, one from each sentence, their places in their sides' `tokens`."""
    sizes = first_lengths * second_lengths  # [pairs]
    pair = np.repeat(np.arange(len(sizes)), sizes)  # [links]
    within = np.arange(len(pair)) - (sizes.cumsum() - sizes)[pair]
    row, column = np.divmod(within, second_lengths[pair])
    first_starts = first_lengths.cumsum() - first_lengths
    second_starts = second_lengths.cumsum() - second_lengths
    return first_starts[pair] + row, second_starts[pair] + column


class Table(NamedTuple):
    """Both are [entries]."""

    probabilities: NDArray[np.float64]  # of the entry's other word, given one
    counts: NDArray[np.float64]  # how often the two are expected to be aligned


def model_1(
    entry: Integers,
    *,
    given: Integers,
    explained: Integers,
    prior: NDArray[np.floating] | float = 1.0,
    iterations: int = _ITERATIONS,
) -> Table:
    """By EM. `given` is each entry's word on one side, `explained` each link's token on the other.

    `prior` weighs each link, whatever its words.
    """
    probabilities = np.ones(len(given))
    counts = np.zeros(len(given))
    for _ in range(iterations):
        weights = probabilities[entry] * prior  # [links]
        posterior = weights / np.bincount(explained, weights)[explained]
        counts = np.bincount(entry, posterior).astype(np.float64)
        probabilities = counts / np.bincount(given, counts)[given]
    return Table(probabilities, counts)
