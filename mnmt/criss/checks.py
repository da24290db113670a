"""Whatever can fail in a run is made to fail at its start, and not after hours of pretraining."""

from typing import get_args

import torch

from mnmt.criss import candidates, selection, text
from mnmt.criss.lexical.words import check_text
from mnmt.criss.plan import Plan
from mnmt.criss.record import FILE_NAME, RoundSettings
from mnmt.data.vocabulary import Vocabulary
from mnmt.mining.bitext.lines import Lines
from mnmt.model.folder import read_card
from mnmt.support.devices import choose_dtype
from mnmt.support.errors import MnmtError, import_extra
from mnmt.support.settings import changes, validate
from mnmt.support.terminal import console
from mnmt.support.world import World
from mnmt.training import capacity
from mnmt.training.adam import check_apex
from mnmt.training.chosen import Methods
from mnmt.training.folder import HARMLESS
from mnmt.training.footprint import Job
from mnmt.training.stage import Part


def check_languages(plan: Plan) -> None:
    """Every language that is scored must be one that the model can learn."""
    data = plan.data
    trained = {language for corpus in data.monolingual for language in corpus.languages}
    for corpus in data.train:
        trained.update(corpus.all_languages)
    named = set(trained)
    for corpus in (*data.valid, *data.test):
        named.update(corpus.all_languages)

    if plan.recipe.initial_model:
        vocabulary = Vocabulary.load(plan.recipe.initial_model)
        for language in sorted(named - plan.recipe.data.new_languages.keys()):
            vocabulary.tag(language)  # raises for a language that the model lacks
    elif lacking := named - trained:
        raise MnmtError(f"data.valid or data.test has {min(lacking)}, in which there is no text to train on")


def refuse_late_stages(plan: Plan) -> None:
    """No stage may be added once the first round has its pairs."""
    if plan.record(1).mined is None:
        return
    known = plan.run.recipe().stages
    for name in plan.recipe.stages:
        if name not in known:
            raise MnmtError(f"stages.{name} is new, but the rounds have begun; remove their folders to train it")


def check_rounds(plan: Plan, device: torch.device, allow_changes: bool) -> None:
    """Those that are done must fit the recipe, and the others must have what they need."""
    criss = plan.criss
    only_denoises = all(stage.denoising == 1 for stage in plan.recipe.stages.values())
    if plan.data.train and not criss.encoder and criss.lexical[0] < 1 and only_denoises:
        console.print("warning: no stage translates, so the first round will mine without having seen the seed")
    if criss.training.optimizer == "apex":
        check_apex(device)
    to_mine = []
    for number in range(1, criss.rounds + 1):
        if plan.record(number).mined is not None:
            _check_mined_round(plan, number, allow_changes)
        elif plan.folder(number + 1).exists():
            raise MnmtError(f"{plan.folder(number + 1)} was made from a round that is gone; remove it too")
        else:
            to_mine.append(number)
    if to_mine:
        _check_mining(plan, to_mine, device)


def check_rounds_fit(plan: Plan, world: World) -> None:
    """Before anything is mined. It takes the model that the rounds start from, whose vocabulary is then known."""
    stage = plan.round_stage()
    start = plan.model(0)
    dtype = choose_dtype(stage.precision, world.device)
    job = Job(read_card(start).model, len(Vocabulary.load(start)), stage, Methods(stage).passes, dtype)
    choices = capacity.Choices("criss.training", get_args(Part), is_imported=plan.recipe.initial_model is not None)
    capacity.check_stage_fits(job, capacity.machine_of(world), choices, warns=False)  # each round warns by itself


def _check_mining(plan: Plan, rounds: list[int], device: torch.device) -> None:
    criss = plan.criss
    for pair in criss.pairs:
        selection.keys_of(plan.gold, pair)  # raises for a file that cannot be read
    if criss.approximate:
        import_extra("faiss", "faiss")
    if criss.encoder and 1 in rounds:
        plan.encoder(1, device)
    if any(plan.settings(number).lexical > 0 for number in rounds):
        for language in candidates.languages_of(criss.pairs):
            check_text(Lines.of(text.sentences_file(plan.out, language)), language)


def _check_mined_round(plan: Plan, number: int, allow_changes: bool) -> None:
    record = plan.record(number)
    origin = plan.folder(number) / FILE_NAME
    stored = validate(RoundSettings, record.settings, origin)
    changed = changes(stored, plan.settings(number), origin, path="criss", free={"training": HARMLESS})
    if changed and not allow_changes:
        raise MnmtError(
            f"round {number} in {plan.out} has other settings. Changed: {'; '.join(changed)}. Choose another "
            "output folder, or pass --allow-changes to keep what is done and go on with the new settings."
        )
    finished = record.scores is not None
    # Once a round has mined, only its training can still take new settings.
    unused = [change for change in changed if finished or not change.startswith("criss.training.")]
    if unused:
        console.print(f"warning: round {number} stays as it is, despite {'; '.join(unused)}. Remove it to redo it.")
    run_path = plan.model(number).parent
    if not finished and run_path.exists():
        old = stored.training
        new = plan.criss.training
        if old.start_from != new.start_from or (old.denoising > 0) != (new.denoising > 0):
            raise MnmtError(f"round {number} has begun with another start_from or denoising; remove {run_path}")
