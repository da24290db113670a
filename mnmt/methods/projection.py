"""TGP (Yang et al., 2021): a batch's gradient may not point against the held-out gradient of its target language.

With g the micro-batch's gradient and o the held-out one at unit length, the update gets g − min(g·o, 0)·o.
"""

import contextlib
from collections.abc import Iterator, Mapping, Sequence

import torch
from pydantic import PositiveInt
from torch import Tensor

from mnmt.data.batching import Drawn, validation_batches
from mnmt.data.corpus import DataSettings, Name
from mnmt.data.prepared import Stream
from mnmt.support.devices import to_device
from mnmt.support.settings import Settings
from mnmt.training import objectives
from mnmt.training.batch import Batch, BatchText
from mnmt.training.examples import read_pairs
from mnmt.training.forward import forward
from mnmt.training.memory import explaining_memory
from mnmt.training.method import Method, StageInputs
from mnmt.training.stage import Stage
from mnmt.training.startup import SAFE_SCALE, longest_unpadded
from mnmt.training.weights import BLOCK

_UPDATES_LEFT = "updates_left"
_AT_ONCE = 2**13  # blocks


class Table(Settings):
    """The held-out pairs whose gradient no training gradient may point against."""

    corpus: Name
    """The name of the held-out corpus in `data.valid`"""
    renew_every: PositiveInt = 200
    """The updates between two held-out gradients"""


class Projection(Method):
    """It keeps a float32 vector of the model's size for each target language of the held-out pairs."""

    class Keys(Stage):
        projection: Table | None = None

    stage: Keys
    batches_by_target = True

    @property
    def settings(self) -> Table:
        assert self.stage.projection is not None
        return self.stage.projection

    def check(self, data: DataSettings, table: str) -> None:
        held_out = self.settings.corpus
        names = {corpus.name for corpus in data.valid}
        if held_out not in names:
            raise ValueError(f"{table}.projection.corpus = {held_out!r} is not the name of a corpus in data.valid")
        if held_out in self.stage.corpora or names.isdisjoint(self.stage.corpora):
            raise ValueError(
                f"{table} is steered by the corpus {held_out!r}, which must not also choose its best model. "
                f"Name another corpus of data.valid in {table}.corpora, and not this one"
            )

    def prepare(self, inputs: StageInputs) -> None:
        super().prepare(inputs)
        self._held_out: dict[int, list[Stream]] = {}  # by the target's tag
        for stream in inputs.data.streams("valid", [self.settings.corpus]):
            self._held_out.setdefault(inputs.data.vocabulary.tag(stream.target), []).append(stream)
        self._directions: dict[int, Tensor] = {}  # likewise. Each is laid out like the gradient
        self._updates_left = 0
        self.vectors = len(self._held_out)

    def before_update(self, upcoming: Iterator[Drawn]) -> None:
        if self._updates_left == 0:
            self._directions.clear()  # or the old and the new would be in memory together
            self._directions = {tag: self._direction(streams) for tag, streams in self._held_out.items()}
            self._updates_left = self.settings.renew_every
        self._updates_left -= 1

    @contextlib.contextmanager
    def around_backward(self, batch: Batch) -> Iterator[None]:
        direction = self._directions.get(batch.target_tag)
        if direction is None:
            yield
            return
        # The vector already holds the update's earlier micro-batches, so this one's part is a difference.
        gradient = self.updater.weights.gradient
        before = _dot(gradient, direction)
        yield
        against = (_dot(gradient, direction) - before).clamp(max=0)
        gradient.addcmul_(direction, against.float(), value=-1)

    def state(self) -> dict[str, Tensor]:
        return {_UPDATES_LEFT: torch.tensor(self._updates_left), **self._by_parameter()}

    def restore(self, state: Mapping[str, Tensor]) -> None:
        self._updates_left = int(state.get(_UPDATES_LEFT, 0))
        self._directions = {}
        if self._updates_left:
            self._directions = {tag: torch.zeros_like(self.updater.weights.gradient) for tag in self._held_out}
        for name, view in self._by_parameter().items():
            view.copy_(state[name])

    def _by_parameter(self) -> dict[str, Tensor]:
        """Views of the directions. They are stored by name, since the layout depends on the precision."""
        return {
            f"{tag}.{name}": view
            for tag, direction in self._directions.items()
            for name, view in self.updater.weights.named(direction).items()
        }

    def _direction(self, streams: Sequence[Stream]) -> Tensor:
        """The gradient of plain cross-entropy without dropout, at unit length. It is zeros if it overflowed."""
        stage = self.stage
        world = self.inputs.world
        weights = self.updater.weights
        objective = objectives.plain(stage)
        selections = validation_batches(streams, stage.batch_tokens)
        tokens = sum(selection.target_tokens for selection in selections)
        scale = self.updater.optimizer.loss_scale.value.clamp(max=SAFE_SCALE)
        with world.together(), explaining_memory(stage):
            for selection in selections[world.rank :: world.size]:
                examples = read_pairs(streams, selection, self.model.vocabulary)
                text = BatchText(examples, objective, self.model.card.model.tags)
                batch = text.batch(text.least_shape(longest_unpadded(weights.network.backends)), tokens)
                batch = to_device(batch, world.device)
                factor = batch.share * scale
                weights.add_gradient(forward(weights.network, self.updater.output_adding(factor), batch).loss, factor)
        world.add_up(weights.gradient)  # which is zero between updates, and so was free to use

        norm = _dot(weights.gradient, weights.gradient).sqrt().float()
        direction = (weights.gradient / norm).masked_fill_(~(norm.isfinite() & (norm > 0)), 0)
        weights.gradient.zero_()
        return direction


def _dot(a: Tensor, b: Tensor) -> Tensor:
    """In two steps, since one float32 sum over so many terms would lose digits. `vecdot` holds all its products."""
    parts = zip(a.view(-1, BLOCK).split(_AT_ONCE), b.view(-1, BLOCK).split(_AT_ONCE), strict=True)
    return torch.cat([torch.linalg.vecdot(*each) for each in parts]).sum(dtype=torch.float64)


METHOD = Projection
