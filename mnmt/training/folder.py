"""A run's folder: what is on the disk, and whether a recipe may go on with it. `mnmt criss` keeps its runs here too."""

import hashlib
import json
import os
from pathlib import Path
from typing import Any

from mnmt.data.corpus import training_files
from mnmt.data.prepared import PreparedData
from mnmt.model.folder import weights_digest
from mnmt.support import storage
from mnmt.support.errors import MnmtError
from mnmt.support.settings import changes, keeping_left_out, validate, with_defaults
from mnmt.support.terminal import console
from mnmt.training.recipe import Recipe
from mnmt.training.stage import Stage
from mnmt.training.stage_folder import StageFolder

FILE_NAME = "run.json"
#: They change no weight, but by rounding.
HARMLESS = {"log_every", "save_every", "keep_snapshots", "keep_best", "plain", "recompute"}


class RunFolder:
    """Its run.json has the recipe that it was last given: the keys that it said, and what every key resolved to."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.file = path / FILE_NAME
        self.data = path / "data"

    @classmethod
    def around(cls, model: Path) -> "RunFolder | None":
        """The run that a model's folder lies in."""
        return next((cls(folder) for folder in model.resolve().parents if (folder / FILE_NAME).is_file()), None)

    def stage(self, name: str) -> StageFolder:
        """It need not exist."""
        return StageFolder(self.path / name)

    def has_begun(self) -> bool:
        """Whether any stage has."""
        return any(StageFolder(folder).has_begun() for folder in self.path.glob("*/"))

    def fits_rounds(self) -> bool:
        """Whether each CRISS round fits what [criss.training] leaves out to its own pairs, or has it from run.json."""
        return self._stored()["fits_rounds"]

    def recipe(self) -> Recipe:
        """The one that it was last given. A relative data folder is taken from the run's."""
        recipe = validate(Recipe, self._stored()["recipe"], self.file)
        return with_defaults(recipe, data=with_defaults(recipe.data, folder=self.path / recipe.data.folder))

    def claim(self, recipe: Recipe) -> None:
        """Makes it a run's folder, unless it is one already or holds something else."""
        if self.file.exists():
            return
        try:
            storage.refuse_to_overwrite(self.path)  # before the lock, which would leave a file among the user's
        except MnmtError:
            if not self.file.exists():  # another process may have claimed it in this instant
                raise
        with storage.exclusively(self.path, wait=True):
            if not self.file.exists():
                self.write(recipe)

    def continued(self, recipe: Recipe) -> Recipe:
        """A key that was left out when the run began, and still is, keeps its stored value.

        So a default may change, or depend on the data, and no run is refused or altered for it. Until a stage has
        begun, only [data] is settled, so a run that was prepared on one machine is fitted to the one that trains it.
        """
        is_underway = self.file.exists() and (self.data.exists() or self.has_begun())
        if not is_underway or self._stored()["initial_weights"] != _initial_weights(recipe):
            return recipe
        stored = self.recipe()
        if not self.has_begun():
            data = keeping_left_out(recipe.data, stored.data, self._stored()["said"].get("data", {}))
            return with_defaults(recipe, data=with_defaults(data, folder=recipe.data.folder))
        begun = {name: header.stage for name in recipe.stages if (header := self.stage(name).header())}
        kept = keeping_left_out(recipe, with_defaults(stored, stages=begun | stored.stages), self._stored()["said"])
        # A stage that has been rewritten before it began is a new one, whose defaults follow from what it now says.
        stages = {
            name: stage if name in begun or _is_alike(stage, stored.stages.get(name)) else recipe.stages[name]
            for name, stage in kept.stages.items()
        }
        data = with_defaults(kept.data, folder=recipe.data.folder)
        return with_defaults(kept, data=data, stages=stages, criss=recipe.criss and kept.criss)

    def write(self, recipe: Recipe, data: PreparedData | None = None) -> None:
        """Writes run.json. Without `data`, what the file says of the prepared data stays.

        Resuming needs no text, so a data folder that has none does not replace the one that `evaluate` will need.
        """
        stored = self._stored() if self.file.exists() else {}
        folder = recipe.data.folder.expanduser().absolute()
        if self.data.exists() and not training_files(recipe.data)[0].exists():
            console.print(f"warning: the text is not in {folder}; going on with the prepared data")
            folder = self.recipe().data.folder.absolute()
        values = recipe.model_dump(mode="json")
        values["data"]["folder"] = self._relative(folder)
        validate(Recipe, values, self.file)  # settled defaults have skipped that, and the file must open again
        given = recipe.model_dump(mode="json", exclude_unset=True)
        content = {
            "recipe": values,
            "said": _said(given, stored.get("recipe", {}), stored.get("said", {})),
            "fits_rounds": stored.get("fits_rounds", True),
            "initial_weights": _initial_weights(recipe),
            "prepared_data": _data_digest(data) if data else stored.get("prepared_data"),
        }
        storage.write_json(self.file, "run", content)

    def check(self, recipe: Recipe, allow_changes: bool) -> None:
        """Raises if this recipe cannot go on with what the run has trained so far, or is about to train."""
        self.check_shared(recipe)
        for name, stage in recipe.stages.items():
            self.check_stage(name, stage, allow_changes)

    def check_shared(self, recipe: Recipe) -> None:
        """Raises if what all stages share, which is the data, the model and the seed, is not that of run.json."""
        if not self._is_in_use():
            return
        free = {"stages": True, "criss": True, "decoding": True, "initial_model": True, "data": {"folder", "test"}}
        changed = changes(self.recipe(), recipe, self.file, free=free)
        if self._stored()["initial_weights"] != _initial_weights(recipe):
            changed.append("the weights of initial_model")
        if changed:
            raise self.another_run(changed)

    def check_stage(self, name: str, stage: Stage, allow_changes: bool) -> None:
        """A stage's settings are those in its checkpoint."""
        folder = self.stage(name)
        stored = folder.header()
        if stored is None:
            return
        free = _free_keys(stage, stored.stage)
        if stage.warmup is None:
            free.add("warmup")  # the stage keeps the one that it began with
        if stage.epochs:
            free.add("updates")  # they follow from the other keys
        changed = changes(stored.stage, stage, folder.path, path=f"stages.{name}", free=free)
        if stored.stage.start_from != stage.start_from:
            raise self.another_run(changed, f", or remove {folder.path}")
        if changed and not allow_changes:
            raise self.another_run(changed, ", or pass --allow-changes to go on with the new settings")

    def has_nothing_to_do(self, name: str, stage: Stage) -> bool:
        """Whether the stage has finished with these settings. It then needs no optimizer, and so no room for one."""
        folder = self.stage(name)
        stored = folder.header()
        return folder.has_finished() and (stored is None or _is_alike(stage, stored.stage))

    def check_free(self, names: list[str]) -> None:
        """Raises if another process is training one of these stages."""
        for name in names:
            if storage.is_locked(self.path / name):
                with storage.exclusively(self.path / name):  # it waits a moment, and says why it cannot
                    pass

    def check_data(self, data: PreparedData) -> None:
        """Raises if the data was prepared anew, and is not what the run's stages were trained on."""
        if self._stored()["prepared_data"] not in (None, _data_digest(data)) and self._is_in_use():
            raise MnmtError(
                f"{self.path} was trained on other text, or with another vocabulary, than {data.folder} now holds. "
                f"Choose another output folder, or put the old text back and remove {data.folder}."
            )

    def check_teacher(self, name: str, teacher: Path | None) -> None:
        """Raises if the stage began with a teacher of other weights."""
        stored = self.stage(name).header()
        if teacher and stored and stored.origin.teacher != weights_digest(teacher):
            changed = [f"the weights of stages.{name}.teacher"]
            raise self.another_run(changed, ", or pass --allow-changes to go on with the new teacher")

    def another_run(self, changed: list[str], alternative: str = "") -> MnmtError:
        """The error for a recipe that does not describe this run."""
        return MnmtError(
            f"{self.path} holds another run. Changed: {'; '.join(changed)}. To resume it, give its recipe and any "
            f"--set again. Otherwise choose another output folder{alternative}."
        )

    def _stored(self) -> dict[str, Any]:
        return storage.read_json(self.file, "run")

    def _is_in_use(self) -> bool:
        """Whether a stage has begun, or a process is about to begin one."""
        return self.has_begun() or any(storage.is_locked(self.path / name) for name in self.recipe().stages)

    def _relative(self, folder: Path) -> str:
        """Text that belongs to the run, or to a run around it, is named from the run, so that the two can move."""
        run = self.path.resolve()
        text = folder.resolve()
        if text.is_relative_to(run) or (run.is_relative_to(text) and (text / FILE_NAME).exists()):
            return os.path.relpath(text, run)
        return str(folder)


def _said(given: dict[str, Any], stored: dict[str, Any], before: dict[str, Any]) -> dict[str, Any]:
    """To repeat a key's stored value is not to say it: run.json may be the recipe, and it repeats them all."""
    said = {}
    for key, value in given.items():
        if isinstance(value, dict) and isinstance(stored.get(key), dict):
            said[key] = _said(value, stored[key], before.get(key) or {})
        elif key not in stored or value != stored[key]:
            said[key] = value
        elif key in before:
            said[key] = before[key]
    return said


def _free_keys(stage: Stage, stored: Stage) -> set[str]:
    free = {*HARMLESS, "teacher"}  # which may move, and so is known by its weights
    return free | {"validation"} if stored.validation.decisive == stage.validation.decisive else free


def _is_alike(stage: Stage, stored: Stage | None) -> bool:
    return stored is not None and not changes(stored, stage, FILE_NAME, free=_free_keys(stage, stored))


def _data_digest(data: PreparedData) -> str:
    """It is the same for the same text and vocabulary, wherever and whenever they were prepared."""
    # The counts, since what cleaning leaves out may depend on the test sets too.
    bitexts = [(shard.sha256, shard.pairs) for shard in data.manifest.shards]
    texts = [(shard.digests, shard.examples) for shard in data.manifest.monolingual]
    return hashlib.sha256(json.dumps([bitexts, texts, data.vocabulary.pieces]).encode()).hexdigest()


def _initial_weights(recipe: Recipe) -> str | None:
    """The initial model may move, so it is known by its weights."""
    return weights_digest(recipe.initial_model) if recipe.initial_model else None
