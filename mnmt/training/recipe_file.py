"""Reads a recipe's TOML file, with its overrides, and gives each stage the keys of [training]."""

import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mnmt.data.text import read_lines
from mnmt.recipes import built_in_recipes
from mnmt.support import storage
from mnmt.support.errors import MnmtError
from mnmt.support.migrations import migrate
from mnmt.support.settings import validate
from mnmt.training import chosen
from mnmt.training.recipe import Recipe

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

_DEEPEST = 16  # arrays and inline tables within each other
_BRACKETS = re.compile(r""""(?:\\.|[^"\\\n])*"|'[^'\n]*'|#.*|([\[{])|([\]}])""")  # outside strings and comments
#: The two ways to give a stage's length. Whichever is set nearer to the stage replaces the other.
_RIVALS = {"updates": "epochs", "epochs": "updates"}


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
    """Every key is written out in it, so no default applies."""
    values = storage.read_json(file, "run")["recipe"]
    values["data"]["folder"] = str(file.parent / values["data"]["folder"])
    for override in overrides:
        _apply(values, override)
    shared = values.pop("training", {})
    for own in _stage_tables(values).values():
        _inherit(own, shared)
    return validate(Recipe, values, file)


def parse_recipe(text: str, overrides: Sequence[str], origin: object) -> Recipe:
    """The recipe in this TOML text, after the overrides. Errors name `origin` as its source."""
    _refuse_nesting(text, origin)
    try:
        values = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise MnmtError(f"{origin} is not valid TOML: {error}") from None
    for override in overrides:
        _apply(values, override)
    values = migrate("recipe", values, values.pop("version", 1), Path(str(origin)))

    shared = values.pop("training", {})
    validate(chosen.RecipeStage, shared, f"{origin}: training")
    tables = _stage_tables(values)
    own_keys = {name: _keys_set(own) for name, own in tables.items()}  # before [training] adds its keys
    for name, table in {"training": shared, **tables}.items():
        if _RIVALS.keys() <= table.keys():
            raise MnmtError(f"{origin}: {name} sets both updates and epochs; leave one out")
    for own in tables.values():
        _inherit(own, shared)
    recipe = validate(Recipe, values, origin)
    if not recipe.stages and not (recipe.criss and recipe.initial_model):
        alternative = ", or an initial_model" if recipe.criss else ""
        raise MnmtError(f"{origin} has no stages; add [stages.NAME]{alternative}")

    objectives = {name: own.get("objective", "ce") for name, own in tables.items()}
    for name, objective in objectives.items():
        _refuse_unused(own_keys[name], [objective], f"{origin}: {name}")
    _refuse_unused(_keys_set(shared), list(objectives.values()), f"{origin}: training")
    return recipe


def _refuse_nesting(text: str, origin: object) -> None:
    """The parser would recurse until Python stops it."""
    depth = 0
    for number, line in enumerate(text.split("\n"), 1):
        for opening, closing in _BRACKETS.findall(line):
            depth = max(0, depth + bool(opening) - bool(closing))
            if depth > _DEEPEST:
                raise MnmtError(f"{origin}, line {number}, nests more than {_DEEPEST} arrays or tables")


def _keys_set(table: dict[str, Any]) -> list[str]:
    """A key that is zero or false asks for nothing, so it does not count."""
    return [key for key, value in table.items() if value]


def _inherit(own: dict[str, Any], shared: dict[str, Any]) -> None:
    """Gives a stage's table the keys of [training] that it lacks. The tables within merge key by key."""
    for key, table in own.items():
        if isinstance(table, dict) and isinstance(shared.get(key), dict):
            own[key] = shared[key] | table
    replaced = {_RIVALS[key] for key in own if key in _RIVALS}
    for key, value in shared.items():
        if key not in replaced:
            own.setdefault(key, value)


def _refuse_unused(keys: Sequence[str], objectives: Sequence[str], table: str) -> None:
    """A key that only other objectives read would be ignored in silence."""
    unused = chosen.keys_of(chosen.names("objective")) - chosen.keys_of(objectives)
    if wrong := sorted(unused.intersection(keys)):
        names = " or ".join(f'"{name}"' for name in dict.fromkeys(objectives))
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
    _refuse_nesting(text, "an override")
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
