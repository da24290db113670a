"""The trainer's own two objectives."""

from collections.abc import Mapping

from mnmt.losses import linear_cross_entropy, linear_crossconst_loss
from mnmt.training.examples import Example
from mnmt.training.method import Method
from mnmt.training.passes import Objective, OutputLayer, Pass, Result, States
from mnmt.training.stage import Stage


class CrossEntropy(Method):
    """Label-smoothed, in one pass. It also trains on monolingual batches, and measures the validation loss."""

    chosen_by = "objective"
    is_for_zero_shot = False

    def passes(self) -> dict[str, Pass]:
        return {"translation": Pass()}

    def loss(self, states: Mapping[str, States], output: OutputLayer) -> Result:
        translation = states["translation"]
        loss, stats = linear_cross_entropy(
            translation.decoder, output.weight, translation.target, **output.options_at()
        )
        return Result.of(loss, stats)


def plain(stage: Stage) -> Objective:
    """Cross-entropy alone, whatever the stage trains on."""
    method = CrossEntropy(stage)
    return Objective(method.passes(), method.loss, method.figures)


class CrossConST(Method):
    """CE(p) + α·KL(p‖q), where p translates x into y, and q copies y into y (Gao et al., 2023).

    With `stop_gradient`, the copy is a fixed teacher.
    """

    chosen_by = "objective"
    reads = ("alpha", "stop_gradient")

    def passes(self) -> dict[str, Pass]:
        return {"translation": Pass(), "copy": Pass(read=Example.as_copy, gradient=not self.stage.stop_gradient)}

    def loss(self, states: Mapping[str, States], output: OutputLayer) -> Result:
        loss, stats = linear_crossconst_loss(
            states["translation"].decoder,
            states["copy"].decoder,
            output.weight,
            states["translation"].target,
            alpha=0.25 if self.stage.alpha is None else self.stage.alpha,
            detach_paired=self.stage.stop_gradient,
            **output.options_at(),
        )
        return Result.of(loss, stats)
