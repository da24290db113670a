"""The probabilities of words' translations, from a guess or from the pairs that were mined."""

from typing import NamedTuple

import numpy as np

from mnmt.criss.lexical.words import Floats, Words, ranges, spelt_alike
from mnmt.data.alignment import model_1, token_links
from mnmt.data.prepared import Integers

_ITERATIONS = 3
_TENSION = 4.0  # how strongly an alignment is drawn to the diagonal
_MAX_LINKS = 10_000_000  # between tokens, which take about 0.8 GB. The pairs past them are not learnt from
_LEAST_PROBABILITY = 0.02


class Entries(NamedTuple):
    """A sparse matrix over the stems of two languages. All three are [entries]."""

    first: Integers
    second: Integers
    weights: Floats

    def transposed(self) -> "Entries":
        """The same, from the second language."""
        return Entries(self.second, self.first, self.weights)

    def rows(self, words: Integers) -> tuple[Integers, Integers]:
        """The places of these words' entries, end to end, and how many each word has. `first` must be sorted."""
        bounds = np.concatenate([[0], np.bincount(self.first, minlength=words.max() + 1).cumsum()])
        counts = bounds[words + 1] - bounds[words]
        return ranges(bounds[words], counts), counts


class Lexicon(NamedTuple):
    """Each is sorted by its first word, whose weights add up to 1 at most."""

    forward: Entries  # p(y's word | x's word)
    backward: Entries  # p(x's word | y's word)


def from_guess(x: Words, y: Words, guess: Entries) -> Lexicon:
    """The guess, and the words that are spelt alike."""
    return _lexicon(x, y, guess, discount=0)


def from_pairs(x: Words, y: Words, src: Integers, tgt: Integers) -> Lexicon:
    """Aligns sentence `src[i]` of x with sentence `tgt[i]` of y, by IBM model 1 both ways. The best come first."""
    affordable = (x.lengths[src] * y.lengths[tgt]).cumsum() <= _MAX_LINKS
    src = src[affordable]
    tgt = tgt[affordable]
    x_token, y_token = token_links(x.lengths[src], y.lengths[tgt])  # [links], counted within these pairs
    x_place = x.places(src)[x_token]
    y_place = y.places(tgt)[y_token]
    distinct, entry = np.unique(x.tokens[x_place] * len(y.stems) + y.tokens[y_place], return_inverse=True)
    first, second = np.divmod(distinct, len(y.stems))  # [entries]

    prior = np.exp(-_TENSION * abs(x.positions[x_place] - y.positions[y_place]))
    forward = model_1(entry, given=first, explained=y_token, prior=prior, iterations=_ITERATIONS)
    backward = model_1(entry, given=second, explained=x_token, prior=prior, iterations=_ITERATIONS)
    # One pair adds about 1 to a count at most. With that taken off, a wrong pair cannot vouch for itself.
    return _lexicon(x, y, Entries(first, second, (forward.counts + backward.counts) / 2), discount=1)


def _lexicon(x: Words, y: Words, counts: Entries, *, discount: float) -> Lexicon:
    """Words that are spelt alike count once more, which is all that a rare name or number has."""
    in_x, in_y = spelt_alike(x, y)
    ones = np.ones(len(in_x))
    codes = np.concatenate([counts.first, in_x]) * len(y.stems) + np.concatenate([counts.second, in_y])
    distinct, entry = np.unique(codes, return_inverse=True)
    first, second = np.divmod(distinct, len(y.stems))
    whole = np.bincount(entry, np.concatenate([counts.weights, ones]))
    discounted = np.bincount(entry, np.concatenate([np.maximum(counts.weights - discount, 0), ones]))

    def conditional(given: Integers, other: Integers) -> Entries:
        probabilities = discounted / np.bincount(given, whole)[given]
        kept = np.flatnonzero(probabilities >= _LEAST_PROBABILITY)
        kept = kept[np.argsort(given[kept], kind="stable")]
        return Entries(given[kept], other[kept], probabilities[kept].astype(np.float32))

    return Lexicon(forward=conditional(first, second), backward=conditional(second, first))
