"""Turns a stage's length in epochs into updates."""

import itertools
import math
from pathlib import Path

from mnmt.data.batching import Position, training_batches
from mnmt.data.prepared import PreparedData
from mnmt.terminal import console
from mnmt.training import checkpoint
from mnmt.training.lineage import training_streams
from mnmt.training.methods.chosen import batches_by_target
from mnmt.training.recipe import Recipe
from mnmt.world import World

_DECISIVE = {"epochs", "corpora", "denoising", "batch_tokens", "accumulate"}


def with_updates(recipe: Recipe, out: Path, data: PreparedData, world: World) -> Recipe:
    """Each stage that has `epochs` gets the `updates` that they take."""
    stages = dict(recipe.stages)
    for name, stage in recipe.stages.items():
        if stage.epochs is None:
            continue
        stored = checkpoint.read_header(out / name)
        if stored and stored.stage.model_dump(include=_DECISIVE) == stage.model_dump(include=_DECISIVE):
            updates = stored.stage.updates  # so that its schedule stays, even on another number of processes
        else:
            batches = stage.epochs * _batches_in_an_epoch(recipe, name, data)
            updates = math.ceil(batches / (stage.accumulate * world.size))
            if world.leads and updates <= stage.warmup:
                console.print(
                    f"warning: stage {name} has {updates} updates in its {stage.epochs:g} epochs, so it ends within "
                    f"its warmup of {stage.warmup}. Lower stages.{name}.warmup."
                )
        stages[name] = stage.model_copy(update={"updates": updates})
    return recipe.model_copy(update={"stages": stages})


def _batches_in_an_epoch(recipe: Recipe, name: str, data: PreparedData) -> float:
    """An epoch draws as many examples as the stage has. The first window shows how many go into a batch."""
    stage = recipe.stages[name]
    streams = training_streams(stage, data)
    endless = training_batches(
        streams,
        batch_tokens=stage.batch_tokens,
        temperature=recipe.data.temperature,
        seed=recipe.seed_of(name),
        start=Position(),
        denoising=stage.denoising,
        by_target=batches_by_target(stage),
    )
    _, window = next(itertools.groupby(endless, key=lambda drawn: drawn.position.window))
    sizes = [len(drawn.selection.pairs) for drawn in window]
    return len(sizes) * sum(map(len, streams)) / sum(sizes)
