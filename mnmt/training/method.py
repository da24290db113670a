"""The one interface by which anything joins a stage. A method overrides only the hooks that it needs."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import ClassVar, Literal

import numpy as np
from torch import Tensor

from mnmt.data.batching import Drawn, Position
from mnmt.data.corpus import DataSettings
from mnmt.data.prepared import PreparedData, Stream
from mnmt.decoding.translator import Translator
from mnmt.model.folder import Model
from mnmt.model.transformer import ModelSettings
from mnmt.support.world import World
from mnmt.training.batch import Batch
from mnmt.training.examples import Example
from mnmt.training.passes import FIGURES, OutputLayer, Pass, Result, States
from mnmt.training.stage import Stage
from mnmt.training.update import Updater


@dataclasses.dataclass(frozen=True)
class StageInputs:
    """What is known of a stage before it has a model."""

    folder: Path  # the stage's own
    architecture: ModelSettings
    data: PreparedData
    text_folder: Path  # the recipe's data.folder
    streams: Sequence[Stream]  # that the stage trains on
    temperature: float  # with which they are drawn
    seed: int
    world: World


class Method:
    """The trainer calls the hooks in the order in which they stand here, on every rank."""

    class Keys(Stage):
        """A method that has settings declares them in a class of this name. A recipe gives them in a stage's table."""

    #: How a stage turns on the method in NAME.py: by `objective = "NAME"`, by a weight for NAME in its `terms`, or by
    #: giving a value to the key NAME, which the method's `Keys` must then have.
    chosen_by: ClassVar[Literal["objective", "terms", "key"]] = "key"
    #: Which of the stage's `alpha`, `stop_gradient` and `teacher` an objective reads. A recipe may not set the others.
    reads: ClassVar[tuple[str, ...]] = ()
    #: The names of the figures that an objective's `loss` gives the log.
    figures: ClassVar[tuple[str, ...]] = FIGURES
    #: Whether its gain is in the zero-shot directions. Supervised scores then do not choose the stage's model.
    is_for_zero_shot: ClassVar[bool] = True
    #: Whether every batch must have a single target language.
    batches_by_target: ClassVar[bool] = False
    #: For the estimate of memory: whether it translates, and how many vectors like the gradient it keeps.
    translates: ClassVar[bool] = False
    vectors: int = 0

    def __init__(self, stage: Stage) -> None:
        self.stage = stage

    # Before any stage trains

    def check(self, data: DataSettings, table: str) -> None:
        """As the recipe is read. It raises a ValueError that starts with `table`, such as stages.final."""

    def architecture(self, settings: ModelSettings, table: str) -> ModelSettings:
        """Of this stage, and of those that start from it."""
        return settings

    def prepare(self, inputs: StageInputs) -> None:
        """Refuses what cannot work on this data. What takes time is left to `start`."""
        self.inputs = inputs

    # Before the stage's updates

    def attach(self, model: Model, updater: Updater, translator: Translator) -> None:
        """`translator` has the model that is being trained. Use it within `with_current_weights`."""
        self.model = model
        self.updater = updater
        self.translator = translator

    def restore(self, state: Mapping[str, Tensor]) -> None:
        """From what `state` returned, or afresh from an empty one."""

    def start(self) -> None:
        """Once, before the stage's first update and before its first after a restart."""

    # In each update

    def before_update(self, upcoming: Iterator[Drawn]) -> None:
        """`upcoming` has all ranks' batches from this update's first on, and costs nothing unless it is read."""

    def rewrite(self, examples: list[Example], position: Position, rng: np.random.Generator) -> list[Example]:
        """As many examples, in place of one batch's. The update is still divided by the true targets' tokens."""
        return examples

    def passes(self) -> dict[str, Pass]:
        """Of an objective or a term: the passes that it needs, by the names under which it gets their states.

        An objective and its terms share these. So the pass that translates is called "translation", which every
        objective has, and one that reads the target as its own source "copy".
        """
        return {}

    def loss(self, states: Mapping[str, States], output: OutputLayer) -> Result:
        """Of an objective or a term, summed over the batch. A CUDA graph replays it: see passes.py."""
        raise NotImplementedError(f"{type(self).__name__} is chosen by `{self.chosen_by}`, so it needs a loss")

    def around_backward(self, batch: Batch) -> contextlib.AbstractContextManager[None]:
        """Within it, the batch's gradient is added to `updater.weights.gradient`. It must not wait for the device."""
        return contextlib.nullcontext()

    # At each checkpoint

    def state(self) -> dict[str, Tensor]:
        """What the checkpoint must hold, for a resumed run to equal an unbroken one. All ranks must have the same."""
        return {}
