"""The error for what a user can put right."""

import importlib
from types import ModuleType


class MnmtError(Exception):
    """Bad input or a failed run. The message says what was wrong, where, and what to do."""


def import_extra(module: str, extra: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise MnmtError(
            f'this needs the "{extra}" extra: pip install ".[{extra}]" in mnmt\'s checkout ({error})'
        ) from error
