"""round.json: the settings that a round was begun with, and what each of its steps has found."""

from pathlib import Path
from typing import Any, Literal

import pydantic

from mnmt.mining.threshold import Estimate
from mnmt.model.folder import DecodingSettings
from mnmt.support import storage
from mnmt.support.settings import Settings, validate
from mnmt.training.rounds import EveryRound

FILE_NAME = "round.json"


class RoundSettings(EveryRound):
    """With this round's own threshold, cap and weight of the words."""

    threshold: float | Literal["auto"]
    max_pairs: int | None
    lexical: float = 0.0

    def miner(self, model: str) -> str:
        """What the round mines with, in words. `model` is what to call that of the round before."""
        encoder = self.encoder or model
        if self.lexical == 0:
            return encoder
        if self.lexical == 1:
            return "an induced dictionary"
        return f"an induced dictionary and {encoder}"


class Scoring(DecodingSettings):
    """What a round's scores depend on, beside its model."""

    pooling: str = "mean"
    whiten: bool = False


class Histogram(Settings):
    """Of scores. There is one more edge than there are counts."""

    edges: list[float]
    counts: list[int]


class Mined(Settings):
    """Of one language pair."""

    pairs: int
    lowest: float | None  # the last score that was kept
    copies: int  # left out from above the threshold, with pairs of the seed
    too_long: int = 0  # left out likewise
    histogram: Histogram  # of all candidates
    estimate: Estimate | None = None  # if the round was given no threshold
    precision: float | None = None  # in per cent, against the gold pairs
    recall: float | None = None
    f1: float | None = None


class Scored(Settings):
    """On one split, by direction."""

    bleu: dict[str, float]
    retrieval: dict[str, float]


class Record(pydantic.BaseModel):
    """None stands for a step that has not finished. Round 0 mines nothing, and scores the model that starts."""

    settings: dict[str, Any] = {}  # RoundSettings, in any round but 0
    weights: str = ""  # the SHA-256 of the model that it began with
    mined: dict[str, Mined] | None = None
    scores: dict[str, Scored] | None = None  # by split
    scoring: dict[str, Any] = {}  # the Scoring that the scores were taken with

    @classmethod
    def load(cls, folder: Path) -> "Record":
        """Empty for a round that has not begun."""
        path = folder / FILE_NAME
        return validate(cls, storage.read_json(path, "round"), path) if path.exists() else cls()

    def save(self, folder: Path) -> None:
        """Replaces the round.json in `folder`."""
        storage.write_json(folder / FILE_NAME, "round", self.model_dump())
