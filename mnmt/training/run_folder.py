"""A run's output folder: whose it is, and whether a recipe may go on with it. run.json holds the last one given."""

import hashlib
import json
import os
from pathlib import Path
from typing import Any

from mnmt import storage
from mnmt.data.corpus import training_files
from mnmt.data.prepare import version_advice
from mnmt.data.prepared import PreparedData
from mnmt.errors import MnmtError
from mnmt.model.folder import CARD, weights_digest
from mnmt.settings import changes, validate
from mnmt.terminal import console
from mnmt.training import checkpoint
from mnmt.training.recipe import Recipe
from mnmt.training.stage import Stage

FILE_NAME = "run.json"
HARMLESS = {"log_every", "save_every", "keep_snapshots", "keep_best", "plain"}  # no weight changes, but by rounding


def claim(recipe: Recipe, out: Path) -> None:
    """Makes `out` a run's folder, unless it is one already or holds something else."""
    if (out / FILE_NAME).exists():
        return
    try:
        storage.refuse_to_overwrite(out)  # before the lock, which would leave a file among the user's
    except MnmtError:
        if not (out / FILE_NAME).exists():  # another process may have claimed it in this instant
            raise
    with storage.exclusively(out, wait=True):
        if not (out / FILE_NAME).exists():
            write_recipe(recipe, out)


def read_recipe(out: Path) -> Recipe:
    """The recipe that the run was last given. A relative data folder is taken from `out`."""
    path = out / FILE_NAME
    recipe = validate(Recipe, storage.read_json(path, "run")["recipe"], path)
    data = recipe.data.model_copy(update={"folder": out / recipe.data.folder})
    return recipe.model_copy(update={"data": data})


def write_recipe(recipe: Recipe, out: Path, data: PreparedData | None = None) -> None:
    """Writes run.json. Without `data`, what the file says of the prepared data stays.

    Resuming needs no text, so a data folder that has none does not replace the one that `evaluate` will need.
    """
    folder = recipe.data.folder.expanduser().absolute()
    if (out / "data").exists() and not training_files(recipe.data)[0].exists():
        console.print(f"warning: the text is not in {folder}; going on with the prepared data")
        folder = read_recipe(out).data.folder.absolute()
    values = recipe.model_dump(mode="json")
    values["data"]["folder"] = _stored_folder(folder, out)
    content = {
        "recipe": values,
        "initial_weights": _initial_weights(recipe),
        "prepared_data": _data_digest(data) if data else _stored(out, "prepared_data"),
    }
    storage.write_json(out / FILE_NAME, "run", content)


def _stored(out: Path, key: str) -> Any:
    """A value of run.json. It is None if there is no such file yet, or the file is older than the key."""
    path = out / FILE_NAME
    return storage.read_json(path, "run").get(key) if path.exists() else None


def _stored_folder(folder: Path, out: Path) -> str:
    """Relative to `out` for text that belongs to the run, or to a run around it, so that the two can move together."""
    run = out.resolve()
    text = folder.resolve()
    if text.is_relative_to(run) or (run.is_relative_to(text) and (text / FILE_NAME).exists()):
        return os.path.relpath(text, run)
    return str(folder)


def has_begun(out: Path) -> bool:
    """Whether any stage has a checkpoint or a model."""
    return any(out.glob(f"*/{checkpoint.FILE_NAME}")) or any(out.glob(f"*/{CARD}"))


def _is_in_use(out: Path) -> bool:
    """Whether a stage has begun, or a process is about to begin one."""
    return has_begun(out) or any(storage.is_locked(out / name) for name in read_recipe(out).stages)


def check_same_run(recipe: Recipe, out: Path, allow_changes: bool) -> None:
    """Raises if this recipe cannot go on with what `out` has trained so far, or is about to train."""
    if _is_in_use(out):
        check_same_model(recipe, out)
    for name, stage in recipe.stages.items():
        check_same_stage(stage, out / name, allow_changes)


def check_same_model(recipe: Recipe, out: Path) -> None:
    """Raises if what all stages share, which is the data, the model and the seed, is not that of run.json."""
    free: Any = {"stages": True, "decoding": True, "initial_model": True, "data": {"folder", "test"}}
    changed = changes(read_recipe(out), recipe, out / FILE_NAME, free=free)
    if _stored(out, "initial_weights") != _initial_weights(recipe):
        changed.append("the weights of initial_model")
    if changed:
        raise _another_run(out, changed, version_advice(changed, out))


def check_same_data(data: PreparedData, out: Path) -> None:
    """Raises if the data was prepared anew, and is not what the run's stages were trained on."""
    if _stored(out, "prepared_data") not in (None, _data_digest(data)) and _is_in_use(out):
        raise MnmtError(
            f"{out} was trained on other text, or with another vocabulary, than {data.folder} now holds. "
            f"Choose another output folder, or put the old text back and remove {data.folder}."
        )


def _data_digest(data: PreparedData) -> str:
    """It is the same for the same text and vocabulary, wherever and whenever they were prepared."""
    # The counts, since what cleaning leaves out may depend on the test sets too.
    bitexts = [(shard.sha256, shard.pairs) for shard in data.manifest.shards]
    texts = [(shard.digests, shard.examples) for shard in data.manifest.monolingual]
    return hashlib.sha256(json.dumps([bitexts, texts, data.vocabulary.pieces]).encode()).hexdigest()


def check_same_stage(stage: Stage, folder: Path, allow_changes: bool) -> None:
    """A stage's settings are those in its checkpoint, which it has from before its first update."""
    stored = checkpoint.read_header(folder)
    if stored is None:
        return
    free = {*HARMLESS, "teacher"}  # which may move, and so is known by its weights
    if stored.stage.validation.decisive == stage.validation.decisive:
        free.add("validation")
    if stage.epochs:
        free.add("updates")  # they follow from the other keys
    changed = changes(stored.stage, stage, folder, path=f"stages.{folder.name}", free=free)
    if stored.stage.start_from != stage.start_from:
        raise _another_run(folder.parent, changed, f", or remove {folder}")
    if changed and not allow_changes:
        raise _another_run(folder.parent, changed, ", or pass --allow-changes to go on with the new settings")


def check_same_teacher(teacher: Path | None, folder: Path, allow_changes: bool) -> None:
    """Raises if the stage in `folder` began with a teacher of other weights."""
    stored = checkpoint.read_header(folder)
    if teacher is None or stored is None or allow_changes:
        return
    if stored.origin.teacher != weights_digest(teacher):
        changed = [f"the weights of stages.{folder.name}.teacher"]
        raise _another_run(folder.parent, changed, ", or pass --allow-changes to go on with the new teacher")


def _initial_weights(recipe: Recipe) -> str | None:
    """The initial model may move, so it is known by its weights."""
    return weights_digest(recipe.initial_model) if recipe.initial_model else None


def _another_run(out: Path, changed: list[str], alternative: str) -> MnmtError:
    return MnmtError(
        f"{out} holds another run. Changed: {'; '.join(changed)}. Choose another output folder{alternative}."
    )
