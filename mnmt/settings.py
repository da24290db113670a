"""Typed settings, whose errors name the key and suggest the right one."""

import difflib
from typing import Any, ClassVar, TypeVar

import pydantic

from mnmt.errors import MnmtError


class Settings(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)
    #: Keys of the file that are no fields, for the advice on a misspelt one.
    folded_keys: ClassVar[tuple[str, ...]] = ()

    @pydantic.model_validator(mode="before")
    @classmethod
    def _know_every_key(cls, values: Any) -> Any:
        for key in values if isinstance(values, dict) else ():
            if key not in cls.model_fields:
                known = [*cls.model_fields, *cls.folded_keys]
                close = difflib.get_close_matches(key, known, n=1)
                advice = f"did you mean {close[0]!r}?" if close else f"the keys are {', '.join(known)}"
                raise ValueError(f"unknown key {key!r}; {advice}")
        return values


S = TypeVar("S", bound=pydantic.BaseModel)


def validate(kind: type[S], values: Any, origin: object) -> S:
    try:
        return kind.model_validate(values)
    except pydantic.ValidationError as error:
        raise MnmtError(f"{origin}: " + "\n  ".join(map(_describe, error.errors()))) from None


def _describe(problem: Any) -> str:
    message = problem["msg"].removeprefix("Value error, ")
    if problem["type"] == "list_type":
        message += ', such as ["a", "b"]'
    if not isinstance(problem["input"], dict):
        message += f" (got {problem['input']!r})"
    return f"{'.'.join(map(str, problem['loc']))}: {message}".removeprefix(": ")


def changes(stored: Any, given: Settings, origin: object, *, path: str = "", free: Any = None) -> list[str]:
    """How the given settings differ in meaning from those that an earlier run stored, as a dump or as settings.

    The stored ones are read as today's class, so a key that has been added since has its default. `free` names the keys
    that may change, as for pydantic's `exclude`.
    """
    before = validate(type(given), stored, origin).model_dump(mode="json", exclude=free)
    return differences(before, given.model_dump(mode="json", exclude=free), path)


def differences(old: Any, new: Any, path: str = "") -> list[str]:
    """Between two nested dictionaries, as `key: old → new`."""
    if isinstance(old, dict) and isinstance(new, dict):
        return [line for key in old | new for line in differences(old.get(key), new.get(key), f"{path}.{key}")]
    return [] if old == new else [f"{path.lstrip('.')}: {old} → {new}"]
