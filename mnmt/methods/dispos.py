"""DisPos (Liu et al., 2021): one encoder layer has no residual around its self-attention."""

from pydantic import NonNegativeInt

from mnmt.model.transformer import ModelSettings
from mnmt.support.settings import validate
from mnmt.training.method import Method
from mnmt.training.stage import Stage


class DisPos(Method):
    """It changes no weight's shape, so a stage may bring it to a model that was trained without it."""

    class Keys(Stage):
        dispos: NonNegativeInt | None = None
        """In place of `model.dispos`, for this stage and those that start from it"""

    stage: Keys

    def architecture(self, settings: ModelSettings, table: str) -> ModelSettings:
        return validate(ModelSettings, settings.model_dump() | {"dispos": self.stage.dispos}, table)


METHOD = DisPos
