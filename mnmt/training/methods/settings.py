"""The tables of a stage that turn a method on. docs/methods.md explains each key."""

from typing import Annotated

from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from mnmt.data.corpus import Language, Name, Pair
from mnmt.model.folder import MAX_BEAM
from mnmt.settings import Settings

Share = Annotated[float, Field(ge=0, le=1, strict=True)]


class SubstitutionSettings(Settings):
    """Which sources have words replaced by their translations, and where those come from."""

    share: Share = 0.5  # of the pairs. A half is a corpus with a substituted copy beside each pair
    probability: Share = 0.15  # for each word that the dictionary has
    dictionaries: str | None = None  # a pattern with {pair}. None: derive them from the training pairs
    pairs: list[Pair] = []  # the dictionaries to use. Empty: one for each direction that the stage trains

    @model_validator(mode="after")
    def _check(self) -> "SubstitutionSettings":
        if self.dictionaries is not None and "{pair}" not in self.dictionaries and len(self.pairs) != 1:
            raise ValueError(f"dictionaries = {self.dictionaries!r} needs {{pair}}, unless pairs names just one")
        return self


class BackTranslationSettings(Settings):
    """Which examples get a sentence that the model makes, and how it makes them."""

    share: Share = 0.5  # of the pairs whose target has a zero-shot direction into it
    forward_share: Share = 0.0  # of the other pairs whose source has one out of it. They get a new target
    monolingual_share: Share = 1.0  # of the monolingual examples. The others are denoised
    languages: list[Language] = []  # to make sentences in. Empty: all that the stage has text in
    renew_every: PositiveInt = 200  # updates
    beam: int = Field(default=1, ge=1, le=MAX_BEAM)
    top_k: NonNegativeInt = 0  # sample from this many of the likeliest pieces. 0: search
    drop_loops: bool = False  # leave out a translation that repeats itself more than its original does

    @model_validator(mode="after")
    def _check(self) -> "BackTranslationSettings":
        if self.top_k and self.beam > 1:
            raise ValueError(f"top_k samples in place of a beam search, so leave out the beam of {self.beam}")
        return self


class ProjectionSettings(Settings):
    """The held-out pairs whose gradient no training gradient may point against."""

    corpus: Name  # in data.valid
    renew_every: PositiveInt = 200  # updates
