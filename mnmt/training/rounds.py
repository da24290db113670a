"""The [criss] table of a recipe."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field, NonNegativeFloat, PositiveInt, model_validator

from mnmt.data.corpus import Pair
from mnmt.support.settings import Settings
from mnmt.training.chosen import RecipeStage

_ONE_OR_MORE = BeforeValidator(lambda value: value if isinstance(value, list) else [value])


class EveryRound(Settings):
    """The keys of [criss] that each round records as they are."""

    pairs: list[Pair] = Field(min_length=1)
    """The language pairs for [`mnmt criss`](mining.md#criss) to mine. Each is trained in both directions"""
    encoder: str | None = None
    """Mines the first round in place of `start`: one of mnmt's models, or a sentence-transformers model"""
    pooling: Literal["mean", "max"] = "mean"
    """Of the encoder's states"""
    whiten: bool = True
    """Whiten each language's embeddings"""
    k: int = Field(default=4, ge=1, le=256)
    """The neighbours in a margin"""
    approximate: bool = False
    """Search with faiss, as for [mining](mining.md)"""
    fill_to: int = Field(default=0, ge=0)
    """If fewer pairs of a language pair pass the threshold, the best below it make up this number"""
    warm_start: bool = False
    """Each round after the first trains on from the model of the round before"""
    training: RecipeStage = RecipeStage()
    """The keys of `training`, for every round. Its `start_from` may name a stage to train from in place of `start`"""


class Criss(EveryRound):
    """Rounds of mining and training. A list gives a value for each round, and its last holds from there on."""

    rounds: int = Field(default=3, ge=1, le=100)
    """At most 100"""
    threshold: Annotated[list[NonNegativeFloat | Literal["auto"]], Field(min_length=1), _ONE_OR_MORE] = ["auto"]
    """The least margin. It may be a list with a value for each round, whose last holds from there on"""
    max_pairs: Annotated[list[PositiveInt], _ONE_OR_MORE] = []
    """The most pairs of a language pair, likewise. For a cap alone, set the threshold to 0"""
    lexical: Annotated[list[Annotated[float, Field(ge=0, le=1)]], Field(min_length=1), _ONE_OR_MORE] = [0.0]
    """From 0 to 1, likewise: the weight of mining by words. The embeddings' margin has the rest"""
    min_pairs: int = Field(default=100, ge=2)
    """Fewer in any language pair stop the run"""
    gold: str | None = None
    """TSV files of true pairs, with `{pair}`, to score the mining against"""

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
        if self.training.denoising == 1:
            raise ValueError("training.denoising = 1 would leave no share for the mined pairs")
        return self
