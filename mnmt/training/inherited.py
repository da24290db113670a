"""What a recipe takes from its initial model."""

from mnmt.data.corpus import LONGEST
from mnmt.errors import MnmtError
from mnmt.model.folder import Card, read_card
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
    positions = recipe.model.learned_positions
    if 0 < positions < recipe.data.max_length + 2:
        raise MnmtError(f"the model has {positions} positions, so data.max_length can be {positions - 2} at most")
    for name in recipe.stages:
        recipe.model_of(name)  # it raises for a layer that the model lacks
    return recipe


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


def _with_defaults_of(card: Card, recipe: Recipe) -> Recipe:
    """The card's `max_length` and decoding, wherever the recipe sets none."""
    data = recipe.data
    if "max_length" not in data.model_fields_set:
        data = data.model_copy(update={"max_length": min(card.max_length, LONGEST)})
    decoding = card.decoding.model_copy(update=recipe.decoding.model_dump(exclude_unset=True))
    return recipe.model_copy(update={"data": data, "decoding": decoding})
