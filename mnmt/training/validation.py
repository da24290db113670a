"""What a validation measures. Its loss is plain cross-entropy, whatever the stage's objective."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mnmt.data.batching import validation_batches
from mnmt.data.prepared import Stream
from mnmt.decoding.translator import Translator, with_current_weights
from mnmt.devices import to_device
from mnmt.losses import LossStats, linear_cross_entropy
from mnmt.model.folder import Model
from mnmt.training import objectives
from mnmt.training.batch import Passes
from mnmt.training.examples import read_examples
from mnmt.training.forward import group_states
from mnmt.training.memory import explaining_memory
from mnmt.training.objectives._base import IGNORED
from mnmt.training.optimizer import diverged
from mnmt.training.sample import Sample
from mnmt.training.startup import longest_unpadded
from mnmt.training.update import Updater
from mnmt.world import World


class Validator:
    """Measures a stage's model: the loss on `streams`, and the scores of its translations of `sample`."""

    def __init__(self, streams: Sequence[Stream], sample: Sample | None) -> None:
        self.streams = streams
        self.sample = sample

    def names(self) -> list[str]:
        """The names of the figures that can choose the best model."""
        names = ["loss", "nll", "accuracy"]
        names += sorted({f"loss/{direction_of(stream)}" for stream in self.streams})
        if self.sample:
            names += self.sample.names()
        return names

    def measure(
        self, model: Model, updater: Updater, translator: Translator, world: World, *, update: int
    ) -> dict[str, float]:
        """Every figure, by its name in the log, for the weights as they stand. It draws no random number."""
        values = validation_losses(updater, self.streams, model, world)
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


def direction_of(stream: Stream) -> str:
    """Such as en-de. Monolingual text is de-de."""
    return f"{stream.source}-{stream.target}"


def validation_losses(
    updater: Updater, streams: Sequence[Stream], model: Model, world: World, most_batches: int | None = None
) -> dict[str, float]:
    """Means over the target tokens, by their names in the log: loss, ce, nll, accuracy, and loss/en-de and so on."""
    stage = updater.stage
    objective = objectives.named(objectives.DEFAULT)(stage)
    selections = validation_batches(streams, stage.batch_tokens)[:most_batches]
    directions, stream_directions = np.unique([direction_of(stream) for stream in streams], return_inverse=True)
    sums = torch.zeros(3, dtype=torch.float64, device=world.device)  # ce, nll, correct
    direction_sums = torch.zeros(len(directions), dtype=torch.float64)
    direction_tokens = torch.zeros(len(directions), dtype=torch.int64)

    with world.together(), explaining_memory(stage), torch.no_grad():
        for number in range(world.rank, len(selections), world.size):
            selection = selections[number]
            examples = read_examples(streams, selection, model, stage.noise, seed=number)
            batch = _batch_losses(updater, Passes(examples, objective, model.card.model.tags), world.device)
            sums += torch.stack([batch.stats.ce.double(), batch.stats.nll.double(), batch.stats.correct.double()])
            token_directions = torch.from_numpy(stream_directions[selection.streams])[batch.pairs]
            direction_sums.index_add_(0, token_directions, batch.losses.double())
            direction_tokens += token_directions.bincount(minlength=len(directions))

    ce, nll, correct = world.total(sums)
    counts = world.total(direction_tokens)
    tokens = sum(counts)
    values = {"loss": ce / tokens, "ce": ce / tokens, "nll": nll / tokens, "accuracy": correct / tokens}
    for direction, total, count in zip(directions, world.total(direction_sums), counts, strict=True):
        if count:
            values[f"loss/{direction}"] = total / count
    return values


def _batch_losses(updater: Updater, passes: Passes, device: torch.device) -> _BatchLosses:
    network = updater.weights.network
    batch = passes.batch(passes.least_shape(longest_unpadded(network.backends)), normalizer=1)
    (group,) = batch.groups
    assert group.previous is not None
    (states,) = group_states(network, to_device(group, device)).values()
    options = {**updater.output.options, "reduction": "none"}
    losses, stats = linear_cross_entropy(states.decoder, updater.output.weight, states.target, **options)
    counted = group.target != IGNORED
    pairs = group.previous.sentences.owners[counted].long()
    return _BatchLosses(stats=stats, losses=losses.cpu()[counted], pairs=pairs)
