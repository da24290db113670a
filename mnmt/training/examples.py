"""The pairs of one batch, read from prepared data."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from mnmt.data.batching import Selection
from mnmt.data.noise import NoiseSettings, add_noise
from mnmt.data.prepared import Stream, TextStream
from mnmt.data.vocabulary import Vocabulary
from mnmt.model.folder import Model


class Example(NamedTuple):
    """One pair, with the tags of its two languages."""

    source_tag: int
    target_tag: int
    x: Any  # the source's pieces, without a tag or </s>
    y: Any  # the target's
    seed: int = 0  # for a pass that draws random numbers. It is the same in all passes
    drawn: "Example | None" = None  # the pair as the corpus has it, if a method has rewritten it

    @property
    def is_monolingual(self) -> bool:
        """Whether its source is its target, or will be once it has noise."""
        return self.source_tag == self.target_tag

    def as_copy(self) -> "Example":
        """The target as its own source."""
        return self._replace(source_tag=self.target_tag, x=self.y)

    def as_drawn(self) -> "Example":
        """As the corpus has it."""
        return self.drawn or self

    def with_source(self, x: Any, source_tag: int) -> "Example":
        """With a source that a method has made."""
        return self._replace(source_tag=source_tag, x=x, drawn=self.as_drawn())

    def with_target(self, y: Any, target_tag: int) -> "Example":
        """With a target that a method has made."""
        return self._replace(target_tag=target_tag, y=y, drawn=self.as_drawn())


def is_monolingual(streams: Sequence[Stream], selection: Selection) -> bool:
    """A batch is all monolingual or not at all."""
    return isinstance(streams[selection.streams[0]], TextStream)


def read_examples(
    streams: Sequence[Stream], selection: Selection, model: Model, noise: NoiseSettings, seed: int
) -> list[Example]:
    """A monolingual example's source is its target, with noise."""
    examples = read_pairs(streams, selection, model.vocabulary, seed)
    return with_noise(examples, model, noise, seed) if is_monolingual(streams, selection) else examples


def read_pairs(streams: Sequence[Stream], selection: Selection, vocabulary: Vocabulary, seed: int = 0) -> list[Example]:
    """As the corpus has them. A monolingual example's source is its target."""
    owners = selection.streams.tolist()  # each row's stream
    source_tags = {owner: vocabulary.source_tag(streams[owner].source) for owner in set(owners)}
    target_tags = {owner: vocabulary.tag(streams[owner].target) for owner in set(owners)}
    examples = []
    for row, (owner, index) in enumerate(zip(owners, selection.pairs.tolist(), strict=True)):
        x, y = streams[owner].pair(index)
        examples.append(Example(source_tags[owner], target_tags[owner], x, y, seed=seed << 32 | row))
    return examples


def with_noise(examples: Sequence[Example], model: Model, noise: NoiseSettings, seed: int) -> list[Example]:
    """Of a monolingual batch. An example that has been given a source in another language stays as it is."""
    rows = [row for row, example in enumerate(examples) if example.is_monolingual]
    result = list(examples)
    if rows:
        noised = add_noise([examples[row].x for row in rows], noise, model.vocabulary, np.random.default_rng(seed))
        for row, x in zip(rows, noised, strict=True):
            result[row] = examples[row]._replace(x=x[: model.card.max_length])
    return result
