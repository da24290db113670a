"""A recipe: one TOML file that says what to train on, and in which stages. docs/recipes.md lists every key."""

import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from mnmt import storage
from mnmt.data.corpus import DataSettings
from mnmt.data.text import read_lines
from mnmt.errors import MnmtError
from mnmt.model.devices import Precision
from mnmt.model.folder import DecodingSettings
from mnmt.model.transformer import ModelSettings
from mnmt.settings import Settings, validate

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

Fraction = Annotated[float, Field(ge=0, lt=1)]


class Stage(Settings):
    start_from: str | None = None
    objective: Literal["ce", "crossconst", "rdrop"] = "ce"
    alpha: NonNegativeFloat | None = None  # None: the loss's own default
    stop_gradient: bool = False
    label_smoothing: Fraction = 0.1
    smoothing: Literal["torch", "fairseq"] = "fairseq"

    updates: PositiveInt = 100_000
    batch_tokens: PositiveInt = 4096
    accumulate: PositiveInt = 1
    precision: Precision = "auto"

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


class Recipe(Settings):
    folded_keys = ("training", "version")  # parse_recipe has dealt with these

    seed: int = Field(1, ge=0, lt=2**63)
    data: DataSettings
    model: ModelSettings = ModelSettings()
    stages: dict[str, Stage] = Field(min_length=1)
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
            earlier.append(name)
        return self


def load_recipe(path: str | os.PathLike[str], overrides: Sequence[str] = ()) -> Recipe:
    """Reads a recipe. Each override is `dotted.key=value`, such as `stages.final.alpha=0.5`."""
    return parse_recipe("\n".join(read_lines(Path(path))), overrides, path)


def parse_recipe(text: str, overrides: Sequence[str], origin: object) -> Recipe:
    try:
        values = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise MnmtError(f"{origin} is not valid TOML: {error}") from None
    for override in overrides:
        _apply(values, override)
    storage.check_version("recipe", values.pop("version", 1), origin)

    shared = values.pop("training", {})
    validate(Stage, shared, f"{origin}: training")
    if isinstance(stages := values.get("stages"), dict):
        values["stages"] = {name: shared | own if isinstance(own, dict) else own for name, own in stages.items()}
        for name, own in stages.items():
            is_ce = isinstance(own, dict) and (shared | own).get("objective", "ce") == "ce"
            if is_ce and (own.get("alpha") or own.get("stop_gradient")):
                raise MnmtError(
                    f'{origin}: stages.{name} sets alpha or stop_gradient, which objective = "ce" does not use'
                )
    recipe = validate(Recipe, values, origin)
    if (shared.get("alpha") or shared.get("stop_gradient")) and all(
        s.objective == "ce" for s in recipe.stages.values()
    ):
        raise MnmtError(f'{origin}: training sets alpha or stop_gradient, but every stage has objective = "ce"')
    return recipe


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
    if tables == ["training"]:  # what is typed beats what the file says of single stages
        for stage in stages.values():
            stage.pop(last, None)
