"""Where a method can step in. The trainer calls each of these on every rank, and a method overrides those it needs."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

import numpy as np
from torch import Tensor

from mnmt.data.batching import Drawn, Position
from mnmt.data.prepared import PreparedData, Stream
from mnmt.decoding.translator import Translator
from mnmt.model.folder import Model
from mnmt.training.batch import Batch
from mnmt.training.examples import Example
from mnmt.training.stage import Stage
from mnmt.world import World

if TYPE_CHECKING:
    from mnmt.training.update import Updater


@dataclasses.dataclass(frozen=True)
class Setting:
    """What is known of a stage before it has a model."""

    stage: Stage
    folder: Path
    data: PreparedData
    text_folder: Path  # the recipe's data.folder
    streams: Sequence[Stream]  # that the stage trains on
    seed: int
    world: World


class Method:
    """Its constructor refuses what cannot work, before any stage trains. What takes time is left to `start`."""

    #: Whether every batch must have a single target language.
    batches_by_target: ClassVar[bool] = False

    def __init__(self, setting: Setting) -> None:
        self.setting = setting

    def attach(self, model: Model, updater: "Updater", translator: Translator) -> None:
        """Before anything below."""
        self.model = model
        self.updater = updater
        self.translator = translator

    def start(self) -> None:
        """Once, before the stage's first update and before its first after a restart."""

    def before_update(self, upcoming: Iterator[Drawn]) -> None:
        """`upcoming` has all ranks' batches from this update's first on, and costs nothing unless it is read."""

    def rewrite(self, examples: list[Example], position: Position, rng: np.random.Generator) -> list[Example]:
        """As many examples, in place of one batch's. The update is still divided by the true targets' tokens."""
        return examples

    def around_backward(self, batch: Batch) -> contextlib.AbstractContextManager[None]:
        """Within it, the batch's gradient is added to `updater.weights.gradient`. It must not wait for the device."""
        return contextlib.nullcontext()

    def state(self) -> dict[str, Tensor]:
        """What the checkpoint must hold, for a resumed run to equal an unbroken one. All ranks must have the same."""
        return {}

    def restore(self, state: Mapping[str, Tensor]) -> None:
        """From what `state` returned, or afresh from an empty one. It may come before `start`."""
