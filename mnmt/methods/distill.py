"""Distillation (Hinton et al., 2015): (1 − α)·CE(p) + α·T²·D, where D is p's divergence from a teacher's q."""

from collections.abc import Mapping

from pydantic import Field

from mnmt.data.corpus import DataSettings
from mnmt.losses import linear_distillation_loss
from mnmt.training.method import Method
from mnmt.training.passes import OutputLayer, Pass, Result, States
from mnmt.training.stage import Stage


class Distill(Method):
    """Both models read the same pair, so q is the teacher's distribution after the same true prefix."""

    class Keys(Stage):
        distill_temperature: float = Field(default=1.0, ge=0.01, le=100)
        """The `distill` loss's `temperature`"""
        distill_beta: float = Field(default=0.0, ge=0, le=1)
        """The `distill` loss's `beta`"""

    stage: Keys
    chosen_by = "objective"
    reads = ("teacher", "alpha")
    is_for_zero_shot = False

    def check(self, data: DataSettings, table: str) -> None:
        if self.stage.teacher is None:
            raise ValueError(f"{table} needs a teacher, which is an earlier stage or a model's folder")
        if (alpha := self.stage.alpha) is not None and alpha > 1:
            raise ValueError(f"{table}.alpha = {alpha:g} is the teacher's share of the loss, so it is 1 at most")

    def passes(self) -> dict[str, Pass]:
        return {"translation": Pass(), "teacher": Pass(by_teacher=True, gradient=False)}

    def loss(self, states: Mapping[str, States], output: OutputLayer) -> Result:
        assert output.teacher is not None
        loss, stats = linear_distillation_loss(
            states["translation"].decoder,
            output.weight,
            states["teacher"].decoder,
            output.teacher.weight,
            states["translation"].target,
            teacher_bias=output.teacher.options["bias"],
            alpha=0.5 if self.stage.alpha is None else self.stage.alpha,
            temperature=self.stage.distill_temperature,
            beta=self.stage.distill_beta,
            **output.options_at(),
        )
        return Result(loss, {**Result.of(loss, stats).figures, "kl": stats.divergence})


METHOD = Distill
