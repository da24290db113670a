"""Where a stage's model comes from: its first weights, the directions that they were trained in, and its teacher."""

import dataclasses
from pathlib import Path

import torch

from mnmt.data.prepared import PreparedData
from mnmt.data.vocabulary import Vocabulary
from mnmt.model.folder import Card, Model, read_card, weights_digest
from mnmt.model.growing import grown_weights
from mnmt.support.errors import MnmtError
from mnmt.training.chosen import Methods
from mnmt.training.folder import RunFolder
from mnmt.training.progress import Origin
from mnmt.training.recipe import Recipe


@dataclasses.dataclass(frozen=True)
class Lineage:
    """A run's stages, each of which starts from an earlier one, from the initial model, or from random weights."""

    run: RunFolder
    recipe: Recipe
    data: PreparedData

    def directions(self, name: str) -> list[str]:
        """Those that the stage, or anything that it starts from, translates or once did. Any other is zero-shot."""
        folder = self.run.stage(name)
        stage = self.recipe.stages[name]
        stored = folder.header()
        # A stage that trains no more learns no direction, whatever the recipe now says.
        if folder.is_only_a_model():
            return read_card(folder.path).directions
        if stored and stored.origin.directions and stored.progress.has_trained(stage):
            return list(stored.origin.directions)

        directions: set[str] = set()
        if stage.denoising < 1:
            directions.update(stream.direction for stream in self.data.streams("train", stage.corpora))
        if stage.start_from is not None:
            directions.update(self.directions(stage.start_from))
        elif self.recipe.initial_model is not None:
            directions.update(read_card(self.recipe.initial_model).directions)
        if stored and stored.progress.update > 0:  # it may have had other corpora then
            directions.update(stored.origin.directions)
        return sorted(directions)

    def origin(self, name: str) -> Origin:
        """What the stage's checkpoints are to say of its past."""
        stored = self.run.stage(name).header()
        weights = stored.origin.weights if stored else self._parents_weights(name)
        teacher = stored.origin.teacher if stored else None
        if folder := self.teacher(name):
            teacher = weights_digest(folder)
        return Origin(weights=weights, directions=self.directions(name), teacher=teacher)

    def teacher(self, name: str) -> Path | None:
        """The folder of the stage's teacher. None if there is none, or the stage trains no more."""
        stage = self.recipe.stages[name]
        teacher = Methods(stage).teacher
        stored = self.run.stage(name).header()
        has_trained = stored.progress.has_trained(stage) if stored else self.run.stage(name).is_only_a_model()
        if teacher is None or has_trained:
            return None
        if teacher not in self.recipe.stages:
            return Path(teacher)
        if not self.run.stage(teacher).has_finished():
            raise MnmtError(f"stage {name} distils {teacher}, which has not finished; train that first")
        return self.run.stage(teacher).path

    def check_teachers_vocabularies(self) -> None:
        """The loss compares the two models piece by piece."""
        ours = self.data.vocabulary
        for name, folder in self.recipe.outside_teachers().items():
            theirs = Vocabulary.load(folder)
            if theirs.pieces != ours.pieces:
                raise MnmtError(
                    f"stages.{name}.teacher has another vocabulary than its student: {len(theirs):,} pieces in "
                    f"{folder}, and {len(ours):,} in {self.data.folder}. A new run with no initial_model takes its "
                    "teacher's."
                )

    def is_outdated(self, name: str) -> bool:
        """Whether the stage that this one began from has a different model now."""
        stored = self.run.stage(name).header()
        if stored is None or stored.origin.weights is None:
            return False
        return self._parents_weights(name) not in (None, stored.origin.weights)

    def first_model(self, name: str) -> Model:
        """With the weights that the stage starts from, unless it has begun and so has its own."""
        recipe = self.recipe
        card = Card(
            model=recipe.model_of(name),
            max_length=recipe.data.max_length,
            directions=self.directions(name),
            decoding=recipe.decoding,
        )
        torch.manual_seed(recipe.seed_of(name))
        model = Model.new(card, self.data.vocabulary)

        folder = self.run.stage(name)
        parent = recipe.stages[name].start_from
        if folder.has_model():
            _load_like(model, folder.path)  # only to check its vocabulary
        if folder.has_begun():
            return model
        if parent is not None:
            source = self.run.stage(parent)
            if not source.has_finished():
                raise MnmtError(f"stage {name} starts from {parent}, which has not finished; train that first")
            model.set_weights(_load_like(model, source.path).network.state_dict(), source.path)
        elif recipe.initial_model is not None:
            initial = _load_like(model, recipe.initial_model, may_be_smaller=True)
            model.set_weights(grown_weights(initial, model.vocabulary, recipe.data.new_languages), recipe.initial_model)
        elif recipe.first_weights == "copying":
            model.network.start_by_copying()
        return model

    def _parents_weights(self, name: str) -> str | None:
        parent = self.recipe.stages[name].start_from
        if parent is None or not self.run.stage(parent).has_model():
            return None
        return weights_digest(self.run.stage(parent).path)


def _load_like(model: Model, folder: Path, may_be_smaller: bool = False) -> Model:
    """The model in `folder`, which must have the same vocabulary as `model`, or else its first pieces."""
    stored = Model.load(folder)
    is_smaller = len(stored.vocabulary) < len(model.vocabulary)
    if not model.vocabulary.extends(stored.vocabulary) or (is_smaller and not may_be_smaller):
        raise MnmtError(f"{folder} has another vocabulary than the prepared data; choose another output folder")
    return stored
