"""A run: one output folder, with its recipe, its prepared data and a folder for each stage."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import filelock
import torch

from mnmt import storage
from mnmt.data.prepare import prepare_data
from mnmt.data.prepared import PreparedData
from mnmt.errors import MnmtError
from mnmt.model.folder import CARD, Card, Model
from mnmt.settings import differences, validate
from mnmt.terminal import console
from mnmt.training import checkpoint, world
from mnmt.training.loop import StageTrainer
from mnmt.training.recipe import Recipe

FILE_NAME = "run.json"
_HARMLESS = {"log_every", "save_every", "keep_snapshots"}  # these change no weight


def read_recipe(out: Path) -> Recipe:
    return validate(Recipe, storage.read_json(out / FILE_NAME, "run")["recipe"], out / FILE_NAME)


def prepare(recipe: Recipe, out: str | os.PathLike[str], *, allow_changes: bool = False) -> None:
    """Learns the vocabulary and encodes the text into `out`/data. `train` does this itself if it is not done."""
    out = Path(out)
    claim(recipe, out)
    with _exclusively(out):
        recipe = _reconcile(read_recipe(out), recipe, out, allow_changes)
        prepare_data(recipe.data, out / "data")
        _write_recipe(recipe, out)


def train(
    recipe: Recipe,
    out: str | os.PathLike[str],
    *,
    stages: Sequence[str] = (),
    device: str = "auto",
    allow_changes: bool = False,
) -> None:
    """Trains the recipe's stages, or those named, into `out`. Called again, it resumes.

    Each stage leaves its best model in `out`/NAME. `allow_changes` lets a stage that has begun go on with other
    settings. Under `torchrun`, every process calls this, and all must see the same `out`.
    """
    out = Path(out)
    if unknown := [name for name in stages if name not in recipe.stages]:
        raise MnmtError(f"there is no stage {unknown[0]!r}; the recipe has {', '.join(recipe.stages)}")
    with world.join(device) as processes:
        with processes.together():
            if processes.leads:
                prepare(recipe, out, allow_changes=allow_changes)
        for name in recipe.stages:
            if name in stages or not stages:
                _train_stage(recipe, out, name, processes)


def _train_stage(recipe: Recipe, out: Path, name: str, processes: world.World) -> None:
    with contextlib.ExitStack() as stack:
        with processes.together():
            if processes.leads:
                (out / name).mkdir(exist_ok=True)
                stack.enter_context(_exclusively(out / name))
        with processes.together():
            data = PreparedData(out / "data")
            trainer = StageTrainer(recipe, out / name, _first_model(recipe, out, name, data), data, processes)
        if not trainer.finished:
            trainer.run()
        if processes.leads:
            progress = trainer.progress
            console.print(
                f"{name}: finished at update {progress.update}. The best, at update {progress.best_update} with "
                f"validation loss {progress.best_loss:.3f}, is in {out / name}"
            )


def _first_model(recipe: Recipe, out: Path, name: str, data: PreparedData) -> Model:
    """Fresh, or with the best weights of the stage that this one starts from."""
    directions = sorted({f"{stream.source}-{stream.target}" for stream in data.streams("train")})
    card = Card(model=recipe.model, max_length=recipe.data.max_length, directions=directions, decoding=recipe.decoding)
    torch.manual_seed(recipe.seed)
    model, parent = Model.new(card, data.vocabulary), recipe.stages[name].start_from
    if (out / name / CARD).exists():
        _check_vocabulary(Model.load(out / name), model, out / name)
    if parent is not None and not _has_begun(out, name):
        if not (_has_begun(out, parent) and checkpoint.read_progress(out / parent).finishes(recipe.stages[parent])):
            raise MnmtError(f"stage {name} starts from {parent}, which has not finished; train that first")
        start = Model.load(out / parent)
        _check_vocabulary(start, model, out / parent)
        model.set_weights(start.network.state_dict(), out / parent)
    return model


def _check_vocabulary(stored: Model, model: Model, origin: Path) -> None:
    if stored.vocabulary.pieces != model.vocabulary.pieces:
        raise MnmtError(
            f"{origin} was trained with another vocabulary than the prepared data's; choose another output folder"
        )


def claim(recipe: Recipe, out: Path) -> None:
    """Makes `out` a run's folder, unless it is one already or holds something else."""
    if not (out / FILE_NAME).exists():
        (out / f".{FILE_NAME}.partial").unlink(missing_ok=True)
        storage.refuse_to_overwrite(out)
        out.mkdir(parents=True, exist_ok=True)
        _write_recipe(recipe, out)


def _write_recipe(recipe: Recipe, out: Path) -> None:
    values = recipe.model_dump(mode="json")
    values["data"]["folder"] = str(recipe.data.folder.expanduser().absolute())
    storage.write_json(out / FILE_NAME, "run", {"recipe": values})


def _has_begun(out: Path, stage: str) -> bool:
    return (out / stage / checkpoint.FILE_NAME).exists()


def _reconcile(old: Recipe, new: Recipe, out: Path, allow_changes: bool) -> Recipe:
    """The recipe to record: the new one, with the trained stages that it no longer lists. Refuses another run's."""
    begun = {name: stage for name, stage in old.stages.items() if _has_begun(out, name) or (out / name / CARD).exists()}
    if not begun:
        return new
    (before, after) = (
        r.model_dump(mode="json", exclude={"stages": True, "decoding": True, "data": {"folder", "test"}})
        for r in (old, new)
    )
    if fixed := differences(before, after):
        raise MnmtError(f"{out} holds another run. Changed: {'; '.join(fixed)}. Choose another output folder.")
    changes = [
        line
        for name, stage in begun.items()
        for line in differences(
            stage.model_dump(exclude=_HARMLESS),
            new.stages.get(name, stage).model_dump(exclude=_HARMLESS),
            f"stages.{name}",
        )
    ]
    if changes and not allow_changes:
        raise MnmtError(
            f"{out} holds another run. Changed: {'; '.join(changes)}. Choose another output folder, or pass "
            "--allow-changes to go on from its checkpoints with the new settings."
        )
    return new.model_copy(update={"stages": begun | new.stages})


@contextlib.contextmanager
def _exclusively(folder: Path) -> Iterator[None]:
    """The system frees the lock when its process ends, however it ends."""
    lock = filelock.FileLock(folder / ".lock")
    try:
        lock.acquire(timeout=5)
    except filelock.Timeout:
        raise MnmtError(f"another process is writing to {folder}") from None
    try:
        yield
    finally:
        lock.release()
