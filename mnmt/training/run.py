"""Takes a recipe through its steps: the data, then each stage."""

import contextlib
import dataclasses
import math
import os
from collections.abc import Callable, Sequence
from pathlib import Path

import torch

from mnmt.data.prepare import prepare_data
from mnmt.data.prepared import PreparedData
from mnmt.data.vocabulary import Vocabulary
from mnmt.model.tags import tags_source
from mnmt.support import storage, world
from mnmt.support.errors import MnmtError
from mnmt.support.settings import changes, with_defaults
from mnmt.support.terminal import console
from mnmt.support.world import World
from mnmt.training import capacity, defaults, feed, fitting, journal, memory
from mnmt.training.adam import check_apex
from mnmt.training.capacity import Choices
from mnmt.training.chosen import Methods
from mnmt.training.folder import HARMLESS, RunFolder
from mnmt.training.footprint import parameters
from mnmt.training.lineage import Lineage
from mnmt.training.loop import StageTrainer
from mnmt.training.method import StageInputs
from mnmt.training.recipe import Recipe
from mnmt.training.stage import Stage
from mnmt.training.stage_folder import StageFolder
from mnmt.training.validation import Validator

_DECIDE_THE_UPDATES = {"epochs", "corpora", "denoising", "batch_tokens", "accumulate"}


def prepare(recipe: Recipe, out: str | os.PathLike[str], *, allow_changes: bool = False) -> None:
    """Learns the vocabulary and encodes the text into `out`/data. `train` does this itself if it is not done."""
    run = RunFolder(Path(out).expanduser())
    recipe = defaults.from_models(_without_rounds(recipe))
    _prepare_data(recipe, run, allow_changes)
    lineage = _settled(recipe, run, on_gpu=torch.cuda.is_available(), processes=1)
    _record(lineage, run, [], allow_changes)
    _say_what_was_chosen(lineage, list(recipe.stages))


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
    recipe = _without_rounds(recipe)
    if unknown := [name for name in stages if name not in recipe.stages]:
        raise MnmtError(f"there is no stage {unknown[0]!r}; the recipe has {', '.join(recipe.stages)}")
    with world.join(device) as processes:
        train_stages(recipe, RunFolder(Path(out).expanduser()), processes, allow_changes, only=stages)


def train_stages(
    recipe: Recipe,
    run: RunFolder,
    world: World,
    allow_changes: bool,
    only: Sequence[str] = (),
    accepted: Callable[[], object] = lambda: None,
    table: str | None = None,
) -> None:
    """`train`, among processes that have joined already. The leader calls `accepted` once the recipe has passed.

    `table` is where the user's recipe has the stage's keys, if that is not under [stages].
    """
    names = [name for name in recipe.stages if name in only or not only]
    with world.together():
        recipe = defaults.from_models(recipe)
        for name in names:
            capacity.check_model_fits(recipe.model, capacity.machine_of(world), recipe.stages[name].freeze)
    world.lead(lambda: _prepare_data(recipe, run, allow_changes))
    # What is wrong with a later stage is said now, and not after hours of the earlier ones.
    with world.together():
        lineage = _settled(recipe, run, on_gpu=world.device.type != "cpu", processes=world.size)
        lineage.check_teachers_vocabularies()
        plans = [_plan(lineage, name, world, table) for name in names]
    world.lead(lambda: _record(lineage, run, names, allow_changes))
    world.lead(accepted)
    world.lead(lambda: _say_what_was_chosen(lineage, names))
    while plans:  # each is let go of, since its methods come to hold its model and its optimizer
        _train_under_its_lock(lineage, plans.pop(0), world, allow_changes)
        memory.release(sum(parameters(lineage.recipe.model, len(lineage.data.vocabulary)).values()))


def _without_rounds(recipe: Recipe) -> Recipe:
    if recipe.criss is not None:
        raise MnmtError("this recipe has [criss], so run it with `mnmt criss`")
    return recipe


def _prepare_data(recipe: Recipe, run: RunFolder, allow_changes: bool) -> None:
    """The vocabulary is that of the initial model, or else of a teacher, or else it is learnt."""
    run.claim(recipe)
    with storage.exclusively(run.path, wait=True):
        recipe = run.continued(recipe)
        is_new = not run.data.exists()
        run.check_shared(recipe)
        teacher = next(map(Vocabulary.load, recipe.outside_teachers().values()), None)
        frozen = _with_the_first_embedding(recipe)
        prepare_data(
            recipe.data,
            run.data,
            Vocabulary.load(recipe.initial_model) if recipe.initial_model else teacher,
            tags_source=tags_source(recipe.model.tags),
            may_grow=not frozen,
            teacher=teacher,
        )
        data = PreparedData(run.data)
        run.check_data(data)
        for name in frozen:
            if data.manifest.added_pieces and not run.stage(name).has_begun():
                raise run.another_run([f"stages.{name} freezes the embedding, and the data has new pieces to learn"])
        if is_new and not run.has_begun():  # so that run.json describes this data, whatever is refused later
            run.write(recipe, data)


def _with_the_first_embedding(recipe: Recipe) -> list[str]:
    """The stages that freeze the embedding before any has trained it. To them, a new piece would be `<unk>`."""
    return [name for name, stage in recipe.stages.items() if stage.start_from is None and "embedding" in stage.freeze]


def _settled(recipe: Recipe, run: RunFolder, *, on_gpu: bool, processes: int) -> Lineage:
    """With what the run has stored for the keys that are left out, and the defaults that depend on the data."""
    data = PreparedData(run.data)
    # Each default follows from what is settled before it, whether that has just been fitted or was stored.
    kept = run.continued(fitting.with_model(recipe, data, on_gpu=on_gpu))
    for name, stage in recipe.stages.items():
        given = with_defaults(kept, stages=kept.stages | {name: stage})
        fitted = fitting.fitted_stage(given, name, data, on_gpu=on_gpu, processes=processes)
        kept = with_defaults(kept, stages=kept.stages | {name: fitted})
        if any(later.start_from == name for later in recipe.stages.values()):
            kept = run.continued(kept)

    kept = run.continued(kept)
    kept = with_defaults(kept, data=with_defaults(kept.data, vocab_size=data.manifest.settings["vocab_size"]))

    lineage = Lineage(run, kept, data)
    stages = {
        name: defaults.with_choice_of_model(
            stage,
            starts_trained=bool(stage.start_from or recipe.initial_model),
            valid=lineage.data.streams("valid", stage.corpora),
            trained=lineage.directions(name),
        )
        for name, stage in lineage.recipe.stages.items()
    }
    return dataclasses.replace(lineage, recipe=with_defaults(lineage.recipe, stages=stages))


def _say_what_was_chosen(lineage: Lineage, names: list[str]) -> None:
    new = [name for name in names if not lineage.run.stage(name).has_begun()]
    for line in fitting.described(lineage.recipe, new, is_first=not lineage.run.has_begun()):
        console.print(line)


def _record(lineage: Lineage, run: RunFolder, to_train: list[str], allow_changes: bool) -> None:
    """run.json is written only once nothing is left that would refuse the command."""
    recipe = lineage.recipe
    with storage.exclusively(run.path, wait=True):
        run.check(recipe, allow_changes)
        before = run.recipe().stages
        changed = [
            name
            for name, stage in recipe.stages.items()
            if name in before and changes(before[name], stage, run.file, free=HARMLESS)
        ]
        run.check_free([*to_train, *changed])
        for name in recipe.outside_teachers():
            if name in to_train and not allow_changes:
                run.check_teacher(name, lineage.teacher(name))
        run.write(recipe, lineage.data)


@dataclasses.dataclass(frozen=True)
class _Plan:
    """A stage that has been checked, and has no model yet."""

    folder: StageFolder
    inputs: StageInputs
    methods: Methods
    validator: Validator


def _plan(lineage: Lineage, name: str, world: World, table: str | None) -> _Plan:
    recipe = lineage.recipe
    stage = recipe.stages[name]
    folder = lineage.run.stage(name)
    data = lineage.data
    folder.check_whole()
    inputs = StageInputs(
        folder=folder.path,
        architecture=recipe.model_of(name),
        data=data,
        text_folder=recipe.data.folder,
        streams=fitting.streams_of(stage, data),
        temperature=recipe.data.temperature,
        seed=recipe.seed_of(name),
        world=world,
    )
    if stage.epochs is not None:
        stage = with_defaults(stage, updates=_updates_of_its_epochs(stage, folder, inputs))
    if stage.warmup is None:  # it stays as the stage began, so that a longer stage has no jump in its rate
        stored = folder.header()
        stage = with_defaults(stage, warmup=(stored.stage if stored else stage).rise)
    if stage.rise > stage.updates and world.leads and not folder.has_finished():
        console.print(
            f"warning: stage {name} has {stage.updates} updates, so it ends within its warmup of {stage.rise}. "
            f"Lower stages.{name}.warmup, or leave it out."
        )
    methods = Methods(stage)
    if not folder.is_only_a_model():
        for method in methods:
            method.prepare(inputs)
    elif world.leads:
        _warn_if_cut_short(stage, folder)
    if stage.optimizer == "apex" and not folder.has_finished():
        check_apex(world.device)
    plan = _Plan(folder, inputs, methods, Validator(name, stage, data, trained=lineage.directions(name)))
    stored = folder.header()
    if not (stored.progress.has_finished(stage) if stored else folder.is_only_a_model()):
        job = capacity.job_of(recipe, inputs, methods, validates_by_translating=plan.validator.sample is not None)
        has_begun = bool(stored or table)  # a CRISS round has, since it has mined
        choices = Choices.of(recipe, data, stage, table=table or f"stages.{name}", has_begun=has_begun)
        capacity.check_stage_fits(job, capacity.machine_of(world), choices, warns=world.leads)
    return plan


def _updates_of_its_epochs(stage: Stage, folder: StageFolder, inputs: StageInputs) -> int:
    assert stage.epochs is not None
    stored = folder.header()
    if stored and stored.stage.model_dump(include=_DECIDE_THE_UPDATES) == stage.model_dump(include=_DECIDE_THE_UPDATES):
        return stored.stage.updates  # so that its schedule stays, even on another number of processes
    batches = stage.epochs * feed.batches_in_an_epoch(inputs, Methods(stage))
    return math.ceil(batches / (stage.accumulate * inputs.world.size))


def _warn_if_cut_short(stage: Stage, folder: StageFolder) -> None:
    """Of a stage that is only a model. It may never have been marked as unfinished, so its log is the evidence."""
    logged = [entry["update"] for entry in journal.read(folder.path)]
    if logged and max(logged) < stage.updates and not (stage.patience or stage.epochs):
        console.print(
            f"warning: the log of stage {folder.name} ends at update {max(logged)} of {stage.updates}, but with no "
            f"checkpoint its model is taken as it is. To train it from its start, remove {folder.path}."
        )


def _train_under_its_lock(lineage: Lineage, plan: _Plan, world: World, allow_changes: bool) -> None:
    with contextlib.ExitStack() as lock:
        with world.together():
            if world.leads:
                lock.enter_context(storage.exclusively(plan.folder.path))
                _check_still_ours(lineage, plan, allow_changes)
        _train_stage(lineage, plan, world)


def _check_still_ours(lineage: Lineage, plan: _Plan, allow_changes: bool) -> None:
    """Until the stage's lock was taken, another process was free to begin it, or to give the run another recipe."""
    run = lineage.run
    name = plan.folder.name
    with storage.exclusively(run.path, wait=True):
        run.check_shared(lineage.recipe)
    run.check_stage(name, plan.methods.stage, allow_changes)
    if not allow_changes:
        run.check_teacher(name, lineage.teacher(name))


def _train_stage(lineage: Lineage, plan: _Plan, world: World) -> None:
    folder = plan.folder
    trainer = None
    with world.together(), memory.explaining_model_memory():
        if world.leads and lineage.is_outdated(folder.name):
            console.print(
                f"warning: stage {folder.name} started from an earlier model of {plan.methods.stage.start_from}. To "
                f"train it from the present one, remove {folder.path}."
            )
        model = lineage.first_model(folder.name)
        if not lineage.run.has_nothing_to_do(folder.name, plan.methods.stage):
            trainer = StageTrainer(
                plan.inputs,
                plan.methods,
                model,
                plan.validator,
                origin=lineage.origin(folder.name),
                teacher_folder=lineage.teacher(folder.name),
            )
    if trainer:
        trainer.run()
    with world.together():
        if world.leads:
            model.save_card(folder.path)  # [decoding] may have changed
            folder.mark_finished()
            console.print(f"{folder.name}: {folder.outcome(plan.methods.stage)}")
