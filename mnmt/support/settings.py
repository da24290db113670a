"""Typed settings, whose errors name the key and suggest the right one."""

import difflib
from collections.abc import Mapping
from typing import Any, ClassVar, TypeVar

import pydantic

from mnmt.support.errors import MnmtError


class Settings(pydantic.BaseModel):
    """Frozen, with no unknown key and no number that is not finite."""

    model_config = pydantic.ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)
    #: Keys of the file that are no fields, for the advice on a misspelt one.
    folded_keys: ClassVar[tuple[str, ...]] = ()

    @pydantic.model_validator(mode="before")
    @classmethod
    def _know_every_key(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values  # pydantic takes it, or says what is wrong
        for key in values:
            if key not in cls.model_fields:
                raise ValueError(f"unknown key {key!r}; {advice(key, [*cls.model_fields, *cls.folded_keys], 'keys')}")
        return values


def advice(unknown: str, known: list[str], plural: str) -> str:
    """The known name that is close to an unknown one, or else all of them."""
    if close := difflib.get_close_matches(unknown, known, n=1):
        return f"did you mean {close[0]!r}?"
    return f"the {plural} are {', '.join(known)}"


S = TypeVar("S", bound=pydantic.BaseModel)


def validate(kind: type[S], values: Any, origin: object) -> S:
    """Reads `values` as `kind`. The error has a line for each problem, and starts with `origin`, such as the file."""
    try:
        return kind.model_validate(values)
    except pydantic.ValidationError as error:
        problems = "\n  ".join(_describe(problem) for problem in error.errors())
        raise MnmtError(f"{origin}: {problems}") from None


def _describe(problem: Any) -> str:
    """One of pydantic's errors, as `path.to.key: what is wrong (got value)`."""
    message = problem["msg"].removeprefix("Value error, ")
    if problem["type"] == "list_type":
        message += ', such as ["a", "b"]'
    if not isinstance(problem["input"], dict):
        message += f" (got {problem['input']!r})"
    path = ".".join(str(step) for step in problem["loc"])
    return f"{path}: {message}" if path else message


def with_defaults(settings: S, **values: Any) -> S:
    """A copy with these values, in which a key that was left out still counts as left out."""
    return type(settings).model_construct(set(settings.model_fields_set), **(dict(settings) | values))


def keeping_left_out(given: S, stored: S, said: Mapping[str, Any]) -> S:
    """`given`, with the stored value of each key that it leaves out, if that was left out then too.

    `said` has the keys that were not left out when `stored` was given, nested as in a dump.
    """
    values = {}
    for key, value in given:
        old = getattr(stored, key)
        if key in given.model_fields_set or (isinstance(value, Settings) and isinstance(old, Settings)):
            values[key] = _within(value, old, said.get(key) or {})
        elif key not in said:
            values[key] = old
    return with_defaults(given, **values)


def _within(given: Any, stored: Any, said: Any) -> Any:
    """`keeping_left_out` for each table in a value."""
    if isinstance(given, Settings) and isinstance(stored, Settings):
        return keeping_left_out(given, stored, said)
    if isinstance(given, dict) and isinstance(stored, dict):
        return {name: _within(each, stored.get(name), said.get(name, {})) for name, each in given.items()}
    if isinstance(given, list) and isinstance(stored, list) and len(given) == len(stored) == len(said):
        return list(map(_within, given, stored, said))
    return given


def changes(stored: Any, given: Settings, origin: object, *, path: str = "", free: Any = None) -> list[str]:
    """How the given settings differ in meaning from those that an earlier run stored, as a dump or as settings.

    `free` names the keys that may change, as for pydantic's `exclude`.
    """
    before = validate(type(given), stored, origin).model_dump(mode="json", exclude=free)
    now = given.model_dump(mode="json", exclude=free)
    return differences(before, now, path)


def differences(old: Any, new: Any, path: str = "") -> list[str]:
    """Between two nested dictionaries, as lines of `path.to.key: old → new`. A key that is absent counts as None."""
    if isinstance(old, dict) and isinstance(new, dict):
        lines = []
        for key in old | new:
            lines += differences(old.get(key), new.get(key), f"{path}.{key}")
        return lines
    if old == new:
        return []
    return [f"{path.lstrip('.')}: {old} → {new}"]
