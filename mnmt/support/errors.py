"""The error for what a user can put right."""

import importlib
from pathlib import Path
from types import ModuleType


class MnmtError(Exception):
    """Bad input or a failed run. The message says what was wrong, where, and what to do."""


def is_out_of_memory(error: BaseException) -> bool:
    """Whether Python, numpy or torch failed to allocate. On a CPU, torch says so only in a RuntimeError's text."""
    if isinstance(error, RuntimeError):
        return type(error).__name__ == "OutOfMemoryError" or "DefaultCPUAllocator" in str(error)
    return isinstance(error, MemoryError)


def refuse_missing_folder(name: str) -> None:
    """Of a name that may be a folder or a model on the Hugging Face Hub, where it can only be meant as a folder."""
    path = Path(name).expanduser()
    if not path.is_dir() and (name.startswith((".", "/", "~")) or len(path.parts) > 2):
        raise MnmtError(f"there is no folder {name}")


def import_extra(module: str, extra: str) -> ModuleType:
    """Imports an optional dependency, or says which extra installs it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise MnmtError(
            f'this needs the "{extra}" extra: pip install ".[{extra}]" in mnmt\'s checkout ({error})'
        ) from error
