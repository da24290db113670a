"""A stage's folder: whether the stage has finished, and the models that it keeps beside its checkpoint."""

from pathlib import Path

from mnmt import storage
from mnmt.errors import MnmtError
from mnmt.model.folder import CARD, Model, model_files
from mnmt.terminal import console
from mnmt.training import checkpoint, journal, snapshots
from mnmt.training.stage import Stage

#: A finished stage's checkpoint may be removed. This file tells an unfinished stage that lost its own from such a one.
UNFINISHED = "UNFINISHED"


def mark_unfinished(folder: Path) -> None:
    """Before a stage's first update, and before it trains on."""
    if not (folder / UNFINISHED).exists():
        with storage.replacing(folder / UNFINISHED) as partial:
            partial.write_text("This stage has not finished. A model here is only its best so far.\n", encoding="utf-8")


def mark_finished(folder: Path) -> None:
    """After its last checkpoint."""
    with storage.writing(folder):
        (folder / UNFINISHED).unlink(missing_ok=True)


def has_finished(folder: Path) -> bool:
    """The checkpoint knows. Without one, a stage has finished if it has a model and is not marked otherwise."""
    stored = checkpoint.read_header(folder)
    if stored is not None:
        return stored.progress.has_finished(stored.stage)
    return (folder / CARD).exists() and not (folder / UNFINISHED).exists()


def is_only_a_model(folder: Path) -> bool:
    """Whether the stage has finished, and its checkpoint was removed to save space. It is then kept as it is."""
    return not (folder / checkpoint.FILE_NAME).exists() and has_finished(folder)


def check_whole(folder: Path) -> None:
    """Raises if the stage can neither go on nor count as finished, because files of it were removed."""
    stored = checkpoint.read_header(folder)
    if stored is None:
        if (folder / CARD).exists() and (folder / UNFINISHED).exists():
            raise MnmtError(
                f"stage {folder.name} has not finished, and its checkpoint is gone. To train it from its start, remove "
                f"{folder}. To take its best model so far as its result, remove {folder / UNFINISHED}."
            )
        return
    missing = [path for path in model_files(folder) if not path.exists() and path.name != CARD]  # a card is rewritten
    if missing and stored.progress.best_score is not None:
        raise MnmtError(
            f"stage {folder.name} has lost its best model: there is no {missing[0]}. Put it back, or remove {folder} "
            "to train the stage from its start."
        )


def warn_if_cut_short(folder: Path, stage: Stage) -> None:
    """Of a stage that is only a model. It may never have been marked as unfinished, so its log is the evidence."""
    if stage.patience or stage.epochs or not is_only_a_model(folder):
        return
    logged = [entry["update"] for entry in journal.read(folder)]
    if logged and max(logged) < stage.updates:
        console.print(
            f"warning: the log of stage {folder.name} ends at update {max(logged)} of {stage.updates}, but with no "
            f"checkpoint its model is taken as it is. To train it from its start, remove {folder}."
        )


def save_models(folder: Path, model: Model, stage: Stage, progress: checkpoint.Progress) -> None:
    """After a validation. The folder itself always holds the best model so far."""
    update = progress.update
    if update == progress.best_update:
        model.save(folder)
    if update in progress.best_snapshots:
        snapshots.save(folder / snapshots.BEST, model, update)
    if stage.keep_snapshots and update > 0:
        snapshots.save(folder / snapshots.LATEST, model, update)
        snapshots.keep_latest(folder / snapshots.LATEST, stage.keep_snapshots, update)


def drop_beaten_snapshots(folder: Path, stage: Stage, progress: checkpoint.Progress) -> None:
    """After a checkpoint and not before, so that no checkpoint names a snapshot that is gone."""
    if stage.keep_best and progress.best_snapshots:
        snapshots.keep_only(folder / snapshots.BEST, progress.best_snapshots)
