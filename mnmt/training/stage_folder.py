"""A stage's folder. It is itself the stage's best model, and also has its checkpoint, snapshots and log."""

import contextlib
import dataclasses
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from pathlib import Path

from torch import Tensor

from mnmt.model.folder import CARD, Model, model_files
from mnmt.support import storage
from mnmt.support.errors import MnmtError
from mnmt.support.settings import validate
from mnmt.training.progress import Header, Progress
from mnmt.training.stage import Stage

CHECKPOINT = "last.safetensors"
#: A finished stage's checkpoint may be removed. This file tells an unfinished stage that lost its own from such a one.
UNFINISHED = "UNFINISHED"


@dataclasses.dataclass(frozen=True)
class Snapshots:
    """Models from along the way, for `mnmt average`. Each is a folder that is named for its update."""

    path: Path

    def of(self, update: int) -> Path:
        """Where the snapshot of that update is."""
        return self.path / f"{update:08}"

    def updates(self) -> list[int]:
        """Those that have a snapshot, in order. A folder that the user named is not a snapshot."""
        return sorted(int(path.name) for path in self.path.glob("[0-9]" * 8))

    def save(self, model: Model, update: int) -> None:
        """In place of one of that update from before a restart."""
        storage.remove(self.of(update))
        with storage.replacing(self.of(update)) as partial:
            model.save(partial)

    def remove(self, updates: Collection[int]) -> None:
        """Each goes in one step."""
        for update in updates:
            storage.remove(self.of(update))


class StageFolder:
    """Only the process that holds its lock writes to it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.name = path.name
        self.latest = Snapshots(path / "snapshots")
        self.best = Snapshots(path / "best")

    def header(self) -> Header | None:
        """That of its checkpoint, which a stage has from before its first update."""
        path = self.path / CHECKPOINT
        if not path.exists():
            return None
        try:
            text = storage.read_header(path)
        except storage.DamagedError as error:
            raise MnmtError(
                f"{error}. Put a copy back, or remove the file. A stage that had finished needs no checkpoint."
            ) from None
        return validate(Header, storage.unstamp("checkpoint", text, path), path)

    def tensors(self) -> dict[str, Tensor]:
        """Those of its checkpoint."""
        return storage.read_tensors(self.path / CHECKPOINT)

    def has_model(self) -> bool:
        """It has one from its first validation on."""
        return (self.path / CARD).exists()

    def has_begun(self) -> bool:
        """Whether it has a checkpoint or a model."""
        return (self.path / CHECKPOINT).exists() or self.has_model()

    def has_finished(self) -> bool:
        """The checkpoint knows. Without one, a stage has finished if it has a model and is not marked otherwise."""
        if stored := self.header():
            return stored.progress.has_finished(stored.stage)
        return self.has_model() and not (self.path / UNFINISHED).exists()

    def is_only_a_model(self) -> bool:
        """Whether the stage has finished, and its checkpoint was removed to save space. It is then kept as it is."""
        return not (self.path / CHECKPOINT).exists() and self.has_finished()

    def outcome(self, stage: Stage) -> str:
        """How the stage ended, and which model it delivers."""
        stored = self.header()
        if stored is None:
            return f"it has no checkpoint to go on from. Its model is in {self.path}"
        progress = stored.progress
        best_by = stage.validation.best_by
        ending = f"finished at update {progress.update}"
        if progress.update < stage.updates and progress.is_out_of_patience(stage):
            ending = (
                f"stopped early at update {progress.update} of {stage.updates}, since {progress.stale_validations} "
                f"validations in a row found no better model (patience = {stage.patience})"
            )
        if best_by == "update":
            return f"{ending}. Its last model is in {self.path}"
        best = f"The best, at update {progress.best_update} with validation {best_by} {progress.best_score:.3f},"
        if progress.best_update > 0:
            return f"{ending}. {best} is in {self.path}"
        latest = f" The latest trained one is in {self.latest.path}." if stage.keep_snapshots else ""
        return (
            f"{ending}. {best} is in {self.path}\n"
            f"warning: no update of stage {self.name} improved the validation {best_by}, so its model is the "
            f"one that it started from.{latest} In a new run, lower learning_rate, choose another figure with "
            "validation.best_by, or set validation.keep_start = false."
        )

    def check_whole(self) -> None:
        """Raises if the stage can neither go on nor count as finished, because files of it were removed."""
        stored = self.header()
        if stored is None and self.has_model() and not self.has_finished():
            raise MnmtError(
                f"stage {self.name} has not finished, and its checkpoint is gone. To train it from its start, remove "
                f"{self.path}. To take its best model so far as its result, remove {self.path / UNFINISHED}."
            )
        missing = [
            path for path in model_files(self.path) if not path.exists() and path.name != CARD
        ]  # it is rewritten
        if stored and missing and stored.progress.best_score is not None:
            raise MnmtError(
                f"stage {self.name} has lost its best model: there is no {missing[0]}. Put it back, or remove "
                f"{self.path} to train the stage from its start."
            )

    def mark_unfinished(self) -> None:
        """Before a stage's first update, and before it trains on."""
        if not (self.path / UNFINISHED).exists():
            with storage.replacing(self.path / UNFINISHED) as partial:
                partial.write_text("This stage has not finished. A model here is only its best so far.\n", "utf-8")

    def mark_finished(self) -> None:
        """After its last checkpoint."""
        with storage.writing(self.path):
            (self.path / UNFINISHED).unlink(missing_ok=True)

    def save_models(self, model: Model, stage: Stage, progress: Progress) -> None:
        """After a validation."""
        update = progress.update
        if update == progress.best_update:
            model.save(self.path)
        if update in progress.best_snapshots:
            self.best.save(model, update)
        if stage.keep_snapshots and update > 0:
            self.latest.save(model, update)
            self.latest.remove([each for each in self.latest.updates() if each <= update][: -stage.keep_snapshots])

    @contextlib.contextmanager
    def saving_checkpoint(
        self, header: Header, like: Mapping[str, Tensor]
    ) -> Iterator[Callable[[Iterable[Tensor]], None]]:
        """As `storage.writing_tensors`. Beaten snapshots go after it, so that no checkpoint names one that is gone."""
        text = storage.stamp("checkpoint", header.model_dump())
        with storage.writing_tensors(self.path / CHECKPOINT, like, text) as write:
            yield write
        if header.stage.keep_best and header.progress.best_snapshots:
            self.best.remove(set(self.best.updates()) - header.progress.best_snapshots.keys())
