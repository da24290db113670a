"""What a checkpoint holds beside its tensors: how far its stage has come, and from where."""

from collections.abc import Sequence
from typing import Any

import pydantic

from mnmt.data.batching import Position
from mnmt.support.settings import Settings
from mnmt.training.chosen import RecipeStage
from mnmt.training.stage import Stage


class Progress(pydantic.BaseModel):
    """How far a stage has come. There is no random state: dropout is seeded by the batch's position."""

    update: int = 0
    position: Position = Position()  # of the next batch
    validated_update: int = 0
    best_loss: float | None = None  # the best model's validation loss
    best_score: float | None = None  # its value of `validation.best_by`
    best_update: int = 0
    stale_validations: int = 0
    best_snapshots: dict[int, float] = {}  # their scores by update, from the best down

    def note_validation(self, stage: Stage, *, score: float, loss: float) -> None:
        """Ranks the model of this update among those validated before. In a tie, the earlier one wins."""
        cost = stage.validation.cost
        self.validated_update = self.update
        if self.best_score is None or cost(score) < cost(self.best_score):
            self.best_score = score
            self.best_loss = loss
            self.best_update = self.update
            self.stale_validations = 0
        else:
            self.stale_validations += 1
        if stage.keep_best:
            scores = self.best_snapshots | {self.update: score}
            ranked = sorted(scores, key=lambda update: (cost(scores[update]), update))
            self.best_snapshots = {update: scores[update] for update in ranked[: stage.keep_best]}

    def forget_validations(self) -> None:
        """Before update 0 is validated again, which would otherwise count as finding nothing better."""
        self.best_score = None
        self.best_snapshots = {}

    def is_among_the_best(self) -> bool:
        """Whether the model of this update is the best, or is kept as one of the best."""
        return self.update == self.best_update or self.update in self.best_snapshots

    def is_out_of_patience(self, stage: Stage) -> bool:
        """Whether `patience` validations in a row have found no better model."""
        return 0 < stage.patience <= self.stale_validations

    def has_trained(self, stage: Stage) -> bool:
        """Whether the stage has done all its updates, or has run out of patience."""
        return self.update >= stage.updates or self.is_out_of_patience(stage)

    def has_finished(self, stage: Stage) -> bool:
        """Whether it has trained, and has validated its last update too."""
        return self.has_trained(stage) and self.validated_update == self.update


class Origin(Settings):
    """The past of a stage's weights."""

    weights: str | None = None  # the digest of the model of `start_from`, as it was when the stage began
    directions: Sequence[str] = ()  # all that they have been trained in, such as en-de
    teacher: str | None = None  # the digest of the model that they are being distilled from


class Header(Settings):
    """It is in the file's metadata, so that replacing the checkpoint is one atomic step."""

    stage: RecipeStage  # the settings that it is being trained with
    progress: Progress
    scaler: dict[str, Any]
    origin: Origin = Origin()
