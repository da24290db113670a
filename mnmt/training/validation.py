"""What a validation measures. Its loss is plain cross-entropy, whatever the stage's objective."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mnmt.data.batching import validation_batches
from mnmt.data.prepared import PreparedData, Stream
from mnmt.decoding.translator import Translator, with_current_weights
from mnmt.losses import LossStats, linear_cross_entropy
from mnmt.model.folder import Model
from mnmt.support.devices import to_device
from mnmt.support.errors import MnmtError
from mnmt.support.world import World
from mnmt.training import objectives
from mnmt.training.batch import BatchText
from mnmt.training.examples import read_examples
from mnmt.training.forward import states_of
from mnmt.training.memory import explaining_memory
from mnmt.training.optimizer import diverged
from mnmt.training.passes import IGNORED
from mnmt.training.sample import Sample
from mnmt.training.stage import SAMPLE_METRICS, Stage
from mnmt.training.startup import longest_unpadded
from mnmt.training.update import Updater


class Validator:
    """Measures a stage's model: the loss on its validation set, and the scores of its translations of a sample.

    A stage that only denoises has its loss measured on monolingual text, but may still translate. The directions in
    `trained` are the supervised ones.
    """

    def __init__(self, name: str, stage: Stage, data: PreparedData, trained: Sequence[str]) -> None:
        settings = stage.validation
        pairs = data.streams("valid", stage.corpora)
        self.streams = pairs if stage.denoising < 1 else data.text_streams("valid", stage.corpora)
        self.trained = trained
        self.best_by = str(settings.best_by)
        self.sample = None
        if pairs and (settings.sentences or settings.metric in SAMPLE_METRICS):
            self.sample = Sample(pairs, data.vocabulary, settings, trained)

        directions = sorted({stream.direction for stream in self.streams})
        known = ["loss", "nll", "accuracy", "update", *(f"loss/{each}" for each in _groups(directions, trained))]
        known += self.sample.names() if self.sample else []
        if self.best_by not in known:
            raise MnmtError(
                f"stages.{name}.validation.best_by is {self.best_by!r}, but the stage's validation set gives "
                f"only {', '.join(known)}"
            )

    def score(self, values: dict[str, float], update: int) -> float:
        """The figure that chooses the best model."""
        return update if self.best_by == "update" else values[self.best_by]

    def measure(
        self, model: Model, updater: Updater, translator: Translator, world: World, *, update: int
    ) -> dict[str, float]:
        """Every figure, by its name in the log, for the weights as they stand. It draws no random number."""
        values = validation_losses(updater, self.streams, model, world, trained=self.trained)
        _refuse_infinite(values["loss"], update)
        if self.sample:
            with with_current_weights(translator):
                values |= self.sample.scores(translator, world)
        return values

    def check_finite(self, model: Model, updater: Updater, world: World, *, update: int) -> None:
        """Raises if the loss on one batch shows that the weights are ruined."""
        values = validation_losses(updater, self.streams, model, world, most_batches=1)
        _refuse_infinite(values["loss"], update)


def _refuse_infinite(loss: float, update: int) -> None:
    if not math.isfinite(loss):
        raise diverged(f"the validation loss is {loss} after update {update}")


class _BatchLosses(NamedTuple):
    """The loss of one batch, in all and for each target token."""

    stats: LossStats
    losses: Tensor  # [tokens], on the CPU
    pairs: Tensor  # [tokens], on the CPU: the place of each token's pair in the batch


def _groups(directions: Sequence[str], trained: Sequence[str]) -> dict[str, list[int]]:
    """The places in `directions` that each loss is over: each alone, and the supervised ones if there are others."""
    groups = {direction: [place] for place, direction in enumerate(directions)}
    supervised = [place for place, direction in enumerate(directions) if direction in trained]
    return {"supervised": supervised} | groups if 0 < len(supervised) < len(directions) else groups


def validation_losses(
    updater: Updater,
    streams: Sequence[Stream],
    model: Model,
    world: World,
    most_batches: int | None = None,
    trained: Sequence[str] = (),
) -> dict[str, float]:
    """Means over the target tokens, by their names in the log: loss, ce, nll, accuracy, and loss/en-de and so on."""
    stage = updater.stage
    objective = objectives.plain(stage)
    selections = validation_batches(streams, stage.batch_tokens)[:most_batches]
    directions, stream_directions = np.unique([stream.direction for stream in streams], return_inverse=True)
    sums = torch.zeros(3, dtype=torch.float64, device=world.device)  # ce, nll, correct
    direction_sums = torch.zeros(len(directions), dtype=torch.float64)
    direction_tokens = torch.zeros(len(directions), dtype=torch.int64)

    with world.together(), explaining_memory(stage), torch.no_grad():
        for number in range(world.rank, len(selections), world.size):
            selection = selections[number]
            examples = read_examples(streams, selection, model, stage.noise, seed=number)
            batch = _batch_losses(updater, BatchText(examples, objective, model.card.model.tags), world.device)
            sums += torch.stack([batch.stats.ce.double(), batch.stats.nll.double(), batch.stats.correct.double()])
            token_directions = torch.from_numpy(stream_directions[selection.streams])[batch.pairs]
            direction_sums.index_add_(0, token_directions, batch.losses.double())
            direction_tokens += token_directions.bincount(minlength=len(directions))

    ce, nll, correct = world.total(sums)
    counts = world.total(direction_tokens)
    tokens = sum(counts)
    values = {"loss": ce / tokens, "ce": ce / tokens, "nll": nll / tokens, "accuracy": correct / tokens}
    totals = world.total(direction_sums)
    for group, places in _groups(directions.tolist(), trained).items():
        if count := sum(counts[place] for place in places):
            values[f"loss/{group}"] = sum(totals[place] for place in places) / count
    return values


def _batch_losses(updater: Updater, text: BatchText, device: torch.device) -> _BatchLosses:
    network = updater.weights.network
    batch = text.batch(text.least_shape(longest_unpadded(network.backends)), normalizer=1)
    (joint,) = batch.joint_passes
    assert joint.previous is not None
    (states,) = states_of(network, to_device(joint, device)).values()
    options = {**updater.output.options, "reduction": "none"}
    losses, stats = linear_cross_entropy(states.decoder, updater.output.weight, states.target, **options)
    counted = joint.target != IGNORED
    pairs = joint.previous.sentences.owners[counted].long()
    return _BatchLosses(stats=stats, losses=losses.cpu()[counted], pairs=pairs)
