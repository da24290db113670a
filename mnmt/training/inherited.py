"""What a recipe takes from its initial model, and from its teachers."""

from pathlib import Path

from mnmt.data.corpus import LONGEST
from mnmt.errors import MnmtError
from mnmt.model.folder import Card, read_card
from mnmt.model.tags import ADDED_TOKENS
from mnmt.model.transformer import ModelSettings
from mnmt.settings import differences
from mnmt.terminal import console
from mnmt.training.recipe import Recipe


def with_initial_shape(recipe: Recipe) -> Recipe:
    """With an initial model, [model] is that model's, but for the dropout. So are the defaults that version 3 keeps."""
    if recipe.initial_model is not None:
        folder = recipe.initial_model.expanduser().absolute()
        card = read_card(folder)
        given = recipe.model.model_dump(exclude_unset=True)
        shape = card.model.model_copy(update={"dropout": given.get("dropout", card.model.dropout)})
        if changes := differences(shape.model_dump(), shape.model_dump() | given, "model"):
            raise MnmtError(f"the shape is that of {folder}, so [model] cannot change it: {'; '.join(changes)}")
        recipe = recipe.model_copy(update={"model": shape, "initial_model": folder})
        if recipe.keeps_initial_defaults:
            recipe = _with_defaults_of(card, recipe)
    for name, teacher in recipe.outside_teachers().items():
        recipe = _with_teacher(recipe, name, teacher.expanduser().absolute())
    _check_positions(recipe.model, recipe.data.max_length, "the model")
    for name in recipe.stages:
        recipe.model_of(name)  # it raises for a layer that the model lacks
    return recipe


def vocabulary_owner(recipe: Recipe) -> Path | None:
    """The model whose vocabulary the run takes: the initial one, or else a teacher. With None, the run learns one."""
    return recipe.initial_model or next(iter(recipe.outside_teachers().values()), None)


def warn_of_lost_defaults(recipe: Recipe) -> None:
    """Before version 3, a key that the recipe leaves out has mnmt's default, and not the initial model's value."""
    if recipe.initial_model is None:
        return
    kept = _with_defaults_of(read_card(recipe.initial_model), recipe)
    if lost := differences(kept.model_dump(), recipe.model_dump()):
        console.print(
            f"warning: this recipe resets what initial_model has: {'; '.join(lost)}. Set those keys, or write "
            "version = 3 in a new run's recipe to keep the model's."
        )


def warn_of_unguarded_start(recipe: Recipe) -> None:
    """Before version 3, a stage's best model may be worse than the initial model, unless it sets `keep_start`."""
    if recipe.initial_model is None:
        return
    for name, stage in recipe.stages.items():
        if stage.start_from is None and "keep_start" not in stage.validation.model_fields_set:
            console.print(
                f"warning: stage {name} does not compare its models with initial_model, so its best may be worse. "
                "In a new run's recipe, write version = 3, or set validation.keep_start to true or false."
            )


def _with_defaults_of(card: Card, recipe: Recipe) -> Recipe:
    """The card's `max_length` and decoding, wherever the recipe sets none."""
    data = recipe.data
    if "max_length" not in data.model_fields_set:
        data = data.model_copy(update={"max_length": min(card.max_length, LONGEST)})
    decoding = card.decoding.model_copy(update=recipe.decoding.model_dump(exclude_unset=True))
    return recipe.model_copy(update={"data": data, "decoding": decoding})


def _with_teacher(recipe: Recipe, name: str, folder: Path) -> Recipe:
    """A student reads the same tokens as its teacher, so one from random weights takes the teacher's tags."""
    try:
        teacher = read_card(folder).model
    except MnmtError as error:
        raise MnmtError(f"stages.{name}.teacher is not an earlier stage, and {error}") from None
    model = recipe.model
    if recipe.initial_model is None and "tags" not in model.model_fields_set:
        model = model.model_copy(update={"tags": teacher.tags})
    if model.tags != teacher.tags:
        raise MnmtError(f'stages.{name}.teacher has model.tags = "{teacher.tags}", and its student "{model.tags}"')
    _check_positions(teacher, recipe.data.max_length, f"stages.{name}.teacher")
    stage = recipe.stages[name].model_copy(update={"teacher": str(folder)})
    return recipe.model_copy(update={"model": model, "stages": recipe.stages | {name: stage}})


def _check_positions(model: ModelSettings, max_length: int, owner: str) -> None:
    positions = model.learned_positions
    most = positions - ADDED_TOKENS
    if positions and max_length > most:
        raise MnmtError(f"{owner} has {positions} positions, so data.max_length can be {most} at most")
