"""The first guess at a dictionary, which needs no pair of sentences and no common script.

Two words translate each other if the words around them do. So a soft matching of the frequent words is used to compare
their contexts, the comparison gives a sharper matching, and so on. It starts from frequency and spelling.
"""

import numpy as np
import torch
from torch import Tensor

from mnmt.criss.lexical.lexicon import Entries
from mnmt.criss.lexical.words import Words, spelt_alike

_WORDS = 1000  # the most frequent of each language. The time grows with the cube
_NEAR = 2  # tokens: as far as order counts
_FAR = 8  # tokens: as far as a context reaches
_SHARPNESS = np.linspace(2, 4, 15).tolist()  # for each step, in logits for a standard deviation of the similarities
_FREQUENCY_COST = 0.35  # in logits, for the square of the log of two words' ratio of frequencies
_SPELLING_BONUS = 2.0  # in logits
_LOWEST_LOGIT = -30.0  # below a row's best. It keeps the products clear of denormal numbers, which are slow


def guess(x: Words, y: Words) -> Entries:
    """Pairs of frequent words, each with a weight between a half and 1."""
    size = min(_WORDS, len(x.stems), len(y.stems))
    x_contexts = _contexts(x, size)  # [3, size, size]
    y_contexts = _contexts(y, size)

    alike = torch.zeros(size, size, dtype=torch.float32)
    in_x, in_y = spelt_alike(x, y)
    frequent = (in_x < size) & (in_y < size)
    alike[in_x[frequent], in_y[frequent]] = _SPELLING_BONUS
    log_ratios = _log_frequencies(x, size)[:, None] - _log_frequencies(y, size)
    prior = alike - _FREQUENCY_COST * log_ratios.square()

    matching = _balanced(prior + 2 * alike)  # [size, size]. At first there is little but spelling to go by
    for sharpness in _SHARPNESS:
        similarity = (x_contexts @ matching @ y_contexts.mT).sum(0)
        similarity -= similarity.mean(0)  # so that no word is near to all
        similarity -= similarity.mean(1, keepdim=True)
        matching = _balanced(prior + sharpness * similarity / similarity.std(correction=0).clamp(min=1e-20))
    weights = matching.numpy()
    first, second = np.nonzero(weights > 0.5)
    return Entries(first, second, weights[first, second])


def _contexts(text: Words, size: int) -> Tensor:
    """[3, size, size]: how much each word is drawn to each other one: around it, just after it and just before it."""
    near = _counts(text, size, reach=_NEAR)
    far = _counts(text, size, reach=_FAR)
    contexts = torch.stack([_association(far + far.T), _association(near), _association(near.T)])
    contexts -= contexts.mean(1, keepdim=True)
    return contexts / contexts.square().sum((0, 2), keepdim=True).sqrt().clamp(min=1e-20)


def _counts(text: Words, size: int, *, reach: int) -> Tensor:
    """[size, size]: how often the column's word follows the row's, within `reach` tokens of one sentence."""
    counts = np.zeros(size * size, np.int64)
    for distance in range(1, reach + 1):
        left = text.tokens[:-distance]
        right = text.tokens[distance:]
        counted = (text.sentence[:-distance] == text.sentence[distance:]) & (left < size) & (right < size)
        counts += np.bincount(left[counted] * size + right[counted], minlength=size * size)
    return torch.from_numpy(counts).float().view(size, size)


def _association(counts: Tensor) -> Tensor:
    """Pointwise mutual information, drawn towards 0 where the counts are small."""
    expected = counts.sum(1, keepdim=True) * counts.sum(0) / counts.sum().clamp(min=1)
    return ((counts + 1) / (expected + 1)).log()


def _log_frequencies(text: Words, size: int) -> Tensor:
    logs = torch.from_numpy(text.frequencies[:size]).log()
    return logs - logs.mean()


def _balanced(logits: Tensor) -> Tensor:
    """Sinkhorn's scaling: each row sums to 1, and each column to about 1."""
    matching = (logits - logits.amax(1, keepdim=True)).clamp(min=_LOWEST_LOGIT).exp()
    for _ in range(3):
        matching /= matching.sum(0)
        matching /= matching.sum(1, keepdim=True)
    return matching
