"""From examples to tensors of a fixed shape, for the passes that an objective asks for."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from mnmt.data.vocabulary import EOS
from mnmt.model.packing import Packed, pack
from mnmt.model.tags import Scheme, decoder_prefix, tagged_source
from mnmt.training.examples import Example
from mnmt.training.passes import IGNORED, Objective, Pass
from mnmt.training.shapes import Shape

_SHORTEST_SOURCE = 2  # tokens. It bounds the sentences of a shape


class JointPasses(NamedTuple):
    """Passes that differ only in what they read, and so go through the network together."""

    passes: dict[str, Pass]
    source: Packed
    previous: Packed | None  # the decoder's prefix and y. None if they do not decode
    target: Tensor  # what each row of `previous` is to predict
    source_rows: tuple[int, ...]  # of each pass
    target_rows: tuple[int, ...]


class Batch(NamedTuple):
    """One micro-batch. All but its tensors follows from the objective and the shape, so those two key its graph."""

    objective: Objective
    shape: Shape
    joint_passes: tuple[JointPasses, ...]
    tokens: Tensor  # its target tokens, in float64
    share: Tensor  # what its loss is multiplied by: 1 / the target tokens of the whole update
    target_tag: int  # of its first pair. It is for the host alone, as a graph would freeze it


@dataclasses.dataclass(frozen=True)
class _Text:
    """What one pass reads."""

    sources: list[Any]
    previous: list[Any]  # empty if it does not decode


def _read(examples: Sequence[Example], one_pass: Pass, scheme: Scheme) -> _Text:
    text = _Text(sources=[], previous=[])
    for example in map(one_pass.read, examples):
        source = tagged_source(scheme, example.x, example.source_tag, example.target_tag)
        if len(source) < _SHORTEST_SOURCE:  # no pieces, and no tag, as for a language model from a bilingual Marian
            source = np.full(_SHORTEST_SOURCE, EOS)
        text.sources.append(source)
        if one_pass.decodes:
            text.previous.append(np.concatenate((decoder_prefix(scheme, example.target_tag), example.y)))
    return text


class BatchText:
    """The sentences that an objective's passes read, before they are given a shape."""

    def __init__(self, examples: Sequence[Example], objective: Objective, scheme: Scheme) -> None:
        self.objective = objective
        self.passes = objective.passes
        self.sentences = len(examples)
        self.target_tag = examples[0].as_drawn().target_tag
        self.tokens = sum(len(example.as_drawn().y) + 1 for example in examples)  # to predict, with each </s>
        self.prefix_length = len(decoder_prefix(scheme, 0))
        self.texts = [_read(examples, each, scheme) for each in self.passes.values()]

    def least_shape(self, longest_unpadded: int) -> Shape:
        """The smallest shape that holds them. It is for torch's attention if a sentence is over `longest_unpadded`."""
        shape = Shape(
            sources=tuple(sum(map(len, text.sources)) for text in self.texts),
            targets=tuple(sum(map(len, text.previous)) for text in self.texts),
        )
        longest = max(max(map(len, text.sources + text.previous)) for text in self.texts)
        if longest <= longest_unpadded:
            return shape
        return shape._replace(sentences=self.sentences + 1, length=longest)  # one more, to hold the filler

    def batch(self, shape: Shape, normalizer: float, dropout: np.random.Generator | None = None) -> Batch:
        """The tensors, on the CPU. `normalizer` is the target tokens of the whole update."""
        alike: dict[tuple[bool, ...], list[int]] = {}  # the passes' numbers
        for number, each in enumerate(self.passes.values()):
            alike.setdefault(each.kind, []).append(number)
        return Batch(
            objective=self.objective,
            shape=shape,
            joint_passes=tuple(self._joined(numbers, shape, dropout) for numbers in alike.values()),
            tokens=torch.from_numpy(np.array(self.tokens, np.float64)),
            share=torch.from_numpy(np.array(1 / normalizer, np.float32)),
            target_tag=self.target_tag,
        )

    def _joined(self, numbers: list[int], shape: Shape, dropout: np.random.Generator | None) -> JointPasses:
        all_names = list(self.passes)
        names = tuple(all_names[number] for number in numbers)
        texts = [self.texts[number] for number in numbers]
        source_rows = tuple(shape.sources[number] for number in numbers)
        target_rows = tuple(shape.targets[number] for number in numbers)
        sentences = shape.sentences or min(shape.sources) // _SHORTEST_SOURCE

        def packed(groups: list[list[Any]], rows: tuple[int, ...]) -> Packed:
            return pack(groups, rows=rows, sentences=sentences, padded_length=shape.length, dropout=dropout)

        kind = self.passes[names[0]]
        source = packed([text.sources for text in texts], source_rows)
        previous = packed([text.previous for text in texts], target_rows) if kind.decodes else None
        return JointPasses(
            passes={name: self.passes[name] for name in names},
            source=source,
            previous=previous,
            target=self._targets(previous),
            source_rows=source_rows,
            target_rows=target_rows,
        )

    def _targets(self, previous: Packed | None) -> Tensor:
        """Each row predicts the next row's token, and a sentence's last predicts </s>."""
        if previous is None:
            return torch.from_numpy(np.zeros(0, np.int64))
        owners = previous.sentences.owners.numpy()
        is_last = owners != np.append(owners[1:], -1)
        targets = np.where(is_last, EOS, np.roll(previous.tokens.numpy(), -1))
        is_filler = owners < 0
        is_given = previous.positions.numpy() < self.prefix_length - 1  # the next token is the prefix's too
        return torch.from_numpy(np.where(is_filler | is_given, IGNORED, targets))
