"""How well the two sentences of a pair explain each other's words."""

import numpy as np

from mnmt.criss.lexical.lexicon import Entries, Lexicon
from mnmt.criss.lexical.words import Floats, Words
from mnmt.data.prepared import Integers

_UNEXPLAINED = 0.2  # the share of a translation's words that are taken to come from nowhere
_TENSION = 3.0  # how fast a word loses by standing elsewhere in its sentence than its translation
_USUAL_SHIFT = 0.2  # of a sentence's length: a word that has moved so far neither loses nor gains
_BLOCK = 128  # sentences whose translations are spread over the other language's stems at one time


def similarities(x: Words, y: Words, lexicon: Lexicon, src: Integers, tgt: Integers) -> Floats:
    """For sentence `src[i]` of x and `tgt[i]` of y. It is 0 if no word is explained, and falls with uneven lengths."""
    forward = _explained(x, y, lexicon.forward, src, tgt)
    backward = _explained(y, x, lexicon.backward, tgt, src)
    usual_ratio = x.lengths.mean() / y.lengths.mean()
    unevenness = np.log(x.lengths[src] / y.lengths[tgt] / usual_ratio)
    return (forward + backward) / 2 * np.exp(-(unevenness**2))


def _explained(x: Words, y: Words, table: Entries, src: Integers, tgt: Integers) -> Floats:
    """The mean, over the words w of y's sentence, of log(1 + odds · p(w | x's sentence) / p(w))."""
    odds = (1 - _UNEXPLAINED) / _UNEXPLAINED
    width = len(y.stems)
    mass = np.zeros(_BLOCK * width, np.float32)  # p(w | sentence), for each sentence of a block and each stem
    moment = np.zeros_like(mass)  # the same, times the position of the words that w would come from
    order = np.argsort(src, kind="stable")
    sorted_src = src[order]
    result = np.zeros(len(src))
    for start in range(0, len(x.lengths), _BLOCK):
        places = x.places(np.arange(start, min(start + _BLOCK, len(x.lengths))))
        entries, counts = table.rows(x.tokens[places])
        places = np.repeat(places, counts)  # [entries]
        filled = (x.sentence[places] - start) * width + table.second[entries]
        shares = (table.weights[entries] / x.lengths[x.sentence[places]]).astype(np.float32)
        np.add.at(mass, filled, shares)
        np.add.at(moment, filled, shares * x.positions[places])

        low, high = np.searchsorted(sorted_src, (start, start + _BLOCK))
        pairs = order[low:high]
        lengths = y.lengths[tgt[pairs]]
        pair = np.repeat(np.arange(len(pairs)), lengths)  # [tokens of y in these pairs]
        places = y.places(tgt[pairs])
        words = y.tokens[places]
        cells = (src[pairs] - start)[pair] * width + words
        probabilities = mass[cells]
        shifts = abs(moment[cells] / (probabilities + 1e-9) - y.positions[places])
        ratios = probabilities * np.exp(_TENSION * (_USUAL_SHIFT - shifts)) / y.frequencies[words]
        result[pairs] = np.bincount(pair, np.log1p(odds * ratios)) / lengths

        mass[filled] = 0
        moment[filled] = 0
    return result
