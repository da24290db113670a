"""sacreBLEU's paired bootstrap, for one corpus or for the mean over several directions and seeds."""

import functools
import statistics
from collections.abc import Callable, Sequence

import numpy as np

from mnmt.data.metrics import CorpusScore

RESAMPLES = 1000  # both are sacreBLEU's defaults
SEED = 12345
LEVEL = 0.05


class PairedBootstrap:
    """Remembers each corpus's resampled scores, since a table asks for them many times."""

    def __init__(self) -> None:
        self._resampled: Callable[[CorpusScore], np.ndarray] = functools.cache(_resampled)

    def p_value(self, system: Sequence[CorpusScore], baseline: Sequence[CorpusScore]) -> float:
        """Of the difference between the two sides' mean scores. Both sides must cover the same directions.

        With one corpus on each side, this is the figure of `sacrebleu --paired-bs`.
        """
        difference = abs(_mean_score(system) - _mean_score(baseline))
        if difference < 1e-9:  # sacreBLEU gives two equal systems its least p-value
            return 1.0
        differences = np.abs(self._resampled_mean(system) - self._resampled_mean(baseline))
        as_large = np.count_nonzero(differences - differences.mean() > difference)
        return (int(as_large) + 1) / (RESAMPLES + 1)

    def _resampled_mean(self, corpora: Sequence[CorpusScore]) -> np.ndarray:
        return np.mean([self._resampled(corpus) for corpus in corpora], axis=0)


def _mean_score(corpora: Sequence[CorpusScore]) -> float:
    return statistics.fmean(corpus.score for corpus in corpora)


def _resampled(corpus: CorpusScore) -> np.ndarray:
    """[RESAMPLES] scores.

    Corpora of one size draw the same sentences. That pairs a system with its baseline, and keeps the directions of a
    multi-way set, which share their sentences, from counting as independent evidence.
    """
    generator = np.random.default_rng(SEED)
    sentences = len(corpus.counts)
    counts = corpus.counts.astype(np.float64)  # still exact, and the product is then BLAS's
    scores = []
    for _ in range(RESAMPLES):
        times_drawn = np.bincount(generator.integers(sentences, size=sentences), minlength=sentences)
        scores.append(corpus.of_sums(times_drawn @ counts))
    return np.array(scores)
