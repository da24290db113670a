"""The few fixed shapes that a stage's batches are filled up to.

A CUDA graph is of one shape, and oneDNN compiles each shape that it meets. The batches stay as they were cut, and
filler rows make up the difference. The shapes are fitted to a sample of the stage's own batches.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

PLANNED = 5  # shapes for each objective, beside those for batches that fit none
_SLOT_COST = 1 / 8  # a padded slot only passes through attention, where a row passes through the whole layer


class Shape(NamedTuple):
    """The sizes of a batch's tensors. A row is one token, or filler."""

    sources: tuple[int, ...]  # the encoder's rows, for each pass
    targets: tuple[int, ...]  # the decoder's
    # For torch's attention, each pass is padded to this many sentences of this length. Both are 0 for mnmt's kernels.
    sentences: int = 0
    length: int = 0

    @property
    def rows(self) -> int:
        """Of all passes, on both sides."""
        return sum(self.sources) + sum(self.targets)

    @property
    def cost(self) -> float:
        """The work that it takes, where a row counts 1."""
        sides = len(self.sources) + len(self.targets)
        return self.rows + _SLOT_COST * sides * self.sentences * self.length

    @property
    def sizes(self) -> tuple[int, ...]:
        """Every size, to compare one by one with another shape's."""
        return *self.sources, *self.targets, self.sentences, self.length


class Shapes:
    """A batch's shape depends on the sample and on that batch alone, so a resumed run makes the same choices."""

    def __init__(self, sample: Sequence[Shape], batch_tokens: int) -> None:
        self.batch_tokens = batch_tokens
        self.planned = sorted(self._plan(sample), key=lambda shape: shape.cost)

    def fit(self, batch: Shape) -> Shape:
        """The cheapest planned shape that holds the batch, or else a coarse one."""
        for shape, holds in zip(self.planned, _holds(self.planned, [batch]), strict=True):
            if holds.all():
                return shape
        return self._coarse(batch)

    def _plan(self, sample: Sequence[Shape]) -> list[Shape]:
        """Greedily: each next shape is the one that saves the sample the most work."""
        if not sample:
            return []
        candidates = sorted(set(map(self._fine, sample)))
        own_costs = np.array([shape.cost for shape in candidates])
        costs = np.where(_holds(candidates, sample), own_costs[:, None], np.inf)  # [candidates, sample]
        current = np.array([self._coarse(batch).cost for batch in sample])  # [sample]: with the plan so far
        planned = []
        for _ in range(PLANNED):
            savings = np.maximum(current - costs, 0).sum(1)
            best = int(savings.argmax())
            if savings[best] > 0:
                planned.append(candidates[best])
                current = np.minimum(current, costs[best])
        return planned

    def _fine(self, batch: Shape) -> Shape:
        """Rounded up a little, to sizes that suit tensor cores."""
        unit = 8 * max(1, self.batch_tokens // 512)
        fitting = self.batch_tokens // max(1, batch.length)  # sentences. A few long ones must not be padded to 8
        return Shape(
            sources=tuple(round_up(rows, unit) for rows in batch.sources),
            targets=tuple(round_up(rows, unit) for rows in batch.targets),
            sentences=round_up(batch.sentences, 8 if fitting >= 8 else 1),
            length=round_up(batch.length, 8),
        )

    def _coarse(self, batch: Shape) -> Shape:
        """One of a short ladder of shapes, on which every batch has a place. Nearly all have `batch_tokens` rows."""
        rows = coarse_rows(max(*batch.sources, *batch.targets), self.batch_tokens)
        targets = tuple(rows if own else 0 for own in batch.targets)  # a pass that does not decode has none
        shape = Shape(sources=(rows,) * len(batch.sources), targets=targets)
        if not batch.length:
            return shape
        length = max(16, 1 << (batch.length - 1).bit_length())  # a power of two
        # The batch was cut as if padded to over half this length, so one unit nearly always holds its sentences.
        unit = 2 * rows // length + 1
        return shape._replace(sentences=round_up(batch.sentences, unit), length=length)


def coarse_rows(tokens: int, batch_tokens: int) -> int:
    """The rows of the coarse shape that holds this many tokens."""
    doublings = math.ceil(math.log2(tokens / batch_tokens))  # below 0 for a small batch
    return math.ceil(batch_tokens * 2.0**doublings)


def _holds(shapes: Sequence[Shape], batches: Sequence[Shape]) -> np.typing.NDArray[np.bool_]:
    """Whether each shape holds each batch, as [shapes, batches].

    A batch for mnmt's attention is not given a shape for torch's.
    """
    needs = np.array([batch.sizes for batch in batches])[None]
    rooms = np.array([shape.sizes for shape in shapes]).reshape(len(shapes), 1, needs.shape[2])
    is_large_enough = needs <= rooms  # [shapes, batches, sizes]
    is_same_kind = (needs > 0) == (rooms > 0)
    return (is_large_enough & is_same_kind).all(2)


def round_up(count: int, unit: int) -> int:
    """The least multiple of `unit` that is `count` or more."""
    return (count + unit - 1) // unit * unit
