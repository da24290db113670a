"""Refuses a stage that would not fit in memory before it trains, and says what would fit."""

import bisect
import dataclasses
import json
import math
import os
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from mnmt.data.prepared import PreparedData
from mnmt.model.folder import read_card
from mnmt.model.tags import ADDED_TOKENS
from mnmt.model.transformer import ModelSettings
from mnmt.support.devices import choose_dtype
from mnmt.support.errors import MnmtError
from mnmt.support.terminal import console
from mnmt.support.world import World
from mnmt.training.chosen import Methods
from mnmt.training.fitting import tokens_of
from mnmt.training.footprint import Job, Machine, footprint, parameters
from mnmt.training.memory import SMALLER_MODEL
from mnmt.training.method import StageInputs
from mnmt.training.recipe import Recipe
from mnmt.training.stage import Part, Stage

_DOUBT = 0.1  # of the estimate. A stage that is over by less may yet fit, and is only warned of
# The least `batch_tokens` to advise, without recomputing and then with it. Smaller batches leave a card idle.
_LEAST_BATCH = {False: 1024, True: 256}
_LEAST_PIECES = 8000  # to advise trimming to
_CARDS = (2, 4, 8, 16, 32, 64)
_TO_FREEZE: tuple[set[Part], ...] = (
    {"embedding"},
    {"encoder"},
    {"decoder"},
    {"embedding", "encoder"},
    {"embedding", "decoder"},
)


class Choices(NamedTuple):
    """What the user may change of a stage, and how."""

    table: str  # that has its keys, such as stages.final
    freezable: Sequence[Part] = ()
    is_imported: bool = False  # or else the run learns its own vocabulary
    has_begun: bool = False

    @classmethod
    def of(cls, recipe: Recipe, data: PreparedData, stage: Stage, *, table: str, has_begun: bool) -> "Choices":
        """Only trained weights may be frozen, and so not an embedding that has new pieces or tags."""
        freezable: list[Part] = []
        if stage.start_from or recipe.initial_model:
            has_grown = data.manifest.added_pieces or recipe.data.new_languages
            freezable = ["encoder", "decoder"] if has_grown else ["embedding", "encoder", "decoder"]
        return cls(table, freezable, is_imported=recipe.initial_model is not None, has_begun=has_begun)


def job_of(recipe: Recipe, inputs: StageInputs, methods: Methods, *, validates_by_translating: bool) -> Job:
    """Of a stage whose methods are prepared."""
    stage = methods.stage
    teacher = None
    if methods.teacher in recipe.stages:
        teacher = recipe.model_of(methods.teacher)
    elif methods.teacher is not None:
        teacher = read_card(Path(methods.teacher)).model
    return Job(
        model=inputs.architecture,
        pieces=len(inputs.data.vocabulary),
        stage=stage,
        passes=methods.passes,
        dtype=choose_dtype(stage.precision, inputs.world.device),
        tokens=tokens_of(inputs.streams),
        longest=max((stream.longest() for stream in inputs.streams), default=0) + ADDED_TOKENS,
        teacher=teacher,
        vectors=sum(method.vectors for method in methods),
        translates=validates_by_translating or any(method.translates for method in methods),
    )


def machine_of(world: World) -> Machine:
    """The processes of one computer share its memory, where each card has its own."""
    if world.device.type == "cuda":
        return Machine("cuda", torch.cuda.get_device_properties(world.device).total_memory, world.size)
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return Machine("cpu", memory // int(os.environ.get("LOCAL_WORLD_SIZE", "1")), world.size)


def check_model_fits(model: ModelSettings, machine: Machine, frozen: Collection[Part]) -> None:
    """Before the text is read: refuses a model whose weights and gradient alone are too large, as no setting helps."""
    needed = sum(count * (4 if part in frozen else 8) for part, count in parameters(model, pieces=0).items())
    if needed > machine.memory:
        raise MnmtError(
            f"training this model takes over {_gib(needed)}, and the {machine.kind} device has "
            f"{_gib(machine.memory)}. {SMALLER_MODEL} Or freeze a part of a trained model."
        )


def check_stage_fits(job: Job, machine: Machine, choices: Choices, *, warns: bool = True) -> None:
    """The error has the figure, and the ways out."""
    needed = footprint(job, machine)
    if needed.total <= machine.memory:
        return
    ways = [way.described(job.stage, choices.table) for way in _ways_out(job, machine, choices)]
    advice = SMALLER_MODEL
    if ways:
        advice = "It would fit with" + (" any one of these:" if len(ways) > 1 else ":")
        advice += "".join(f"\n  {way}" for way in ways)
        advice += "\nIt has begun, so add --allow-changes." if choices.has_begun else ""
    message = (
        f"{choices.table} needs about {_gib(needed.total)} in each process, and the {machine.kind} device has "
        f"{_gib(machine.memory)} for it. The weights and their gradient take {_gib(needed.weights)}, the optimizer "
        f"{_gib(needed.optimizer)}, and a batch {_gib(needed.work)}. {advice}"
    )
    if needed.total * (1 - _DOUBT) > machine.memory:
        raise MnmtError(message)
    if warns:
        console.print(f"warning: {message}")


def cheapest_fit(job: Job, machine: Machine) -> Stage | None:
    """The stage with the same update, in the fastest way that fits: in smaller batches, or else recomputing."""
    for recompute in dict.fromkeys((job.stage.recompute, True)):
        stage = job.stage.model_copy(update={"recompute": recompute})
        while footprint(dataclasses.replace(job, stage=stage), machine).total > machine.memory:
            if stage.batch_tokens // 2 < _LEAST_BATCH[recompute]:
                break
            halved = {"batch_tokens": stage.batch_tokens // 2, "accumulate": stage.accumulate * 2}
            stage = stage.model_copy(update=halved)
        else:
            return stage
    return None


class _Way(NamedTuple):
    """A way out: a stage that fits, and words for what else the user must do."""

    stage: Stage
    steps: Sequence[str] = ()

    def described(self, given: Stage, table: str) -> str:
        """With the flags that turn the `given` stage into this one."""
        keys = self.stage.model_dump(include={"batch_tokens", "accumulate", "recompute", "freeze"}).items()
        flags = [f"--set {table}.{key}={_typed(value)}" for key, value in keys if value != getattr(given, key)]
        return ", and ".join(filter(None, [*self.steps, " ".join(flags)]))


def _ways_out(job: Job, machine: Machine, choices: Choices) -> Iterator[_Way]:
    """Each thing that can be given up, on the fewest cards that make it enough. The last way gives up nothing."""
    untried = [_shortened, _trimmed, _frozen]
    more = [cards for cards in _CARDS if cards > machine.ranks and machine.kind == "cuda"]
    for cards in (machine.ranks, *more):
        larger = machine._replace(ranks=cards)
        spread = dataclasses.replace(job, stage=_spread(job.stage, machine.ranks, cards))
        steps = [f"{cards} cards, which share the optimizer's state"] if cards in more else []
        if stage := cheapest_fit(spread, larger):
            yield _Way(stage, steps)
            return
        for give_up in list(untried):
            if way := give_up(spread, larger, choices):
                untried.remove(give_up)
                yield _Way(way.stage, [*way.steps, *steps])


def _spread(stage: Stage, ranks: int, cards: int) -> Stage:
    """With an update of the same size on that many cards."""
    tokens = max(1, stage.batch_tokens * stage.accumulate * ranks // cards)
    accumulate = math.ceil(tokens / stage.batch_tokens)
    return stage.model_copy(update={"batch_tokens": tokens // accumulate, "accumulate": accumulate})


def _shortened(job: Job, machine: Machine, _: Choices) -> _Way | None:
    longest = _LEAST_BATCH[True]
    stage = cheapest_fit(dataclasses.replace(job, longest=min(job.longest, longest)), machine)
    return _Way(stage, [f"a new run with --set data.max_length={longest - ADDED_TOKENS}"]) if stage else None


def _trimmed(job: Job, machine: Machine, choices: Choices) -> _Way | None:
    def fit(pieces: int) -> Stage | None:
        return cheapest_fit(dataclasses.replace(job, pieces=pieces), machine)

    sizes = range(_LEAST_PIECES, job.pieces, 1000)
    fitting = sizes[: bisect.bisect(sizes, False, key=lambda pieces: fit(pieces) is None)]
    stage = fit(fitting[-1]) if fitting else None
    how = "`mnmt import --trim`" if choices.is_imported else "data.vocab_size"
    return _Way(stage, [f"a new run of at most {fitting[-1]:,} pieces, by {how}"]) if stage else None


def _frozen(job: Job, machine: Machine, choices: Choices) -> _Way | None:
    for parts in _TO_FREEZE:
        if set(job.stage.freeze) <= parts <= {*job.stage.freeze, *choices.freezable}:
            frozen = job.stage.model_copy(update={"freeze": sorted(parts)})
            if stage := cheapest_fit(dataclasses.replace(job, stage=frozen), machine):
                return _Way(stage)
    return None


def _typed(value: object) -> str:
    """As a shell must be given it."""
    return f"'{json.dumps(value)}'" if isinstance(value, list) else json.dumps(value)


def _gib(size: int) -> str:
    return f"{size / 2**30:,.1f} GiB"
