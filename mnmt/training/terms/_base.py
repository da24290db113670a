"""What a term asks for and returns. The rules of `objectives/_base.py` hold for it too."""

import abc
from collections.abc import Mapping
from typing import TYPE_CHECKING

from torch import Tensor

from mnmt.training.examples import Example
from mnmt.training.objectives._base import OutputLayer, Pass, States

if TYPE_CHECKING:
    from mnmt.training.stage import Stage


class Term(abc.ABC):
    """A part of the loss. Every objective has a pass called "translation", whose states a term may use."""

    def __init__(self, stage: "Stage") -> None:
        self.stage = stage

    def passes(self) -> dict[str, Pass]:
        """The passes that it needs beside that one. Most terms compare the source's encoding with the target's."""
        return {"copy": Pass(read=Example.as_copy, decodes=False)}

    @abc.abstractmethod
    def __call__(self, states: Mapping[str, States], output: OutputLayer) -> Tensor:
        """Its sum over the batch, before its weight."""
