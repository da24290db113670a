"""What an objective asks for, what it is given, and what it returns.

A CUDA graph replays an objective, so it must not read a tensor's value on the host, nor make a shape depend on one.
"""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from torch import Tensor

from mnmt.losses import LossStats
from mnmt.losses._linear import WEIGHT_SUM
from mnmt.training.examples import Example
from mnmt_kernels.loss.adding_op import WeightSum

#: The target of a row that has none: filler, or a tag that the decoder is given.
IGNORED = -100
#: What the log shows of every objective.
FIGURES = ("ce", "nll", "kl", "accuracy")


class Pass(NamedTuple):
    """One trip of a batch through the network, with its own dropout."""

    read: Callable[[Example], Example] = lambda example: example  # what this pass makes of each pair
    gradient: bool = True  # False: it keeps no activations, and has no backward
    decodes: bool = True  # False: the encoder alone
    # The name of an earlier pass with the same sources. This one then decodes against its states, and encodes nothing.
    memory: str | None = None
    detach_memory: bool = False  # True: no gradient goes back to that pass
    trains_decoder: bool = True  # False: the gradient goes through the decoder, but to none of its parameters
    by_teacher: bool = False  # True: through the stage's teacher. The method must have "teacher" in `reads`

    @property
    def kind(self) -> tuple[bool, ...]:
        """Passes of one kind go through the network as one batch."""
        return self.gradient, self.decodes, self.memory is None, self.trains_decoder, self.by_teacher


@dataclasses.dataclass(frozen=True)
class States:
    """What one pass computed, with its sentences end to end and then filler, which an objective must give no weight.

    Passes that read the same targets have them in the same rows.
    """

    encoder: Tensor  # [source rows, width]
    sentence: Tensor  # [source rows]: the number of each row's pair, or below 0 for filler
    most_sentences: int  # above every such number, and the same in all batches of this shape
    decoder: Tensor  # [target rows, width]; no rows for a pass that does not decode
    target: Tensor  # [target rows]: the token to predict, or IGNORED


@dataclasses.dataclass(frozen=True)
class OutputLayer:
    """The layer that turns decoder states into logits, for a loss that applies it itself."""

    weight: Tensor  # [vocabulary, width]
    options: Mapping[str, Any]  # for any `linear_` loss, which then returns its sum over the tokens, and its stats
    teacher: "OutputLayer | None" = None  # that of the stage's teacher
    weight_sum: WeightSum | None = None  # in an update that trains the weight

    def options_at(self, factor: float = 1.0) -> Mapping[str, Any]:
        """`options`, for a loss that is multiplied by just this number on its way into the batch's loss.

        The loss then adds the weight's gradient straight to the update's, which spares a float32 copy of the weight.
        """
        if self.weight_sum is None:
            return self.options
        total, upstream = self.weight_sum
        return {**self.options, WEIGHT_SUM: WeightSum(total, upstream if factor == 1 else upstream * factor)}

    def detached(self) -> "OutputLayer":
        """The same layer, which gets no gradient."""
        bias = self.options["bias"]
        options = {**self.options, "bias": None if bias is None else bias.detach()}
        return OutputLayer(self.weight.detach(), options, self.teacher)


@dataclasses.dataclass(frozen=True)
class Result:
    """Sums over the batch. The trainer divides them by the number of target tokens."""

    loss: Tensor
    figures: Mapping[str, Tensor] = dataclasses.field(default_factory=dict)  # for the log

    @classmethod
    def of(cls, loss: Tensor, stats: LossStats) -> "Result":
        """From what a `linear_` loss returned."""
        return cls(loss, {"ce": stats.ce, "nll": stats.nll, "kl": stats.kl, "accuracy": stats.correct})


@dataclasses.dataclass(frozen=True, eq=False)
class Objective:
    """All that a batch is trained on: the passes that it takes through the network, and a loss of their states."""

    passes: Mapping[str, Pass]
    loss: Callable[[Mapping[str, States], OutputLayer], Result]
    figures: tuple[str, ...]  # the names of its result's figures
