"""R-Drop (Liang et al., 2021): two passes over the same pair, which differ in their dropout alone."""

from collections.abc import Mapping

from mnmt.losses import linear_rdrop_loss
from mnmt.support.terminal import console
from mnmt.training.method import Method, StageInputs
from mnmt.training.passes import OutputLayer, Pass, Result, States


class RDrop(Method):
    """The cross-entropy of both passes, and the KL divergence between them in both directions."""

    chosen_by = "objective"
    reads = ("alpha", "stop_gradient")
    is_for_zero_shot = False

    def prepare(self, inputs: StageInputs) -> None:
        if inputs.architecture.dropout == 0 and inputs.world.leads:
            console.print(
                f'warning: stage {inputs.folder.name} has objective = "rdrop", but model.dropout is 0. Its passes '
                "are then the same, so it costs twice as much for a KL of 0. Set model.dropout, or choose another "
                "objective."
            )

    def passes(self) -> dict[str, Pass]:
        return {"translation": Pass(), "second": Pass(gradient=not self.stage.stop_gradient)}

    def loss(self, states: Mapping[str, States], output: OutputLayer) -> Result:
        loss, stats = linear_rdrop_loss(
            states["translation"].decoder,
            states["second"].decoder,
            output.weight,
            states["translation"].target,
            alpha=5.0 if self.stage.alpha is None else self.stage.alpha,
            detach_paired=self.stage.stop_gradient,
            **output.options_at(),
        )
        return Result.of(loss, stats)


METHOD = RDrop
