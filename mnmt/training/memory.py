"""What to tell the user when a model or a batch does not fit in memory."""

import bisect
import contextlib
import dataclasses
import json
import os
from collections.abc import Collection, Iterator

import torch

from mnmt.model.transformer import ModelSettings
from mnmt.support.errors import MnmtError, is_out_of_memory
from mnmt.support.world import World
from mnmt.training.footprint import Job, Machine, footprint, parameters
from mnmt.training.stage import Part, Stage

_SMALLER_MODEL = "Lower model.width, model.ffn or the number of layers, or freeze a part of a trained model."
# The least `batch_tokens` to advise, without recomputing and then with it. Smaller batches leave a card idle.
_LEAST_BATCH = {False: 1024, True: 256}
_LEAST_PIECES = 8000  # to advise trimming to
_CARDS = (2, 4, 8, 16, 32, 64)
_TO_FREEZE: tuple[list[Part], ...] = (["embedding"], ["encoder"], ["embedding", "encoder"])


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
            f"{_gib(machine.memory)}. {_SMALLER_MODEL}"
        )


def check_stage_fits(name: str, job: Job, machine: Machine, *, starts_trained: bool, has_begun: bool) -> None:
    """Refuses a stage that would run out of memory, and says what would fit."""
    needed = footprint(job, machine)
    if needed.total <= machine.memory:
        return
    ways = [
        ", and ".join(filter(None, [words, " ".join(f"--set stages.{name}.{key}" for key in keys)]))
        for words, keys in _ways_out(job, machine, starts_trained)
    ]
    advice = _SMALLER_MODEL
    if ways:
        advice = "It would fit with" + (" any one of these:" if len(ways) > 1 else ":")
        advice += "".join(f"\n  {way}" for way in ways)
        advice += "\nThe stage has begun, so add --allow-changes." if has_begun else ""
    raise MnmtError(
        f"stage {name} needs about {_gib(needed.total)} in each process, and the {machine.kind} device has "
        f"{_gib(machine.memory)} for it. The weights and their gradient take {_gib(needed.weights)}, the optimizer "
        f"{_gib(needed.optimizer)}, and a batch {_gib(needed.work)}. {advice}"
    )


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


def _ways_out(job: Job, machine: Machine, starts_trained: bool) -> Iterator[tuple[str, list[str]]]:
    """Each has words for what the user must do, and the stage's keys to set beside that."""

    def keys(stage: Stage) -> list[str]:
        changed = stage.model_dump(include={"batch_tokens", "accumulate", "recompute", "freeze"}).items()
        return [f"{key}={_typed(value)}" for key, value in changed if value != getattr(job.stage, key)]

    if stage := cheapest_fit(job, machine):
        yield "", keys(stage)
        return

    def trimmed(pieces: int) -> Stage | None:
        return cheapest_fit(dataclasses.replace(job, pieces=pieces), machine)

    sizes = range(_LEAST_PIECES, job.pieces, 1000)
    if fitting := bisect.bisect(sizes, False, key=lambda pieces: trimmed(pieces) is None):
        stage = trimmed(sizes[fitting - 1])
        assert stage is not None
        how = "`mnmt import --trim`" if starts_trained else "data.vocab_size"
        yield f"a new run of at most {sizes[fitting - 1]:,} pieces, by {how}", keys(stage)
    for parts in _TO_FREEZE if starts_trained and "decoder" not in job.stage.freeze else ():
        frozen = job.stage.model_copy(update={"freeze": sorted({*job.stage.freeze, *parts})})
        if stage := cheapest_fit(dataclasses.replace(job, stage=frozen), machine):
            yield "", keys(stage)
            break
    for cards in _CARDS if machine.kind == "cuda" else ():
        if cards > machine.ranks and (stage := cheapest_fit(job, machine._replace(ranks=cards))):
            yield f"{cards} cards, which share the optimizer's state", keys(stage)
            break


def _typed(value: object) -> str:
    """As a shell must be given it."""
    return f"'{json.dumps(value)}'" if isinstance(value, list) else json.dumps(value)


def _gib(size: int) -> str:
    return f"{size / 2**30:,.1f} GiB"


def explaining_memory(stage: Stage) -> contextlib.AbstractContextManager[None]:
    """Around work on a batch: a failure to allocate becomes advice."""
    return _advising(
        f"out of memory with batch_tokens = {stage.batch_tokens}. Halve it and double accumulate, or set "
        "recompute = true, and run again with --allow-changes to resume."
    )


def explaining_model_memory() -> contextlib.AbstractContextManager[None]:
    """Around the building of a model and its optimizer: a failure to allocate becomes advice."""
    return _advising(f"out of memory for the model and its optimizer, before any batch. {_SMALLER_MODEL}")


@contextlib.contextmanager
def _advising(advice: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        raise MnmtError(f"{advice} ({error})") from None
