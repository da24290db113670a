"""A stage's log: JSON lines, TensorBoard events and lines for the terminal."""

import contextlib
import json
import math
from collections.abc import Callable, Iterator
from pathlib import Path

from mnmt import storage
from mnmt.terminal import console

FILE_NAME = "log.jsonl"
_NOT_PRINTED = {"ce", "learning_rate", "gradient_norm", "loss_scale"}  # to keep the terminal's lines short
Record = Callable[[str, int, dict[str, float]], None]  # "train" or "valid", the update, the values


def _update_of(line: str) -> float:
    try:
        return json.loads(line)["update"]
    except (ValueError, KeyError, TypeError):  # a damaged log is no reason not to resume
        return math.inf


def _drop_after(path: Path, update: int) -> None:
    whole_lines = path.read_text(encoding="utf-8", errors="replace").split("\n")[:-1]
    kept = "".join(f"{line}\n" for line in whole_lines if _update_of(line) <= update)
    with storage.replacing(path) as partial:
        partial.write_text(kept, encoding="utf-8")


def _figures(values: dict[str, float]) -> str:
    """For the terminal, which is not shown zeros."""
    figures = []
    for name, value in values.items():
        if value and name not in _NOT_PRINTED:
            decimals = 0 if value > 999 else 3
            figures.append(f"{name} {value:.{decimals}f}")
    return "  ".join(figures)


@contextlib.contextmanager
def open_journal(folder: Path, resumed_at: int) -> Iterator[Record]:
    """Drops what was logged after the checkpoint, since those updates will be done again."""
    from torch.utils.tensorboard import SummaryWriter  # slow to import, and only the leading process needs it

    path = folder / FILE_NAME
    if path.exists():
        _drop_after(path, resumed_at)

    with (
        path.open("a", encoding="utf-8", buffering=1) as file,
        SummaryWriter(folder / "tensorboard", purge_step=resumed_at + 1) as events,
    ):

        def record(split: str, update: int, values: dict[str, float]) -> None:
            file.write(json.dumps({"split": split, "update": update, **values}) + "\n")
            for name, value in values.items():
                events.add_scalar(f"{split}/{name}", value, update)
            console.print(f"{folder.name} {split} {update:>6}  {_figures(values)}")

        yield record
