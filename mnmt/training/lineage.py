"""Where a stage's model comes from: its first weights, the directions that they were trained in, and its teacher."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path

from mnmt.data.corpus import NewLanguage
from mnmt.data.prepared import PreparedData, Stream
from mnmt.data.vocabulary import Vocabulary
from mnmt.errors import MnmtError
from mnmt.model.folder import CARD, Model, read_card, weights_digest
from mnmt.model.growing import grown_weights
from mnmt.training import checkpoint, stage_folder
from mnmt.training.stage import Stage
from mnmt.training.validation import direction_of


def training_streams(stage: Stage, data: PreparedData) -> list[Stream]:
    """What the stage trains on: the pairs, the monolingual text or both, of the corpora that it has chosen."""
    streams = []
    if stage.denoising < 1:
        streams += data.streams("train", stage.corpora)
    if stage.denoising > 0:
        streams += data.text_streams("train", stage.corpora)
    return streams


@dataclasses.dataclass(frozen=True)
class Lineage:
    """A run's stages, each of which starts from an earlier one, from the initial model, or from random weights."""

    out: Path
    stages: Mapping[str, Stage]
    initial_model: Path | None
    data: PreparedData
    new_languages: Mapping[str, NewLanguage]  # which the initial model gains

    def directions(self, name: str) -> list[str]:
        """Those that the stage, or anything that it starts from, translates or once did. Any other is zero-shot."""
        folder = self.out / name
        stage = self.stages[name]
        stored = checkpoint.read_header(folder)
        # A stage that trains no more learns no direction, whatever the recipe now says.
        if stage_folder.is_only_a_model(folder):
            return read_card(folder).directions
        if stored and stored.origin.directions and stored.progress.has_trained(stage):
            return list(stored.origin.directions)

        directions: set[str] = set()
        if stage.denoising < 1:
            directions.update(map(direction_of, self.data.streams("train", stage.corpora)))
        if stage.start_from is not None:
            directions.update(self.directions(stage.start_from))
        elif self.initial_model is not None:
            directions.update(read_card(self.initial_model).directions)
        if stored and stored.progress.update > 0:  # it may have had other corpora then
            directions.update(stored.origin.directions)
        return sorted(directions)

    def origin(self, name: str) -> checkpoint.Origin:
        """What the stage's checkpoints are to say of its past."""
        stored = checkpoint.read_header(self.out / name)
        weights = stored.origin.weights if stored else self._parents_weights(name)
        teacher = stored.origin.teacher if stored else None
        if folder := self.teacher(name):
            teacher = weights_digest(folder)
        return checkpoint.Origin(weights=weights, directions=self.directions(name), teacher=teacher)

    def teacher(self, name: str) -> Path | None:
        """The folder of the model that the stage distils. None if there is none, or the stage trains no more."""
        stage = self.stages[name]
        stored = checkpoint.read_header(self.out / name)
        has_trained = stored.progress.has_trained(stage) if stored else stage_folder.is_only_a_model(self.out / name)
        if stage.teacher is None or not stage.needs_teacher or has_trained:
            return None
        if stage.teacher not in self.stages:
            return Path(stage.teacher)
        if not stage_folder.has_finished(self.out / stage.teacher):
            raise MnmtError(f"stage {name} distils {stage.teacher}, which has not finished; train that first")
        return self.out / stage.teacher

    def check_teachers_vocabulary(self, name: str, folder: Path) -> None:
        """The loss compares the two models piece by piece."""
        theirs = Vocabulary.load(folder)
        ours = self.data.vocabulary
        if theirs.pieces != ours.pieces:
            raise MnmtError(
                f"stages.{name}.teacher has another vocabulary than its student: {len(theirs):,} pieces in {folder}, "
                f"and {len(ours):,} in {self.data.folder}. A new run with no initial_model takes its teacher's."
            )

    def is_outdated(self, name: str) -> bool:
        """Whether the stage that this one began from has a different model now."""
        stored = checkpoint.read_header(self.out / name)
        if stored is None or stored.origin.weights is None:
            return False
        return self._parents_weights(name) not in (None, stored.origin.weights)

    def set_first_weights(self, name: str, model: Model) -> None:
        """Gives `model` the weights that the stage starts from, unless it has begun and so has its own."""
        folder = self.out / name
        parent = self.stages[name].start_from
        if (folder / CARD).exists():
            _load_like(model, folder)  # only to check its vocabulary
            return
        if checkpoint.read_header(folder):
            return
        if parent is not None:
            source = self.out / parent
            if not stage_folder.has_finished(source):
                raise MnmtError(f"stage {name} starts from {parent}, which has not finished; train that first")
            model.set_weights(_load_like(model, source).network.state_dict(), source)
        elif self.initial_model is not None:
            initial = _load_like(model, self.initial_model, may_be_smaller=bool(self.new_languages))
            model.set_weights(grown_weights(initial, model.vocabulary, self.new_languages), self.initial_model)

    def _parents_weights(self, name: str) -> str | None:
        parent = self.stages[name].start_from
        if parent is None or not (self.out / parent / CARD).exists():
            return None
        return weights_digest(self.out / parent)


def _load_like(model: Model, folder: Path, may_be_smaller: bool = False) -> Model:
    """The model in `folder`, which must have the same vocabulary as `model`, or else its first pieces."""
    stored = Model.load(folder)
    pieces = model.vocabulary.pieces
    if stored.vocabulary.pieces != (pieces[: len(stored.vocabulary)] if may_be_smaller else pieces):
        raise MnmtError(f"{folder} has another vocabulary than the prepared data; choose another output folder")
    return stored
