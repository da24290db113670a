"""Distillation (Hinton et al., 2015): (1 − α)·CE(p) + α·T²·D, where D is p's divergence from a teacher's q."""

from collections.abc import Mapping

from mnmt.losses import linear_distillation_loss
from mnmt.training.objectives._base import Objective, OutputLayer, Pass, Result, States


class Distill(Objective):
    """Both models read the same pair, so q is the teacher's distribution after the same true prefix."""

    keys = ("teacher", "alpha", "distill_temperature", "distill_beta")

    def passes(self) -> dict[str, Pass]:
        return {"translation": Pass(), "teacher": Pass(by_teacher=True, gradient=False)}

    def __call__(self, states: Mapping[str, States], output: OutputLayer) -> Result:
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
            **output.options,
        )
        return Result(loss, {**Result.of(loss, stats).terms, "kl": stats.divergence})


OBJECTIVE = Distill
