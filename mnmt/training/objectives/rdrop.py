"""R-Drop (Liang et al., 2021): two passes over the same pair, which differ in their dropout alone."""

from collections.abc import Mapping

from mnmt.losses import linear_rdrop_loss
from mnmt.training.objectives._base import Objective, OutputLayer, Pass, Result, States


class RDrop(Objective):
    """The cross-entropy of both passes, and the KL divergence between them in both directions."""

    keys = ("alpha", "stop_gradient")
    needs_dropout = True

    def passes(self) -> dict[str, Pass]:
        return {"translation": Pass(), "second": Pass(gradient=not self.stage.stop_gradient)}

    def __call__(self, states: Mapping[str, States], output: OutputLayer) -> Result:
        loss, stats = linear_rdrop_loss(
            states["translation"].decoder,
            states["second"].decoder,
            output.weight,
            states["translation"].target,
            alpha=5.0 if self.stage.alpha is None else self.stage.alpha,
            detach_paired=self.stage.stop_gradient,
            **output.options,
        )
        return Result.of(loss, stats)


OBJECTIVE = RDrop
