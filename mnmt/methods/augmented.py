"""Cross-entropy on each true pair, plus α times that on the pair that back-translation made of it.

Unlike plain back-translation, it gives up no true pair. The true pair may have CrossConST's loss instead.
"""

from collections.abc import Mapping

from pydantic import NonNegativeFloat

from mnmt.losses import linear_cross_entropy
from mnmt.training.examples import Example
from mnmt.training.method import Method
from mnmt.training.objectives import CrossConST, CrossEntropy
from mnmt.training.passes import OutputLayer, Pass, Result, States
from mnmt.training.stage import Stage


class Augmented(Method):
    """Of a pair that was not rewritten, the second pass reads the true one again."""

    class Keys(Stage):
        augmented_crossconst: NonNegativeFloat = 0.0
        """The weight of CrossConST's KL on the true pair of `augmented`. Above 0, it takes a third pass"""

    stage: Keys
    chosen_by = "objective"
    reads = ("alpha",)
    figures = (*Method.figures, "rewritten")

    def passes(self) -> dict[str, Pass]:
        passes = {"translation": Pass(read=Example.as_drawn), "rewritten": Pass()}
        if self.stage.augmented_crossconst:
            passes["copy"] = Pass(read=lambda example: example.as_drawn().as_copy())
        return passes

    def loss(self, states: Mapping[str, States], output: OutputLayer) -> Result:
        kind = CrossConST if self.stage.augmented_crossconst else CrossEntropy
        true = kind(Stage(alpha=self.stage.augmented_crossconst)).loss(states, output)
        made = states["rewritten"]
        alpha = 1.0 if self.stage.alpha is None else self.stage.alpha
        rewritten, _ = linear_cross_entropy(made.decoder, output.weight, made.target, **output.options_at(alpha))
        return Result(true.loss + alpha * rewritten, {**true.figures, "rewritten": rewritten})


METHOD = Augmented
