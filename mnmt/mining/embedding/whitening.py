"""Takes out of a language's embeddings what sets that language apart.

A weak encoder shifts each language by an offset of its own, and spends most of its variance on a few directions. So
the mean is removed, and each principal direction is divided by the fourth root of its variance. That is half-way to
full whitening, which lifts noise to the level of meaning and mines worse than no scaling at all.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from mnmt.mining.embedding.encoders import Encoder
from mnmt.support.errors import MnmtError

_POWER = 0.25
_FLOOR = 1e-3  # of the mean variance; a layer norm leaves one direction with none


def whitened(encoder: Encoder, lines: Sequence[str]) -> Encoder:
    """The statistics come from an even sample of these lines, which are in the encoder's language."""
    if len(lines) < 2:
        raise MnmtError(f"whitening needs two or more sentences, and a text has {len(lines)}")
    count = min(len(lines), max(4096, 16 * encoder.dim))
    places = np.linspace(0, len(lines), count, endpoint=False, dtype=int)
    sample = encoder.encode([lines[i] for i in places]).astype(np.float64)  # [count, dim]
    mean = sample.mean(0)
    variances, directions = np.linalg.eigh(np.cov(sample, rowvar=False))  # a direction is a column
    scales = (variances + _FLOOR * variances.mean() + 1e-30) ** -_POWER
    matrix = (directions * scales) @ directions.T  # [dim, dim]

    def embed_and_whiten(*arguments: Any) -> np.ndarray:
        centred = encoder.function(*arguments) - mean
        return (centred @ matrix).astype(np.float32)

    return dataclasses.replace(encoder, function=embed_and_whiten)
