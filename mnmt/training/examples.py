"""The pairs of one batch, read from prepared data."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from mnmt.data.batching import Selection
from mnmt.data.noise import NoiseSettings, add_noise
from mnmt.data.prepared import Stream, TextStream
from mnmt.model.folder import Model


class Example(NamedTuple):
    source_tag: int
    target_tag: int
    x: Any  # the source's pieces, without a tag or </s>
    y: Any  # the target's

    def as_copy(self) -> "Example":
        """The target as its own source."""
        return Example(self.target_tag, self.target_tag, self.y, self.y)


def is_monolingual(streams: Sequence[Stream], selection: Selection) -> bool:
    """A batch is all monolingual or not at all."""
    return isinstance(streams[selection.streams[0]], TextStream)


def read_examples(
    streams: Sequence[Stream], selection: Selection, model: Model, noise: NoiseSettings, seed: int
) -> list[Example]:
    """A monolingual example's source is its target, with noise."""
    tag = model.vocabulary.tag
    owners = selection.streams.tolist()
    tags = {owner: (tag(streams[owner].source), tag(streams[owner].target)) for owner in set(owners)}
    pairs = [streams[owner].pair(i) for owner, i in zip(owners, selection.pairs.tolist(), strict=True)]
    if is_monolingual(streams, selection):
        noised = add_noise([y for _, y in pairs], noise, model.vocabulary, np.random.default_rng(seed))
        pairs = [(x[: model.card.max_length], y) for x, (_, y) in zip(noised, pairs, strict=True)]
    return [Example(*tags[owner], *pair) for owner, pair in zip(owners, pairs, strict=True)]
