"""The [criss] table of a recipe."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field, NonNegativeFloat, PositiveInt, model_validator

from mnmt.data.corpus import Pair
from mnmt.settings import Settings
from mnmt.training.stage import Stage

_ONE_OR_MORE = BeforeValidator(lambda value: value if isinstance(value, list) else [value])


class EveryRound(Settings):
    """The keys of [criss] that each round records as they are."""

    pairs: list[Pair] = Field(min_length=1)
    encoder: str | None = None  # for the first round
    pooling: Literal["mean", "max"] = "mean"
    whiten: bool = True
    k: int = Field(default=4, ge=1, le=256)
    approximate: bool = False
    fill_to: int = Field(default=0, ge=0)  # if fewer pairs pass the threshold, the best below it make up this number
    warm_start: bool = False  # a round trains on from the model of the round before
    training: Stage = Stage()


class Criss(EveryRound):
    """Rounds of mining and training. A list gives a value for each round, and its last holds from there on."""

    rounds: int = Field(default=3, ge=1, le=100)
    threshold: Annotated[list[NonNegativeFloat | Literal["auto"]], Field(min_length=1), _ONE_OR_MORE] = ["auto"]
    max_pairs: Annotated[list[PositiveInt], _ONE_OR_MORE] = []
    # The weight of the words' margin. The embeddings' margin has the rest.
    lexical: Annotated[list[Annotated[float, Field(ge=0, le=1)]], Field(min_length=1), _ONE_OR_MORE] = [0.0]
    min_pairs: int = Field(default=100, ge=2)
    gold: str | None = None

    @model_validator(mode="after")
    def _check(self) -> "Criss":
        if len({frozenset(pair.split("-")) for pair in self.pairs}) < len(self.pairs):
            raise ValueError("pairs names two languages twice; each pair is mined once and trained in both directions")
        if min(self.max_pairs, default=self.min_pairs) < self.min_pairs:
            raise ValueError(f"max_pairs = {min(self.max_pairs)} is less than min_pairs = {self.min_pairs}")
        if self.gold is not None and "{pair}" not in self.gold and len(self.pairs) > 1:
            raise ValueError(f"gold = {self.gold!r} needs {{pair}}, since there are several pairs")
        if self.encoder and self.lexical[0] == 1:
            raise ValueError("with lexical = 1 the first round mines by words alone, so it would not use the encoder")
        if self.training.corpora:
            raise ValueError("training.corpora is for stages; a round trains on the whole seed and on its mined pairs")
        if self.training.needs_teacher:
            raise ValueError("a round cannot have a teacher; distil in a stage, or with `mnmt train` afterwards")
        if self.training.denoising == 1:
            raise ValueError("training.denoising = 1 would leave no share for the mined pairs")
        return self
