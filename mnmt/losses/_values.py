"""Checks on the Python values that a loss is given. Each error names the argument and what it held."""

import math
import numbers
from collections.abc import Sequence
from typing import Any


def number(name: str, value: float) -> float:
    """`value`, if it is finite and not negative."""
    if type(value) is not float and not _is_a(numbers.Real, value):  # an abstract class is slow to ask
        raise TypeError(f"{name} must be a Python number, got {value!r}")
    if not 0 <= value < math.inf:
        raise ValueError(f"{name} must be finite and not negative, got {value}")
    return float(value)


def positive(name: str, value: float) -> float:
    """`value`, if it is finite and above 0."""
    if number(name, value) == 0:
        raise ValueError(f"{name} must be more than 0, got {value}")
    return float(value)


def share(name: str, value: float) -> float:
    """`value`, if it is from 0 to 1."""
    if number(name, value) > 1:
        raise ValueError(f"{name} must be at most 1, got {value}")
    return float(value)


def pair(name: str, values: Sequence[float]) -> tuple[float, float]:
    """One `number` for each side."""
    if not isinstance(values, Sequence) or len(values) != 2:
        raise TypeError(f"{name} must be two numbers, one for each side, got {values!r}")
    return number(f"{name}[0]", values[0]), number(f"{name}[1]", values[1])


def check_choice(name: str, value: Any, choices: Sequence[str]) -> None:
    """Refuses a value that is none of the choices."""
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}")


def check_flag(name: str, value: Any) -> None:
    """Refuses a value that is only truthy or falsy."""
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, got {value!r}")


def is_integer(value: object) -> bool:
    """Whether it is an integer of Python's or numpy's, and not a bool."""
    return type(value) is int or _is_a(numbers.Integral, value)


def _is_a(kind: type, value: object) -> bool:
    return isinstance(value, kind) and not isinstance(value, bool)
