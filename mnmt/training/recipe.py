"""A recipe: one TOML file that says what to train on, and in which stages. docs/recipes.md lists every key."""

import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from mnmt import storage
from mnmt.data.corpus import DataSettings, Pair
from mnmt.data.noise import NoiseSettings
from mnmt.data.text import read_lines
from mnmt.devices import Precision
from mnmt.errors import MnmtError
from mnmt.model.folder import DecodingSettings
from mnmt.model.transformer import ModelSettings
from mnmt.settings import Settings, validate
from mnmt.training import objectives

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

Fraction = Annotated[float, Field(ge=0, lt=1)]
_ONE_OR_MORE = BeforeValidator(lambda value: value if isinstance(value, list) else [value])


class Stage(Settings):
    start_from: str | None = None
    objective: Annotated[str, AfterValidator(objectives.check_name)] = objectives.DEFAULT
    alpha: NonNegativeFloat | None = None  # None: the loss's own default
    stop_gradient: bool = False
    label_smoothing: Fraction = 0.1
    smoothing: Literal["torch", "fairseq"] = "fairseq"
    denoising: float = Field(default=0.0, ge=0, le=1, strict=True)  # the share of examples that are monolingual
    noise: NoiseSettings = NoiseSettings()

    updates: PositiveInt = 100_000
    batch_tokens: PositiveInt = 4096
    accumulate: PositiveInt = 1
    precision: Precision = "auto"
    plain: list[Literal["loss", "add_norm", "attention", "graphs"]] = []  # the fast parts to do without

    optimizer: Literal["torch", "apex"] = "torch"
    learning_rate: PositiveFloat = 7e-4
    schedule: Literal["inverse_sqrt", "polynomial"] = "inverse_sqrt"
    power: NonNegativeFloat = 1.0
    warmup: NonNegativeInt = 4000
    betas: tuple[Fraction, Fraction] = (0.9, 0.98)
    epsilon: PositiveFloat = 1e-8
    weight_decay: NonNegativeFloat = 0.0
    clip: NonNegativeFloat = 0.0

    validate_every: PositiveInt = 1000
    patience: NonNegativeInt = 0
    save_every: PositiveInt = 1000
    log_every: PositiveInt = 100
    keep_snapshots: NonNegativeInt = 1

    @property
    def task(self) -> str:
        return "denoising" if self.denoising == 1 else self.objective + " with denoising" * (self.denoising > 0)


class EveryRound(Settings):
    """The keys of [criss] that each round records as they are."""

    pairs: list[Pair] = Field(min_length=1)
    encoder: str | None = None  # for the first round
    pooling: Literal["mean", "max"] = "mean"
    whiten: bool = False
    k: int = Field(default=4, ge=1, le=256)
    approximate: bool = False
    training: Stage = Stage()


class Criss(EveryRound):
    """Rounds of mining and training. A list gives a value for each round, and its last holds from there on."""

    rounds: int = Field(default=3, ge=1, le=100)
    threshold: Annotated[list[NonNegativeFloat], Field(min_length=1), _ONE_OR_MORE] = [1.06]
    max_pairs: Annotated[list[PositiveInt], _ONE_OR_MORE] = []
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
        if self.training.denoising == 1:
            raise ValueError("training.denoising = 1 would leave no share for the mined pairs")
        return self


class Recipe(Settings):
    folded_keys = ("training", "version")  # parse_recipe has dealt with these

    seed: int = Field(1, ge=0, lt=2**63)
    initial_model: Path | None = None  # gives the vocabulary, the shape, and the weights of stages with no start_from
    data: DataSettings
    model: ModelSettings = ModelSettings()
    stages: dict[str, Stage] = {}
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
            for key in ("monolingual",) * (stage.denoising > 0) + ("train", "valid") * (stage.denoising < 1):
                if not getattr(self.data, key):
                    raise ValueError(f"stages.{name} has denoising = {stage.denoising:g}, so it needs data.{key}")
            earlier.append(name)
        return self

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
        if (origin := self.criss.training.start_from) is not None and origin not in self.stages:
            raise ValueError(f"criss.training.start_from = {origin!r} is not a stage")
        return self


def load_recipe(path: str | os.PathLike[str], overrides: Sequence[str] = ()) -> Recipe:
    """Reads a recipe's file; or, if there is no such file, the built-in recipe of that name, such as "multi30k".

    Each override is `dotted.key=value`, such as `stages.final.alpha=0.5`.
    """
    file, known = Path(path).expanduser(), built_in_recipes()
    if not file.exists() or file.is_dir():
        if os.fspath(path) not in known:
            problem = f"{path} is a folder" if file.is_dir() else f"there is no file {path}"
            raise MnmtError(f"{problem}, and the built-in recipes are {', '.join(known)}")
        file = known[os.fspath(path)]
    return parse_recipe("\n".join(read_lines(file)), overrides, path)


def built_in_recipes() -> dict[str, Path]:
    return {path.stem: path for path in sorted((Path(__file__).parents[1] / "recipes").glob("*.toml"))}


def parse_recipe(text: str, overrides: Sequence[str], origin: object) -> Recipe:
    try:
        values = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise MnmtError(f"{origin} is not valid TOML: {error}") from None
    for override in overrides:
        _apply(values, override)
    version = values.pop("version", 1)
    values = storage.migrate("recipe", values, version, origin)

    shared = values.pop("training", {})
    validate(Stage, shared, f"{origin}: training")
    tables = _stage_tables(values)
    own_keys = {name: [key for key, value in own.items() if value] for name, own in tables.items()}
    for own in tables.values():
        if isinstance(own.get("noise"), dict):
            own["noise"] = shared.get("noise", {}) | own["noise"]
        own |= shared | own
    recipe = validate(Recipe, values, origin)
    if not recipe.stages and not (recipe.criss and recipe.initial_model):
        raise MnmtError(f"{origin} has no stages; add [stages.NAME]" + ", or an initial_model" * bool(recipe.criss))
    chosen = {name: own.get("objective", objectives.DEFAULT) for name, own in tables.items()}
    for name, objective in chosen.items():
        _refuse_unused(own_keys[name], [objective], f"{origin}: {name}")
    _refuse_unused([key for key, value in shared.items() if value], list(chosen.values()), f"{origin}: training")
    return recipe


def _refuse_unused(keys: Sequence[str], chosen: Sequence[str], table: str) -> None:
    """A key that only other objectives read would be ignored in silence."""
    unused = objectives.keys_of(objectives.NAMES) - objectives.keys_of(chosen)
    if wrong := sorted(unused.intersection(keys)):
        names = " or ".join(f'"{name}"' for name in dict.fromkeys(chosen))
        raise MnmtError(f"{table} sets {' and '.join(wrong)}, which objective = {names} does not use")


def _stage_tables(values: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """The tables that [training] is the default for, by their dotted names."""
    stages, criss = values.get("stages"), values.get("criss")
    tables = {f"stages.{name}": own for name, own in stages.items()} if isinstance(stages, dict) else {}
    if isinstance(criss, dict):
        tables["criss.training"] = criss.setdefault("training", {})
    return {name: own for name, own in tables.items() if isinstance(own, dict)}


def _apply(values: dict[str, Any], override: str) -> None:
    key, equals, text = override.partition("=")
    if not equals:
        raise MnmtError(f"the override {override!r} is not key=value")
    try:
        value = tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        value = text  # a bare word is a string
    *tables, last = key.strip().split(".")
    stages = values.get("stages", {})
    if not isinstance(stages, dict) or not all(isinstance(stage, dict) for stage in stages.values()):
        raise MnmtError("each stage must be a table of its own, written [stages.NAME]")
    if tables[:1] == ["stages"] and len(tables) > 1 and tables[1] not in stages:
        raise MnmtError(f"the override {override!r} names no stage of this recipe, which has {', '.join(stages)}")
    table: Any = values
    try:
        for name in tables:
            table = table[int(name)] if isinstance(table, list) else table.setdefault(name, {})
        table[int(last) if isinstance(table, list) else last] = value
    except (ValueError, IndexError, TypeError, AttributeError):
        raise MnmtError(
            f"the override {override!r} names no key; entries of a list are numbered, as in data.train.0.files"
        ) from None
    if tables[:1] == ["training"]:  # what is typed beats what the file says of single stages
        for stage in _stage_tables(values).values():
            if isinstance(own := stage.get(tables[-1]) if tables[1:] else stage, dict):
                own.pop(last, None)
