"""A stage's log: JSON lines, TensorBoard events and lines for the terminal."""

import collections
import contextlib
import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

from mnmt.support import storage
from mnmt.support.terminal import console
from mnmt.support.world import World

FILE_NAME = "log.jsonl"
_NOT_PRINTED = {
    "ce",
    "learning_rate",
    "gradient_norm",
    "loss_scale",
    "seconds_per_update",
}  # to keep the terminal's lines short


def read(folder: Path) -> list[dict[str, Any]]:
    """The entries of a stage's log. A line that is damaged, or still being written, is passed over."""
    path = folder / FILE_NAME
    if not path.exists():
        return []
    with storage.reading(path):
        whole_lines = path.read_bytes().split(b"\n")[:-1]
    entries = []
    for line in whole_lines:
        with contextlib.suppress(ValueError):
            entries.append(json.loads(line))
    return [entry for entry in entries if isinstance(entry, dict) and isinstance(entry.get("update"), int)]


def seconds_per_update(folder: Path) -> float | None:
    """The mean over a stage's training, without its validations and checkpoints. None if the log does not have it."""
    timed = [entry for entry in read(folder) if "seconds_per_update" in entry]
    if not timed:
        return None
    # Each entry is the mean since the one before, and the last may stand for fewer updates.
    spans = [entry["update"] - before["update"] for before, entry in itertools.pairwise([{"update": 0}, *timed])]
    return sum(span * entry["seconds_per_update"] for span, entry in zip(spans, timed, strict=True)) / sum(spans)


class Journal:
    """Every rank calls it, and the leading one writes. Nothing is buffered, so a full disk is an error of the call."""

    def __init__(self, folder: Path, world: World) -> None:
        self.folder = folder
        self.world = world
        self._tensorboard: Any = None

    @contextlib.contextmanager
    def open(self, update: int) -> Iterator[None]:
        """Drops what was logged after the checkpoint of that update, since it will be done again."""
        first_dropped = update + 1 if update else 0  # the validation of update 0 comes after its checkpoint
        try:
            self.world.lead(lambda: self._drop_from(first_dropped))
            yield
        finally:
            if self._tensorboard is not None:
                with contextlib.suppress(OSError):  # every entry has been flushed, or its failure has been raised
                    self._tensorboard.close()

    def record(self, split: Literal["train", "valid"], update: int, values: dict[str, float], note: str = "") -> None:
        """Logs these figures. A name such as loss/en-de is of one direction, or of one group of them."""
        self.world.lead(lambda: self._write(split, update, values, note))

    def _drop_from(self, update: int) -> None:
        from torch.utils.tensorboard import SummaryWriter  # slow to import, and only the leading rank needs it

        path = self.folder / FILE_NAME
        if path.exists():
            kept = [entry for entry in read(self.folder) if entry["update"] < update]
            with storage.replacing(path) as partial:
                partial.write_text("".join(f"{json.dumps(entry)}\n" for entry in kept), encoding="utf-8")
        with storage.writing(self.folder / "tensorboard"):
            self._tensorboard = SummaryWriter(str(self.folder / "tensorboard"), purge_step=update)

    def _write(self, split: str, update: int, values: dict[str, float], note: str) -> None:
        path = self.folder / FILE_NAME
        with storage.writing(path), path.open("a", encoding="utf-8") as file:
            file.write(json.dumps({"split": split, "update": update, **values}) + "\n")
        with storage.writing(self.folder / "tensorboard"):
            for name, value in values.items():
                self._tensorboard.add_scalar(f"{split}/{name}", value, update)
            self._tensorboard.flush()
        console.print(f"{self.folder.name} {split} {update:>6}  {_overall_figures(values)}  {note}".rstrip())
        for line in _figures_by_direction(values):
            console.print(f"  {line}")


def _overall_figures(values: dict[str, float]) -> str:
    figures = []
    for name, value in values.items():
        is_absent = name == "kl" and value == 0  # plain cross-entropy has no such term
        if "/" in name or name in _NOT_PRINTED or is_absent:
            continue
        decimals = 0 if value > 999 else 3
        figures.append(f"{name} {value:.{decimals}f}")
    return "  ".join(figures)


def _figures_by_direction(values: dict[str, float]) -> list[str]:
    """A line for each metric that was measured in more than one direction."""
    figures = collections.defaultdict(list)
    for name, value in values.items():
        metric, _, direction = name.partition("/")
        if direction:
            decimals = 3 if metric == "loss" else 1
            figures[metric].append(f"{direction} {value:.{decimals}f}")
    return [f"{metric}: {'  '.join(own)}" for metric, own in figures.items() if len(own) > 1]
