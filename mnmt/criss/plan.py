"""What a recipe means for a run: where each round keeps its files, what it mines with, and what it trains."""

from pathlib import Path
from typing import TypeVar

import torch

from mnmt.criss import text
from mnmt.criss.record import Record, RoundSettings
from mnmt.data.corpus import Corpus, find_bitexts
from mnmt.mining.embedding.encoders import Encoder, load_encoder
from mnmt.training.fitting import STAGE_KEYS
from mnmt.training.folder import RunFolder
from mnmt.training.recipe import Recipe
from mnmt.training.rounds import EveryRound
from mnmt.training.stage import Stage

T = TypeVar("T")


class Plan:
    """Round 0 stands for the model that starts, and mines nothing."""

    def __init__(self, recipe: Recipe, out: Path) -> None:
        self.out = out
        self.run = RunFolder(out)
        self.given = recipe.data  # the user's files
        self.recipe = self.run.continued(recipe.model_copy(update={"data": text.cleaned(recipe.data, out)}))
        self.data = self.recipe.data  # the run's own copy of them
        assert self.recipe.criss is not None
        self.criss = self.recipe.criss
        gold_corpora = [Corpus(pairs=self.criss.pairs, tsv=self.criss.gold)] if self.criss.gold else []
        self.gold = find_bitexts(gold_corpora, recipe.data.folder)

    def folder(self, number: int) -> Path:
        """Where a round keeps its files."""
        return self.out / f"round-{number}"

    def model(self, number: int) -> Path:
        """The folder of the model that a round ends with."""
        if number == 0:
            return self.out / "start"
        return self.folder(number) / "training" / "model"

    def record(self, number: int) -> Record:
        """What the round has done so far."""
        return Record.load(self.folder(number))

    def settings(self, number: int) -> RoundSettings:
        """Those of round `number`, from 1."""
        criss = self.criss
        values = criss.model_dump(include=set(EveryRound.model_fields))
        values["encoder"] = criss.encoder if number == 1 else None
        return RoundSettings(
            **values,
            threshold=_of_round(criss.threshold, number),
            max_pairs=_of_round(criss.max_pairs, number) if criss.max_pairs else None,
            lexical=_of_round(criss.lexical, number),
        )

    def encoder(self, number: int, device: torch.device) -> Encoder:
        """What the round embeds with."""
        name = self.settings(number).encoder or str(self.model(number - 1))
        return load_encoder(name, device, self.criss.training.precision, self.criss.pooling, tag=None)

    def round_stage(self) -> Stage:
        """What each round trains with, before that is fitted to its pairs."""
        stage = self.criss.training
        if not self.run.fits_rounds():
            stage = stage.model_copy(update={key: getattr(stage, key) for key in STAGE_KEYS})  # which says them
        elif "optimizer" not in stage.model_fields_set and self.recipe.stages:
            parent = self.run.recipe().stages[stage.start_from or list(self.recipe.stages)[-1]]
            stage = stage.model_copy(update={"optimizer": parent.optimizer})
        return stage

    def round_recipe(self, number: int, record: Record) -> Recipe:
        """An ordinary recipe of one stage, on the seed and on the pairs that the round has mined."""
        stage = self.round_stage()
        mined = list(record.mined or ())
        train = text.own_corpus(mined, f"round-{number}/train.{{pair}}.tsv")
        valid = text.own_corpus(mined, f"round-{number}/valid.{{pair}}.tsv")
        corpora = {
            "train": [*self.data.train, train],
            "valid": self.data.valid or [valid],
            "monolingual": self.data.monolingual if stage.denoising > 0 else [],
        }
        origin = self.out / (stage.start_from or "start")
        if number > 1 and record.settings.get("warm_start"):
            origin = self.model(number - 1)
        update = {
            "data": self.data.model_copy(update={**corpora, "new_languages": {}}),  # the stages added them
            "initial_model": origin,
            "criss": None,
            "stages": {"model": stage.model_copy(update={"start_from": None})},
        }
        return self.recipe.model_copy(update=update)


def _of_round(values: list[T], number: int) -> T:
    """The last value of a list holds for all later rounds."""
    return values[:number][-1]
