"""The settings that a recipe leaves out, fitted to the amount of text and to the device.

docs/training.md states the rule, and says where it has been measured.
"""

import contextlib
import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from mnmt.data.prepared import PreparedData, Stream
from mnmt.model.tags import ADDED_TOKENS
from mnmt.support.errors import MnmtError
from mnmt.support.settings import S, Settings, with_defaults
from mnmt.training.recipe import Recipe
from mnmt.training.stage import Stage

SIZES = ("width", "heads", "ffn", "encoder_layers", "decoder_layers")
MODEL_KEYS = (*SIZES, "dropout")
_STEP_KEYS = ("optimizer", "learning_rate", "weight_decay", "batch_tokens")
STAGE_KEYS = (*_STEP_KEYS, "updates", "validate_every", "patience")


@dataclasses.dataclass(frozen=True)
class Row:
    """What suits a text of up to so many examples. A pair is an example in each direction that is trained."""

    examples: float
    sizes: tuple[int, ...]  # as `SIZES` names them
    dropout: float
    batch_tokens: int
    epochs: int


ROWS = (
    Row(30_000, (128, 4, 256, 2, 2), dropout=0.3, batch_tokens=2048, epochs=40),
    Row(120_000, (128, 4, 384, 3, 3), dropout=0.2, batch_tokens=4096, epochs=20),
    Row(600_000, (192, 6, 576, 3, 2), dropout=0.1, batch_tokens=4096, epochs=8),
    Row(6_000_000, (512, 8, 2048, 6, 6), dropout=0.2, batch_tokens=4096, epochs=20),
    Row(math.inf, (512, 8, 2048, 6, 6), dropout=0.1, batch_tokens=4096, epochs=8),
)
_ON_A_CPU = 3  # rows. It would take days over the others
_FEWEST_UPDATES = 200
_MOST_UPDATES = 300_000
_VALIDATIONS = 10  # of a stage, at least


def _row(streams: Sequence[Stream], on_gpu: bool) -> Row:
    rows = ROWS if on_gpu else ROWS[:_ON_A_CPU]
    examples = sum(map(len, streams))
    return next((row for row in rows if examples <= row.examples), rows[-1])


def _has_a_size(recipe: Recipe) -> bool:
    return recipe.initial_model is not None or bool(recipe.model.model_fields_set & {*SIZES, "dispos"})


def _has_a_length(stage: Stage) -> bool:
    return "updates" in stage.model_fields_set or stage.epochs is not None


def with_model(recipe: Recipe, data: PreparedData, *, on_gpu: bool) -> Recipe:
    """Only a new model with no size of its own is fitted, since the sizes must suit each other."""
    if _has_a_size(recipe):
        return recipe
    row = _row([*data.streams("train"), *data.text_streams("train")], on_gpu)
    model = _where_left_out(recipe.model, dropout=row.dropout, **dict(zip(SIZES, row.sizes, strict=True)))
    fitted = with_defaults(recipe, model=model)
    with contextlib.suppress(MnmtError):  # a method may name a layer that only Transformer-base has
        for name in recipe.stages:
            fitted.model_of(name)
        return fitted
    return recipe


def fitted_stage(recipe: Recipe, name: str, data: PreparedData, *, on_gpu: bool, processes: int) -> Stage:
    """The recipe's model must be settled, and so must the stage that this one starts from."""
    stage = recipe.stages[name]
    streams = streams_of(stage, data)
    row = _row(streams, on_gpu)
    optimizer = "muon" if recipe.initial_model is None else "torch"
    if stage.start_from is not None:
        optimizer = recipe.stages[stage.start_from].optimizer
    stage = _where_left_out(stage, optimizer=optimizer, batch_tokens=row.batch_tokens)

    is_muon = stage.optimizer == "muon"
    share = 1 / 4 if recipe.initial_model else 1 / 2 if stage.start_from else 1  # of a new model's rate and length
    rate = share * (1e-2 if is_muon else 3e-3) * min(1, 128 / recipe.model.width)
    stage = _where_left_out(stage, learning_rate=float(f"{rate:.2g}"), weight_decay=0.1 if is_muon else 0.0)
    if _has_a_length(stage):
        return stage

    tokens_in_an_update = stage.batch_tokens * stage.accumulate * processes
    updates = int(float(f"{share * row.epochs * tokens_of(streams) / tokens_in_an_update:.2g}"))
    updates = min(max(updates, _FEWEST_UPDATES), _MOST_UPDATES)
    stage = _where_left_out(stage, updates=updates, validate_every=min(1000, updates // _VALIDATIONS))
    # Scores stall while the rate is high, and rise again as it falls. So a short wait would stop a stage too soon.
    return _where_left_out(stage, patience=math.ceil(updates / 3 / stage.validate_every))


def streams_of(stage: Stage, data: PreparedData) -> list[Stream]:
    """Those that the stage trains on."""
    pairs = data.streams("train", stage.corpora) if stage.denoising < 1 else []
    texts = data.text_streams("train", stage.corpora) if stage.denoising > 0 else []
    return pairs + texts


def described(recipe: Recipe, names: Sequence[str], *, is_first: bool) -> list[str]:
    """What was fitted: a line for each of these stages, and before the run's first stage one for the model."""

    def line(table: str, settings: Settings, keys: Sequence[str]) -> list[str]:
        chosen = [f"{key} = {getattr(settings, key)!r}" for key in keys if key not in settings.model_fields_set]
        return [f"chosen for [{table}]: {', '.join(chosen)}"] if chosen else []

    lines = line("model", recipe.model, MODEL_KEYS) if is_first and not _has_a_size(recipe) else []
    for name in names:
        stage = recipe.stages[name]
        lines += line(f"stages.{name}", stage, _STEP_KEYS if _has_a_length(stage) else STAGE_KEYS)
    return lines


def tokens_of(streams: Sequence[Stream]) -> float:
    """As `batch_tokens` counts them, from a sample of each stream."""
    total = 0.0
    for stream in filter(len, streams):
        sample = np.arange(0, len(stream), 1 + len(stream) // 1000)
        total += len(stream) * (np.maximum(*stream.lengths(sample)).mean() + ADDED_TOKENS)
    return total


def _where_left_out(settings: S, **values: object) -> S:
    return with_defaults(settings, **{key: x for key, x in values.items() if key not in settings.model_fields_set})
