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
    """Where a batch is in the endless sequence: its window, and its place in that window."""

    window: int = 0
    batch: int = 0


@dataclasses.dataclass(frozen=True)
class Selection:
    """A batch, before any token is read."""

    streams: Integers  # [rows]: each row's stream
    pairs: Integers  # [rows]: each row's pair within that stream
    target_tokens: int  # with each </s>


class Drawn(NamedTuple):
    """A batch of the endless sequence."""

    position: Position
    selection: Selection


def training_batches(
    streams: Sequence[Stream],
    batch_tokens: int,
    temperature: float,
    seed: int,
    start: Position,
    denoising: float = 0,
    by_target: bool = False,
) -> Iterator[Drawn]:
    """Batches without end, beginning with the one at `start`. With `by_target`, each has one target language."""
    shares = stream_shares(streams, temperature, denoising) * min(WINDOW, sum(map(len, streams)))
    window, skip = start
    while True:
        drawn = _draw_window(streams, shares, seed, window)
        rng = np.random.default_rng((seed, window))
        batches = _cut(streams, drawn, batch_tokens, rng, by_target)
        order = rng.permutation(len(batches))
        for place in range(len(batches))[skip:]:
            yield Drawn(Position(window, place), batches[order[place]])
        window += 1
        skip = 0


def validation_batches(streams: Sequence[Stream], batch_tokens: int) -> list[Selection]:
    """Every pair once, in batches that are the same at each call."""
    every_pair = [np.arange(len(stream)) for stream in streams]
    return _cut(streams, every_pair, batch_tokens, np.random.default_rng(0))


def stream_shares(streams: Sequence[Stream], temperature: float, denoising: float = 0) -> np.typing.NDArray[np.float64]:
    """A direction with n pairs is drawn in proportion to n^(1/temperature), and its streams by their sizes.

    Each stream's weight then multiplies its share. Monolingual streams share `denoising` in this way, and the others
    the rest.
    """
    sizes: collections.Counter[tuple[str, str]] = collections.Counter()
    for stream in streams:
        sizes[stream.source, stream.target] += len(stream)
    shares = np.array([len(s) * sizes[s.source, s.target] ** (1 / temperature - 1) for s in streams])
    weights = np.array([stream.weight for stream in streams])
    monolingual = _monolingual(streams)
    for task, share in ((monolingual, denoising), (~monolingual, 1 - denoising)):
        shares[task] *= weights[task] / weights[task].max(initial=0)  # at most 1, so that no weight overflows
        shares[task] = shares[task] / shares[task].sum() * share
    return shares


def cut_by_tokens(lengths: Integers, batch_tokens: int) -> Iterator[slice]:
    """Runs of the ascending `lengths` that fit `batch_tokens` when padded. One that is too long goes alone."""
    start = 0
    while start < len(lengths):
        ahead = lengths[start : start + batch_tokens // lengths[start]]
        padded_tokens = ahead * np.arange(1, len(ahead) + 1)  # of the run that ends at each row
        size = max(1, int(np.searchsorted(padded_tokens, batch_tokens, "right")))
        yield slice(start, start + size)
        start += size


def _cut(
    streams: Sequence[Stream],
    drawn: list[Integers],
    batch_tokens: int,
    rng: np.random.Generator,
    by_target: bool = False,
) -> list[Selection]:
    """Sorts the pairs `drawn` from each stream by length, and cuts them into batches."""
    owners = np.repeat(np.arange(len(streams)), [len(rows) for rows in drawn])  # each pair's stream
    pairs = np.concatenate(drawn)
    lengths = [stream.lengths(rows) for stream, rows in zip(streams, drawn, strict=True)]
    source, target = np.concatenate(lengths, axis=1)
    longer = np.maximum(source, target) + 2  # the tag and </s>; the copy's source is as long as the target
    order = np.lexsort((rng.random(len(pairs)), longer))  # ties at random, so that a batch mixes directions
    # A batch is of one task, since denoising has no second pass.
    tasks = [(isinstance(stream, TextStream), stream.target if by_target else "") for stream in streams]
    batches = []
    for kind in sorted(set(tasks)):
        is_of_kind = np.array([each == kind for each in tasks])  # [streams]
        task = order[is_of_kind[owners[order]]]
        for run in cut_by_tokens(longer[task], batch_tokens):
            rows = task[run]
            target_tokens = int(target[rows].sum()) + len(rows)
            batches.append(Selection(streams=owners[rows], pairs=pairs[rows], target_tokens=target_tokens))
    return batches


def _monolingual(streams: Sequence[Stream]) -> np.typing.NDArray[np.bool_]:
    return np.array([isinstance(stream, TextStream) for stream in streams])


def _draw_window(
    streams: Sequence[Stream], shares: np.typing.NDArray[np.float64], seed: int, window: int
) -> list[Integers]:
    """The pairs of each stream in one window. `shares` has the mean number of them, which need not be whole.

    Each stream is read on from where the last window left it, in a new order each time round.
    """
    drawn = []
    for number, (stream, share) in enumerate(zip(streams, shares, strict=True)):
        start = int(window * share + 1e-6)
        stop = int((window + 1) * share + 1e-6)
        drawn.append(_draw(start, stop, size=len(stream), seed=(seed, number)))
    return drawn


def _draw(start: int, stop: int, size: int, seed: tuple[int, int]) -> Integers:
    """Items `start` to `stop` of an endless sequence of shuffles of range(size)."""
    epochs, places = np.divmod(np.arange(start, stop), size)
    for epoch in np.unique(epochs):
        in_epoch = epochs == epoch
        places[in_epoch] = shuffled(places[in_epoch], size, (*seed, int(epoch)))
    return places


def shuffled(places: Integers, size: int, seed: Sequence[int]) -> Integers:
    """What a random permutation of range(size) holds at `places`, without storing it.

    A Feistel network permutes the next power of four; a value past `size` is sent through again until it lands inside.
    """
    bits = (size - 1).bit_length()
    half = np.uint64(max(1, (bits + 1) // 2))
    mask = (np.uint64(1) << half) - np.uint64(1)
    keys = np.random.default_rng(seed).integers(1 << 63, size=6, dtype=np.uint64)
    values = places.astype(np.uint64)
    pending = np.arange(len(places))
    while len(pending):
        left = values[pending] >> half
        right = values[pending] & mask
        for key in keys:
            mixed = (right + key) * np.uint64(0x9E3779B97F4A7C15)
            mixed = (mixed ^ (mixed >> np.uint64(29))) * np.uint64(0xBF58476D1CE4E5B9)
            left, right = right, left ^ ((mixed >> np.uint64(32)) & mask)
        values[pending] = (left << half) | right
        pending = pending[values[pending] >= size]
    return values.astype(np.int64)
