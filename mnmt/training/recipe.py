"""A recipe: one TOML file that says what to train on, and in which stages. docs/recipes.md lists every key."""

import os
import re
import sys
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from pydantic import (
    Field,
    PrivateAttr,
    model_validator,
)

from mnmt import storage
from mnmt.data.corpus import DataSettings
from mnmt.data.text import read_lines
from mnmt.errors import MnmtError
from mnmt.model.folder import DecodingSettings
from mnmt.model.transformer import ModelSettings
from mnmt.settings import Settings, validate
from mnmt.training import objectives
from mnmt.training.rounds import Criss
from mnmt.training.stage import Stage

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

#: The two ways to give a stage's length. Whichever is set nearer to the stage replaces the other.
_RIVALS = {"updates": "epochs", "epochs": "updates"}


class Recipe(Settings):
    """A whole run: its data, its model, and its stages in the order that they train."""

    folded_keys = ("training", "version")  # parse_recipe has dealt with these

    seed: int = Field(1, ge=0, lt=2**63)
    initial_model: Path | None = None  # gives the vocabulary, the shape, and the weights of stages with no start_from
    data: DataSettings
    model: ModelSettings = ModelSettings()
    stages: dict[str, Stage] = {}
    criss: Criss | None = None
    decoding: DecodingSettings = DecodingSettings()
    _keeps_initial_defaults: bool = PrivateAttr(False)  # no key, since a run stores the values that come of it

    @property
    def keeps_initial_defaults(self) -> bool:
        """Whether data.max_length and [decoding] are the initial model's, unless it sets them. Version 3's are."""
        return self._keeps_initial_defaults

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
                    raise ValueError(f"stages.{name} has denoising = {stage.denoising:g}, so it needs data.{key}")
            _check_corpora(stage, self.data, f"stages.{name}")
            _check_methods(stage, self.data, f"stages.{name}")
            if stage.needs_teacher:
                _check_teacher(stage, later=self.stages.keys() - earlier, table=f"stages.{name}")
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
        teachers = {name: stage.teacher for name, stage in self.stages.items() if stage.needs_teacher}
        return {name: Path(teacher) for name, teacher in teachers.items() if teacher and teacher not in self.stages}

    def seed_of(self, name: str) -> int:
        """The seed of a stage."""
        own = self.stages[name].seed
        return self.seed if own is None else own

    def model_of(self, name: str) -> ModelSettings:
        """The architecture of a stage. A stage's `dispos` holds for those that start from it too."""
        stage = self.stages[name]
        settings = self.model if stage.start_from is None else self.model_of(stage.start_from)
        if stage.dispos is None:
            return settings
        return validate(ModelSettings, settings.model_dump() | {"dispos": stage.dispos}, f"stages.{name}")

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
        _check_methods(self.criss.training, self.data, "criss.training")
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


def _check_teacher(stage: Stage, later: Collection[str], table: str) -> None:
    if stage.teacher is None:
        raise ValueError(f"{table} needs a teacher, which is an earlier stage or a model's folder")
    if stage.teacher in later:
        raise ValueError(
            f'{table}.teacher = {stage.teacher!r} is not an earlier stage; write a folder as "./{stage.teacher}"'
        )
    if stage.alpha is not None and stage.alpha > 1:
        raise ValueError(f"{table}.alpha = {stage.alpha:g} is the teacher's share of the loss, so it is 1 at most")


def _check_methods(stage: Stage, data: DataSettings, table: str) -> None:
    """What a method needs of [data]."""
    if stage.projection:
        held_out = stage.projection.corpus
        names = {corpus.name for corpus in data.valid}
        if held_out not in names:
            raise ValueError(f"{table}.projection.corpus = {held_out!r} is not the name of a corpus in data.valid")
        if held_out in stage.corpora or names.isdisjoint(stage.corpora):
            raise ValueError(
                f"{table} is steered by the corpus {held_out!r}, which must not also choose its best model. "
                f"Name another corpus of data.valid in {table}.corpora, and not this one"
            )
    makes_targets = stage.back_translation and stage.back_translation.forward_share
    if makes_targets and objectives.named(stage.objective).needs_true_targets:
        raise ValueError(
            f"{table}.back_translation.forward_share makes targets, which objective = {stage.objective!r} cannot "
            "compare with the true ones. Use objective = 'augmented'"
        )
    if stage.back_translation and stage.back_translation.monolingual_share and stage.denoising:
        chosen = [corpus for corpus in data.monolingual if corpus.name in stage.corpora] or data.monolingual
        if any(corpus.join != 1 for corpus in chosen):
            raise ValueError(f"{table}.back_translation translates single sentences, so give data.monolingual join = 1")


def _data_needed(stage: Stage) -> list[str]:
    """The keys of [data] that a stage reads."""
    keys = []
    if stage.denoising > 0:
        keys.append("monolingual")
    if stage.denoising < 1:
        keys += ["train", "valid"]
    return keys


def load_recipe(path: str | os.PathLike[str], overrides: Sequence[str] = ()) -> Recipe:
    """Reads a recipe's file; or, if there is no such file, the built-in recipe of that name, such as "multi30k".

    A run's run.json gives the recipe that the run was last given. Each override is `dotted.key=value`, such as
    `stages.final.alpha=0.5`.
    """
    file = Path(path).expanduser()
    known = built_in_recipes()
    if not file.exists() or file.is_dir():
        if os.fspath(path) not in known:
            problem = f"{path} is a folder" if file.is_dir() else f"there is no file {path}"
            raise MnmtError(f"{problem}, and the built-in recipes are {', '.join(known)}")
        file = known[os.fspath(path)]
    if file.name == "run.json":
        return _stored_recipe(file, overrides)
    return parse_recipe("\n".join(read_lines(file)), overrides, path)


def _stored_recipe(file: Path, overrides: Sequence[str]) -> Recipe:
    """Every key is written out in it, so no version's defaults apply."""
    values = storage.read_json(file, "run")["recipe"]
    values["data"]["folder"] = str(file.parent / values["data"]["folder"])
    for override in overrides:
        _apply(values, override)
    shared = values.pop("training", {})
    for own in _stage_tables(values).values():
        _inherit(own, shared)
    return validate(Recipe, values, file)


def built_in_recipes() -> dict[str, Path]:
    """The files of the recipes that come with mnmt, by name."""
    folder = Path(__file__).parents[1] / "recipes"
    return {path.stem: path for path in sorted(folder.glob("*.toml"), key=lambda path: path.stem)}


def parse_recipe(text: str, overrides: Sequence[str], origin: object) -> Recipe:
    """The recipe in this TOML text, after the overrides. Errors name `origin` as its source."""
    try:
        values = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise MnmtError(f"{origin} is not valid TOML: {error}") from None
    for override in overrides:
        _apply(values, override)
    version = values.pop("version", 1)
    values = storage.migrate("recipe", values, version, origin)
    if version >= 2 and isinstance(values.get("data"), dict):
        _fill_in_version_2(values["data"])

    shared = values.pop("training", {})
    validate(Stage, shared, f"{origin}: training")
    tables = _stage_tables(values)
    own_keys = {name: _keys_set(own) for name, own in tables.items()}  # before [training] adds its keys
    for name, table in {"training": shared, **tables}.items():
        if _RIVALS.keys() <= table.keys():
            raise MnmtError(f"{origin}: {name} sets both updates and epochs; leave one out")
    for own in tables.values():
        _inherit(own, shared)
    if version >= 3:
        _fill_in_version_3(tables, has_initial_model="initial_model" in values)
    recipe = validate(Recipe, values, origin)
    recipe._keeps_initial_defaults = version >= 3 and recipe.initial_model is not None
    if not recipe.stages and not (recipe.criss and recipe.initial_model):
        alternative = ", or an initial_model" if recipe.criss else ""
        raise MnmtError(f"{origin} has no stages; add [stages.NAME]{alternative}")

    chosen = {name: own.get("objective", objectives.DEFAULT) for name, own in tables.items()}
    for name, objective in chosen.items():
        _refuse_unused(own_keys[name], [objective], f"{origin}: {name}")
    _refuse_unused(_keys_set(shared), list(chosen.values()), f"{origin}: training")
    return recipe


def _fill_in_version_2(data: dict[str, Any]) -> None:
    """Gives [data] the defaults that differ from version 1's. A run stores them, and so needs no version of its own."""
    data.setdefault("vocab_memory", 3.0)
    if data.get("normalization", "identity") == "identity":  # version 1's identity still changed white space
        data["normalization"] = "lossless"
    for split in ("train", "valid", "test"):
        corpora = data.get(split)
        for corpus in corpora if isinstance(corpora, list) else ():
            if isinstance(corpus, dict) and "tsv" in corpus:
                corpus.setdefault("quoting", "detect")


def _fill_in_version_3(stages: dict[str, dict[str, Any]], has_initial_model: bool) -> None:
    """A stage that starts from trained weights keeps them, unless it does better."""
    for name, own in stages.items():
        validation = own.get("validation", {})
        starts_trained = has_initial_model or "start_from" in own or name == "criss.training"
        if starts_trained and isinstance(validation, dict):
            own["validation"] = {"keep_start": True} | validation


def _keys_set(table: dict[str, Any]) -> list[str]:
    """A key that is zero or false asks for nothing, so it does not count."""
    return [key for key, value in table.items() if value]


def _inherit(own: dict[str, Any], shared: dict[str, Any]) -> None:
    """Gives a stage's table the keys of [training] that it lacks. The tables within merge key by key."""
    for table in ("noise", "validation", "terms", "substitution", "back_translation", "projection"):
        if isinstance(own.get(table), dict):
            own[table] = (shared.get(table) or {}) | own[table]
    replaced = {_RIVALS[key] for key in own if key in _RIVALS}
    for key, value in shared.items():
        if key not in replaced:
            own.setdefault(key, value)


def _refuse_unused(keys: Sequence[str], chosen: Sequence[str], table: str) -> None:
    """A key that only other objectives read would be ignored in silence."""
    unused = objectives.keys_of(objectives.NAMES) - objectives.keys_of(chosen)
    if wrong := sorted(unused.intersection(keys)):
        names = " or ".join(f'"{name}"' for name in dict.fromkeys(chosen))
        raise MnmtError(f"{table} sets {' and '.join(wrong)}, which objective = {names} does not use")


def _stage_tables(values: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """The tables that [training] is the default for, by their dotted names."""
    stages = values.get("stages")
    criss = values.get("criss")
    tables = {f"stages.{name}": own for name, own in stages.items()} if isinstance(stages, dict) else {}
    if isinstance(criss, dict):
        tables["criss.training"] = criss.setdefault("training", {})
    return {name: own for name, own in tables.items() if isinstance(own, dict)}


def _apply(values: dict[str, Any], override: str) -> None:
    """Applies one `dotted.key=value` to a recipe's TOML tables, in place."""
    key, equals, text = override.partition("=")
    if not equals:
        raise MnmtError(f"the override {override!r} is not key=value")
    value = _parse_value(text)
    *tables, last = key.strip().split(".")
    stages = values.get("stages", {})
    if not isinstance(stages, dict) or not all(isinstance(stage, dict) for stage in stages.values()):
        raise MnmtError("each stage must be a table of its own, written [stages.NAME]")
    if tables[:1] == ["stages"] and len(tables) > 1 and tables[1] not in stages:
        raise MnmtError(f"the override {override!r} names no stage of this recipe, which has {', '.join(stages)}")
    try:
        _assign(values, tables, last, value)
    except (ValueError, IndexError, TypeError, AttributeError):
        raise MnmtError(
            f"the override {override!r} names no key; entries of a list are numbered, as in data.train.0.files"
        ) from None
    if tables[:1] == ["training"]:  # what is typed beats what the file says of single stages
        for stage in _stage_tables(values).values():
            own = stage.get(tables[-1]) if len(tables) > 1 else stage
            if isinstance(own, dict):
                own.pop(last, None)
                own.pop(_RIVALS.get(last, last), None)


def _parse_value(text: str) -> Any:
    try:
        return tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        return text  # a bare word is a string


def _assign(values: dict[str, Any], tables: list[str], key: str, value: Any) -> None:
    """Walks down `tables`, making those that are missing, and sets `key` there. In a list, a name is an index."""
    table: Any = values
    for name in tables:
        table = table[int(name)] if isinstance(table, list) else table.setdefault(name, {})
    if isinstance(table, list):
        table[int(key)] = value
    else:
        table[key] = value
        table.pop(_RIVALS.get(key), None)
