"""The defaults that depend on something: on the initial model, a teacher, the stage's methods or the data."""

from collections.abc import Sequence
from pathlib import Path

from mnmt.data.corpus import LONGEST
from mnmt.data.prepared import Stream
from mnmt.model.folder import read_card
from mnmt.model.tags import ADDED_TOKENS
from mnmt.model.transformer import ModelSettings
from mnmt.support.errors import MnmtError
from mnmt.support.settings import differences, with_defaults
from mnmt.training.chosen import Methods
from mnmt.training.recipe import Recipe
from mnmt.training.stage import Stage

_ENOUGH_SENTENCES = 200  # in all directions together. With fewer, chrF is noisier than the loss


def from_models(recipe: Recipe) -> Recipe:
    """With an initial model, [model] is that model's, but for the dropout. So are `max_length` and [decoding]."""
    if recipe.initial_model is not None:
        recipe = _from_initial_model(recipe, recipe.initial_model.expanduser().absolute())
    for name, teacher in recipe.outside_teachers().items():
        recipe = _from_teacher(recipe, name, teacher.expanduser().absolute())
    _check_positions(recipe.model, recipe.data.max_length, "the model")
    for name in recipe.stages:
        recipe.model_of(name)  # it raises for a layer that the model lacks
    return recipe


def with_choice_of_model(
    stage: Stage, *, starts_trained: bool, valid: Sequence[Stream], trained: Sequence[str]
) -> Stage:
    """Settles `best_by` and `keep_start`. `valid` has the stage's validation pairs, and `trained` its directions."""
    methods = Methods(stage)
    own = stage.validation
    keep_start = starts_trained and methods.is_plain if own.keep_start is None else own.keep_start
    supervised = [stream for stream in valid if stream.direction in trained]
    sampled = [stream for stream in supervised if not own.directions or stream.direction in own.directions]
    sentences = sum(len(stream) if own.sentences is None else min(len(stream), own.sentences) for stream in sampled)

    if own.best_by is not None:
        best_by = own.best_by
    elif methods.is_for_zero_shot and not keep_start:
        best_by = "update"
    elif stage.denoising < 1 and sentences >= _ENOUGH_SENTENCES:
        best_by = "chrf/supervised"
    elif stage.denoising < 1 and 0 < len(supervised) < len(valid):
        best_by = "loss/supervised"
    else:
        best_by = "loss"
    return with_defaults(stage, validation=with_defaults(own, best_by=best_by, keep_start=keep_start))


def _from_initial_model(recipe: Recipe, folder: Path) -> Recipe:
    card = read_card(folder)
    given = recipe.model.model_dump(exclude_unset=True)
    shape = card.model.model_dump() | {"dropout": given.get("dropout", card.model.dropout)}
    if changes := differences(shape, shape | given, "model"):
        raise MnmtError(f"the shape is that of {folder}, so [model] cannot change it: {'; '.join(changes)}")
    data = recipe.data
    if "max_length" not in data.model_fields_set:
        data = with_defaults(data, max_length=min(card.max_length, LONGEST))
    decoding = with_defaults(recipe.decoding, **card.decoding.model_dump(exclude=recipe.decoding.model_fields_set))
    model = with_defaults(recipe.model, **shape)
    return with_defaults(recipe, initial_model=folder, model=model, data=data, decoding=decoding)


def _from_teacher(recipe: Recipe, name: str, folder: Path) -> Recipe:
    """A student reads the same tokens as its teacher, so one from random weights takes the teacher's tags."""
    try:
        teacher = read_card(folder).model
    except MnmtError as error:
        raise MnmtError(f"stages.{name}.teacher is not an earlier stage, and {error}") from None
    model = recipe.model
    if recipe.initial_model is None and "tags" not in model.model_fields_set:
        model = with_defaults(model, tags=teacher.tags)
    if model.tags != teacher.tags:
        raise MnmtError(f'stages.{name}.teacher has model.tags = "{teacher.tags}", and its student "{model.tags}"')
    _check_positions(teacher, recipe.data.max_length, f"stages.{name}.teacher")
    stage = with_defaults(recipe.stages[name], teacher=str(folder))
    return with_defaults(recipe, model=model, stages=recipe.stages | {name: stage})


def _check_positions(model: ModelSettings, max_length: int, owner: str) -> None:
    positions = model.learned_positions
    most = positions - ADDED_TOKENS
    if positions and max_length > most:
        raise MnmtError(f"{owner} has {positions} positions, so data.max_length can be {most} at most")
