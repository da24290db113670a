"""Takes a recipe through its steps: the data, then each stage."""

import contextlib
import os
from collections.abc import Sequence
from pathlib import Path

import torch

from mnmt import storage, world
from mnmt.data.prepare import prepare_data
from mnmt.data.prepared import PreparedData
from mnmt.data.vocabulary import Vocabulary
from mnmt.errors import MnmtError
from mnmt.model.folder import Card, Model
from mnmt.model.tags import tags_source
from mnmt.terminal import console
from mnmt.training import epochs, inherited, memory, objectives, run_folder, snapshots, stage_folder
from mnmt.training.adam import check_apex
from mnmt.training.feed import TrainingSet
from mnmt.training.inherited import with_initial_shape as with_initial_shape
from mnmt.training.lineage import Lineage, training_streams
from mnmt.training.loop import StageTrainer
from mnmt.training.methods._base import Setting
from mnmt.training.methods.chosen import Methods
from mnmt.training.recipe import Recipe
from mnmt.training.sample import Sample
from mnmt.training.stage import Stage
from mnmt.training.validation import Validator


def prepare(recipe: Recipe, out: str | os.PathLike[str], *, allow_changes: bool = False) -> None:
    """Learns the vocabulary and encodes the text into `out`/data. `train` does this itself if it is not done."""
    out = Path(out).expanduser()
    recipe = _checked(recipe)
    run_folder.claim(recipe, out)
    if not run_folder.has_begun(out):
        inherited.warn_of_lost_defaults(recipe)
        inherited.warn_of_unguarded_start(recipe)
    with storage.exclusively(out, wait=True):
        run_folder.check_same_run(recipe, out, allow_changes)
        owner = inherited.vocabulary_owner(recipe)
        vocabulary = Vocabulary.load(owner) if owner else None
        prepare_data(recipe.data, out / "data", vocabulary, tags_source=tags_source(recipe.model.tags))
        data = PreparedData(out / "data")
        run_folder.check_same_data(data, out)
        run_folder.write_recipe(recipe, out, data)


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
    settings. Under `torchrun`, every process calls this, and all must see the same `out`. SIGTERM and
    Ctrl-C save a checkpoint before they take effect.
    """
    out = Path(out).expanduser()
    recipe = _checked(recipe)
    if unknown := [name for name in stages if name not in recipe.stages]:
        raise MnmtError(f"there is no stage {unknown[0]!r}; the recipe has {', '.join(recipe.stages)}")
    names = [name for name in recipe.stages if name in stages or not stages]
    with world.join(device) as processes:
        with processes.together():
            for name in names:
                memory.check_model_fits(recipe.model, processes.device, recipe.stages[name].freeze)
        processes.lead(lambda: prepare(recipe, out, allow_changes=allow_changes))
        # What is wrong with a later stage is said now, and not after hours of the earlier ones.
        with processes.together():
            data = PreparedData(out / "data")
            recipe = epochs.with_updates(recipe, out, data, processes)
            lineage = Lineage(out, recipe.stages, recipe.initial_model, data, recipe.data.new_languages)
            for name, teacher in recipe.outside_teachers().items():
                lineage.check_teachers_vocabulary(name, teacher)
            validators = {name: _validator(lineage, name) for name in names}
            for name in names:
                _check_stage(recipe.stages[name], out / name, recipe.model.dropout, processes)
                if not stage_folder.has_finished(out / name):
                    Methods(_setting(recipe, lineage, name, processes))
        for name in names:
            with contextlib.ExitStack() as lock:
                with processes.together():
                    if processes.leads:
                        lock.enter_context(storage.exclusively(out / name))
                        _check_still_ours(recipe, out / name, allow_changes)
                        run_folder.check_same_teacher(lineage.teacher(name), out / name, allow_changes)
                _train_stage(recipe, lineage, name, validators[name], processes)


def _checked(recipe: Recipe) -> Recipe:
    if recipe.criss is not None:
        raise MnmtError("this recipe has [criss], so run it with `mnmt criss`")
    return with_initial_shape(recipe)


def _check_stage(stage: Stage, folder: Path, dropout: float, processes: world.World) -> None:
    stage_folder.check_whole(folder)
    if stage.optimizer == "apex" and not stage_folder.has_finished(folder):
        check_apex(processes.device)
    if not processes.leads:
        return
    stage_folder.warn_if_cut_short(folder, stage)
    if dropout == 0 and objectives.named(stage.objective).needs_dropout:
        console.print(
            f'warning: stage {folder.name} has objective = "{stage.objective}", but model.dropout is 0. Its passes are '
            "then the same, so it costs twice as much for a KL of 0. Set model.dropout, or choose another objective."
        )


def _check_still_ours(recipe: Recipe, folder: Path, allow_changes: bool) -> None:
    """Until the stage's lock was taken, another process was free to begin it, or to give the run another recipe."""
    out = folder.parent
    with storage.exclusively(out, wait=True):
        run_folder.check_same_model(recipe, out)
    run_folder.check_same_stage(recipe.stages[folder.name], folder, allow_changes)


def _train_stage(recipe: Recipe, lineage: Lineage, name: str, validator: Validator, processes: world.World) -> None:
    stage = recipe.stages[name]
    folder = lineage.out / name
    trainer = None
    with processes.together(), memory.explaining_model_memory():
        if processes.leads and lineage.is_outdated(name):
            console.print(
                f"warning: stage {name} started from an earlier model of {stage.start_from}. To train it from "
                f"the present one, remove {folder}."
            )
        model = _first_model(recipe, lineage, name)
        if not stage_folder.is_only_a_model(folder):
            setting = _setting(recipe, lineage, name, processes)
            trainer = StageTrainer(
                stage,
                folder,
                model,
                processes,
                training_set=TrainingSet(setting.streams, seed=setting.seed, temperature=recipe.data.temperature),
                validator=validator,
                methods=Methods(setting),
                origin=lineage.origin(name),
                teacher_folder=lineage.teacher(name),
            )
    if trainer:
        trainer.run()
    with processes.together():
        if processes.leads:
            model.save_card(folder)  # [decoding] may have changed
            console.print(f"{name}: {_outcome(trainer)} is in {folder}")
            if trainer and trainer.progress.best_update == 0:
                _warn_of_no_gain(stage, folder)


def _setting(recipe: Recipe, lineage: Lineage, name: str, processes: world.World) -> Setting:
    stage = recipe.stages[name]
    return Setting(
        stage=stage,
        folder=lineage.out / name,
        data=lineage.data,
        text_folder=recipe.data.folder,
        streams=training_streams(stage, lineage.data),
        seed=recipe.seed_of(name),
        world=processes,
    )


def _first_model(recipe: Recipe, lineage: Lineage, name: str) -> Model:
    card = Card(
        model=recipe.model_of(name),
        max_length=recipe.data.max_length,
        directions=lineage.directions(name),
        decoding=recipe.decoding,
    )
    torch.manual_seed(recipe.seed_of(name))
    model = Model.new(card, lineage.data.vocabulary)
    lineage.set_first_weights(name, model)
    return model


def _validator(lineage: Lineage, name: str) -> Validator:
    """A stage that only denoises has its loss measured on monolingual text, but may still translate a sample."""
    stage = lineage.stages[name]
    data = lineage.data
    pairs = data.streams("valid", stage.corpora)
    sample = None
    if stage.validation.sentences and pairs:
        sample = Sample(pairs, data.vocabulary, stage.validation, trained=lineage.directions(name))
    validator = Validator(pairs if stage.denoising < 1 else data.text_streams("valid", stage.corpora), sample)
    known = validator.names()
    if stage.validation.best_by not in known:
        raise MnmtError(
            f"stages.{name}.validation.best_by is {stage.validation.best_by!r}, but the stage's validation set gives "
            f"only {', '.join(known)}"
        )
    return validator


def _outcome(trainer: StageTrainer | None) -> str:
    if trainer is None:
        return "it has no checkpoint to go on from. Its model"
    progress = trainer.progress
    stage = trainer.stage
    ending = f"finished at update {progress.update}"
    if progress.update < stage.updates and progress.is_out_of_patience(stage):
        ending = (
            f"stopped early at update {progress.update} of {stage.updates}, since {progress.stale_validations} "
            f"validations in a row found no better model (patience = {stage.patience})"
        )
    score = f"{stage.validation.best_by} {progress.best_score:.3f}"
    return f"{ending}. The best, at update {progress.best_update} with validation {score},"


def _warn_of_no_gain(stage: Stage, folder: Path) -> None:
    latest = f" The latest trained one is in {folder / snapshots.LATEST}." if stage.keep_snapshots else ""
    console.print(
        f"warning: no update of stage {folder.name} improved the validation {stage.validation.best_by}, so its model "
        f"is the one that it started from.{latest} In a new run, lower learning_rate, choose another figure with "
        "validation.best_by, or set validation.keep_start = false."
    )
