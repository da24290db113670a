"""Cuts the weights' vector into buckets, and each bucket into the parts that the ranks step.

A bucket is what one exchange carries. Its parts are equal, and each holds whole matrices where Muon has them.
"""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from mnmt.training.weights import ALIGNMENT, Weights

_BUCKET = 2**23  # elements. It also bounds Muon's working memory
_FORWARD = ("embedding", "encoder_input", "encoder", "encoder_norm", "decoder_input", "decoder", "decoder_norm")


class Bucket(NamedTuple):
    """A stretch of the vector."""

    span: range
    owners: range  # all the ranks, or one, for what is left over from even parts
    matrix: tuple[int, int] | None  # the shape of its matrices, if it is Muon's

    @property
    def whole(self) -> slice:
        """Its place in the vector."""
        return slice(self.span.start, self.span.stop)

    def part(self, rank: int) -> slice:
        """Likewise, of the part that one of its owners steps."""
        size = len(self.span) // len(self.owners)
        start = self.span.start + self.owners.index(rank) * size
        return slice(start, start + size)


def buckets(weights: Weights, ranks: int) -> dict[Bucket, frozenset[str]]:
    """Each with the parameters that reach into it, and in the order in which a backward completes them."""
    spans = weights.spans()
    order = {name: place for place, (name, _) in enumerate(weights.network.named_parameters())}

    def depth(name: str) -> tuple[int, int]:
        module = name.partition(".")[0]
        return _FORWARD.index(module) if module in _FORWARD else len(_FORWARD), order[name]

    names = {
        bucket: frozenset(name for name, span in spans.items() if _overlap(span, bucket.span))
        for bucket in _cut(weights, ranks)
    }
    return dict(sorted(names.items(), key=lambda item: min(map(depth, item[1]), default=(0, 0)), reverse=True))


def _overlap(a: range, b: range) -> bool:
    return a.start < b.stop and b.start < a.stop


def _cut(weights: Weights, ranks: int) -> Iterator[Bucket]:
    turns = (range(rank, rank + 1) for rank in itertools.cycle(range(ranks)))
    regions = [*weights.stack_sizes.items(), (None, len(weights.values) - weights.stacked_size)]
    start = 0
    for matrix, size in regions:
        unit = matrix[0] * matrix[1] if matrix else ALIGNMENT
        one_for_each = ranks * unit
        step = one_for_each * max(1, _BUCKET // one_for_each)
        stop = start + size
        even_stop = stop - size % one_for_each
        for first in range(start, even_stop, step):
            yield Bucket(range(first, min(first + step, even_stop)), range(ranks), matrix)
        for first in range(even_stop, stop, unit):
            yield Bucket(range(first, min(first + unit, stop)), next(turns), matrix)
        start = stop
