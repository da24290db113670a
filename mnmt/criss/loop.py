"""The loop. A step that has left its files is not done again, so the same call resumes."""

import contextlib
import dataclasses
import functools
from pathlib import Path
from typing import cast

from mnmt.criss import checks, mining, report, scoring, text
from mnmt.criss.plan import Plan
from mnmt.criss.record import FILE_NAME, Record, Scoring
from mnmt.data.corpus import find_bitexts
from mnmt.model.folder import Model, weights_digest
from mnmt.support import storage, world
from mnmt.support.errors import MnmtError
from mnmt.support.settings import changes
from mnmt.support.terminal import console
from mnmt.training import defaults, run
from mnmt.training.folder import RunFolder
from mnmt.training.recipe import Recipe

_COPY = ".copy"  # marks a `start` that is no stage's own folder


def run_criss(recipe: Recipe, out: Path, device: str, allow_changes: bool) -> str | None:
    """Trains the recipe's stages into `out`, then mines, trains and scores each round. Called again, it resumes.

    The leading process returns the report's tables, as Markdown.
    """
    if recipe.criss is None:
        raise MnmtError("this recipe has no [criss]; add it, or run the recipe with `mnmt train`")
    with world.join(device) as processes, contextlib.ExitStack() as locks:
        with processes.together():
            plan = Plan(defaults.from_models(recipe), out.absolute())
        loop = _Loop(plan, processes, allow_changes)
        processes.lead(lambda: loop.begin(locks))
        if loop.read(1).mined is None:
            loop.train_start()
            with processes.together():
                checks.check_rounds_fit(plan, processes)
        processes.lead(lambda: loop.score(0))
        for number in range(1, plan.criss.rounds + 1):
            if loop.read(number).mined is None:
                mining.mine_round(plan, number, processes)
            if loop.read(number).scores is None:
                loop.train(number)
            processes.lead(functools.partial(loop.score, number))
        with processes.together():
            return loop.finish() if processes.leads else None


@dataclasses.dataclass(frozen=True)
class _Loop:
    """The steps of a run, but for the mining."""

    plan: Plan
    world: world.World
    allow_changes: bool

    def read(self, number: int) -> Record:
        """In step with the other processes, so that none reads what the leading one writes next."""
        with self.world.together():
            return self.plan.record(number)

    def begin(self, locks: contextlib.ExitStack) -> None:
        """Claims the folder, copies the text into it, and checks all that can be checked."""
        plan = self.plan
        checks.check_languages(plan)
        plan.run.claim(plan.recipe)
        plan.run.check(plan.recipe, self.allow_changes)
        locks.enter_context(storage.exclusively(plan.folder(0)))  # preparing takes the lock of `out` itself
        gold_files = [path for bitext in plan.gold for path in bitext.paths]
        text.write_text(plan.given, plan.out, in_use=plan.run.has_begun(), other_inputs=gold_files)
        checks.refuse_late_stages(plan)
        checks.check_rounds(plan, self.world.device, self.allow_changes)
        if not plan.recipe.stages or plan.record(1).mined is not None:  # else its stages may yet refuse the recipe
            plan.run.write(plan.recipe)

    def train_start(self) -> None:
        """Until the first round has its pairs, `start` may still change."""
        plan = self.plan
        start = plan.model(0)
        stages = list(plan.recipe.stages)

        def forget_copy() -> None:
            if "start" in stages and (start / _COPY).exists():
                storage.remove(start)

        def settle() -> None:
            if "start" not in stages:
                start.mkdir(exist_ok=True)
                (start / _COPY).touch()
                origin = plan.out / stages[-1] if stages else cast(Path, plan.recipe.initial_model)
                self._copy(origin, start)
            weights = weights_digest(start)
            if plan.record(0).weights != weights:
                Record(weights=weights).save(plan.folder(0))

        self.world.lead(forget_copy)
        if stages:
            run.train_stages(plan.recipe, plan.run, self.world, self.allow_changes)
        self.world.lead(settle)

    def train(self, number: int) -> None:
        """Trains the round's model on the seed and the mined pairs."""
        plan = self.plan
        record = self.read(number)
        record.settings["training"] = plan.criss.training.model_dump(mode="json")
        material = "the seed and its pairs" if plan.data.train else "its pairs"
        self.world.lead(lambda: console.print(f"round {number}: training on {material}"))
        run.train_stages(
            plan.round_recipe(number, record),
            RunFolder(plan.model(number).parent),
            self.world,
            self.allow_changes,
            accepted=lambda: record.save(plan.folder(number)),
            table="criss.training",
        )

    def score(self, number: int) -> None:
        """Scores the round's model; again if the settings changed, so that a report's rows are all scored alike."""
        plan = self.plan
        criss = plan.criss
        record = plan.record(number)
        settings = Scoring(pooling=criss.pooling, whiten=criss.whiten, **plan.recipe.decoding.model_dump())
        if record.scores is None or changes(record.scoring, settings, plan.folder(number) / FILE_NAME):
            sets = {"valid": find_bitexts(plan.data.valid, plan.out), "test": find_bitexts(plan.data.test, plan.out)}
            precision = criss.training.precision
            record.scores = scoring.score(
                plan.model(number), sets, settings, out=plan.out, precision=precision, device=self.world.device
            )
            record.scoring = settings.model_dump()
            record.save(plan.folder(number))
            self._report(number)

    def finish(self) -> str:
        """Copies the last round's model to `final`, and returns the report's tables."""
        last = self.plan.criss.rounds
        self._copy(self.plan.model(last), self.plan.out / "final")
        return self._report(last)

    def _copy(self, origin: Path, to: Path) -> None:
        model = Model.load(origin)
        card = model.card.model_copy(update={"decoding": self.plan.recipe.decoding})
        dataclasses.replace(model, card=card).save(to)

    def _report(self, last: int) -> str:
        return report.write_report(self.plan.out, [self.plan.record(number) for number in range(last + 1)])
