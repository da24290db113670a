"""A recipe says what to train on, and in which stages. recipe_file.py reads one."""

import re
from pathlib import Path
from typing import Literal

from pydantic import Field, model_validator

from mnmt.data.corpus import DataSettings
from mnmt.model.folder import DecodingSettings
from mnmt.model.transformer import ModelSettings
from mnmt.support.settings import Settings
from mnmt.training.chosen import Methods, RecipeStage
from mnmt.training.rounds import Criss
from mnmt.training.stage import Stage


class Recipe(Settings):
    """A whole run: its data, its model, and its stages in the order that they train."""

    folded_keys = ("training", "version")  # parse_recipe has dealt with these

    seed: int = Field(1, ge=0, lt=2**63)
    """For the first weights, the order of batches, dropout and noise"""
    first_weights: Literal["copying", "xavier"] = "copying"
    """Of a new model: with a decoder that [starts by copying](training.md#muon-and-the-first-weights), or all random"""
    initial_model: Path | None = None
    """A model's folder. It gives the vocabulary, the shape, and the weights of each stage that has no `start_from`"""
    data: DataSettings
    model: ModelSettings = ModelSettings()
    stages: dict[str, RecipeStage] = {}
    criss: Criss | None = None
    decoding: DecodingSettings = DecodingSettings()

    @model_validator(mode="after")
    def _check_stages(self) -> "Recipe":
        earlier: list[str] = []
        for name, stage in self.stages.items():
            if not re.fullmatch(r"\w[\w-]*", name, re.ASCII) or name in ("data", "corpus"):
                raise ValueError(
                    f"stages.{name}: a stage's name is letters, digits, _ and -, and is not data or corpus"
                )
            if stage.start_from is not None and stage.start_from not in earlier:
                raise ValueError(
                    f"stages.{name}.start_from = {stage.start_from!r} is not an earlier stage "
                    f"({', '.join(earlier) or 'there is none'})"
                )
            if stage.freeze and stage.start_from is None and self.initial_model is None:
                raise ValueError(f"stages.{name} would freeze random weights; it needs start_from or an initial_model")
            for key in _data_needed(stage):
                if not getattr(self.data, key):
                    reason = f"has denoising = {stage.denoising:g}" if key == "monolingual" else "trains on pairs"
                    raise ValueError(f"stages.{name} {reason}, so it needs data.{key}")
            _check_corpora(stage, self.data, f"stages.{name}")
            methods = Methods(stage)
            for method in methods:
                method.check(self.data, f"stages.{name}")
            if methods.teacher in self.stages.keys() - earlier:
                raise ValueError(
                    f"stages.{name}.teacher = {stage.teacher!r} is not an earlier stage; "
                    f'write a folder as "./{stage.teacher}"'
                )
            earlier.append(name)
        return self

    @model_validator(mode="after")
    def _check_new_languages(self) -> "Recipe":
        if not self.data.new_languages:
            return self
        if self.initial_model is None:
            raise ValueError("data.new_languages adds languages to an initial_model, and there is none")
        if not self.stages:
            raise ValueError("data.new_languages needs a stage to train them; add [stages.NAME]")
        if all("embedding" in stage.freeze for stage in self.stages.values()):
            raise ValueError(
                'the tags and pieces of data.new_languages must be trained; take "embedding" out of freeze'
            )
        return self

    def outside_teachers(self) -> dict[str, Path]:
        """The teachers that are no stage of this recipe, by the stage that each teaches."""
        teachers = {name: Methods(stage).teacher for name, stage in self.stages.items()}
        return {name: Path(teacher) for name, teacher in teachers.items() if teacher and teacher not in self.stages}

    def seed_of(self, name: str) -> int:
        """The seed of a stage."""
        own = self.stages[name].seed
        return self.seed if own is None else own

    def model_of(self, name: str) -> ModelSettings:
        """The architecture of a stage. What a method changes in it holds for the stages that start from it too."""
        stage = self.stages[name]
        settings = self.model if stage.start_from is None else self.model_of(stage.start_from)
        for method in Methods(stage):
            settings = method.architecture(settings, f"stages.{name}")
        return settings

    @model_validator(mode="after")
    def _check_criss(self) -> "Recipe":
        if self.criss is None:
            return self
        languages = {language for corpus in self.data.monolingual for language in corpus.languages}
        for pair in self.criss.pairs:
            if lacking := set(pair.split("-")) - languages:
                raise ValueError(f"criss.pairs has {pair}, but data.monolingual has no {min(lacking)}")
        for place, name in enumerate(self.stages, 1):
            if re.fullmatch(r"final|text|round-\d+", name) or (name == "start" and place < len(self.stages)):
                raise ValueError(f"stages.{name}: CRISS writes a folder of that name; only the last stage may be start")
        origin = self.criss.training.start_from
        if origin is not None and origin not in self.stages:
            raise ValueError(f"criss.training.start_from = {origin!r} is not a stage")
        methods = Methods(self.criss.training)
        if methods.teacher is not None:
            raise ValueError("a round cannot have a teacher; distil in a stage, or with `mnmt train` afterwards")
        for method in methods:
            method.check(self.data, "criss.training")
        return self


def _check_corpora(stage: Stage, data: DataSettings, table: str) -> None:
    """A name that chooses nothing would leave the stage with every corpus, in silence."""
    needed = _data_needed(stage)
    known = {corpus.name for key in needed for corpus in getattr(data, key)} - {None}
    if unknown := [name for name in stage.corpora if name not in known]:
        places = " or ".join(f"data.{key}" for key in needed)
        raise ValueError(
            f"{table}.corpora has {unknown[0]!r}, which is not the name of a corpus in {places} "
            f"({', '.join(sorted(known)) or 'none has a name'})"
        )


def _data_needed(stage: Stage) -> list[str]:
    """The keys of [data] that a stage reads."""
    keys = []
    if stage.denoising > 0:
        keys.append("monolingual")
    if stage.denoising < 1:
        keys += ["train", "valid"]
    return keys
