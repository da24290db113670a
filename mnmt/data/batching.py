"""Which pairs go into which batch.

Training reads an endless sequence of *windows*, each sorted by length, cut into batches and shuffled. A window is a
function of the seed and its number alone, so resuming needs two integers and memory does not grow with the corpus.
"""

import collections
import dataclasses
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from mnmt.data.prepared import Integers, Stream, TextStream

WINDOW = 1 << 17  # pairs


class Position(NamedTuple):
    window: int = 0
    batch: int = 0


@dataclasses.dataclass(frozen=True)
class Selection:
    """A batch, before any token is read."""

    streams: Integers
    pairs: Integers
    target_tokens: int  # with each </s>


def training_batches(
    streams: Sequence[Stream], batch_tokens: int, temperature: float, seed: int, start: Position, denoising: float = 0
) -> Iterator[tuple[Position, Selection]]:
    shares = stream_shares(streams, temperature, denoising) * min(WINDOW, sum(map(len, streams)))
    window, skip = start
    while True:
        # Each stream is read on from where the last window left it, in a new order each time round.
        drawn = [
            _draw(int(window * share + 1e-6), int((window + 1) * share + 1e-6), len(stream), (seed, i))
            for i, (stream, share) in enumerate(zip(streams, shares, strict=True))
        ]
        rng = np.random.default_rng((seed, window))
        batches = _cut(streams, drawn, batch_tokens, rng)
        for place, chosen in list(enumerate(rng.permutation(len(batches))))[skip:]:
            yield Position(window, place), batches[chosen]
        window, skip = window + 1, 0


def validation_batches(streams: Sequence[Stream], batch_tokens: int) -> list[Selection]:
    return _cut(streams, [np.arange(len(stream)) for stream in streams], batch_tokens, np.random.default_rng(0))


def stream_shares(streams: Sequence[Stream], temperature: float, denoising: float = 0) -> np.typing.NDArray[np.float64]:
    """A direction with n pairs is drawn in proportion to n^(1/temperature), and its streams by their sizes.

    Monolingual streams share `denoising` in the same way, and the others the rest.
    """
    sizes: collections.Counter[tuple[str, str]] = collections.Counter()
    for stream in streams:
        sizes[stream.source, stream.target] += len(stream)
    shares = np.array([len(s) * sizes[s.source, s.target] ** (1 / temperature - 1) for s in streams])
    monolingual = _monolingual(streams)
    for task, share in ((monolingual, denoising), (~monolingual, 1 - denoising)):
        shares[task] = shares[task] / shares[task].sum() * share
    return shares


def cut_by_tokens(lengths: Integers, batch_tokens: int) -> Iterator[slice]:
    """Runs of the ascending `lengths` that fit `batch_tokens` when padded. One that is too long goes alone."""
    start = 0
    while start < len(lengths):
        ahead = lengths[start : start + batch_tokens // lengths[start]]
        size = max(1, int(np.searchsorted(ahead * np.arange(1, len(ahead) + 1), batch_tokens, "right")))
        yield slice(start, start + size)
        start += size


def _cut(
    streams: Sequence[Stream], drawn: list[Integers], batch_tokens: int, rng: np.random.Generator
) -> list[Selection]:
    owners, pairs = np.repeat(np.arange(len(streams)), list(map(len, drawn))), np.concatenate(drawn)
    source, target = np.concatenate([stream.lengths(rows) for stream, rows in zip(streams, drawn, strict=True)], axis=1)
    longer = np.maximum(source, target) + 2  # the tag and </s>; the copy's source is as long as the target
    order = np.lexsort((rng.random(len(pairs)), longer))  # ties at random, so that a batch mixes directions
    monolingual = _monolingual(streams)[owners[order]]
    tasks = order[~monolingual], order[monolingual]  # a batch is of one task, since denoising has no second pass
    runs = (task[run] for task in tasks for run in cut_by_tokens(longer[task], batch_tokens))
    return [Selection(owners[rows], pairs[rows], int(target[rows].sum()) + len(rows)) for rows in runs]


def _monolingual(streams: Sequence[Stream]) -> np.typing.NDArray[np.bool_]:
    return np.array([isinstance(stream, TextStream) for stream in streams])


def _draw(start: int, stop: int, size: int, seed: tuple[int, int]) -> Integers:
    """Items `start` to `stop` of an endless sequence of shuffles of range(size)."""
    epochs, places = np.divmod(np.arange(start, stop), size)
    for epoch in np.unique(epochs):
        places[epochs == epoch] = shuffled(places[epochs == epoch], size, (*seed, int(epoch)))
    return places


def shuffled(places: Integers, size: int, seed: Sequence[int]) -> Integers:
    """What a random permutation of range(size) holds at `places`, without storing it.

    A Feistel network permutes the next power of four; a value past `size` is sent through again until it lands inside.
    """
    half = np.uint64(max(1, ((size - 1).bit_length() + 1) // 2))
    mask = (np.uint64(1) << half) - np.uint64(1)
    keys = np.random.default_rng(seed).integers(1 << 63, size=6, dtype=np.uint64)
    values, pending = places.astype(np.uint64), np.arange(len(places))
    while len(pending):
        left, right = values[pending] >> half, values[pending] & mask
        for key in keys:
            mixed = (right + key) * np.uint64(0x9E3779B97F4A7C15)
            mixed = (mixed ^ (mixed >> np.uint64(29))) * np.uint64(0xBF58476D1CE4E5B9)
            left, right = right, left ^ ((mixed >> np.uint64(32)) & mask)
        values[pending] = (left << half) | right
        pending = pending[values[pending] >= size]
    return values.astype(np.int64)
