"""This rank's batches for each update of a stage, in their fixed shapes."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from mnmt.data.batching import Drawn, Position, training_batches
from mnmt.data.prepared import Stream
from mnmt.model.folder import Model
from mnmt.training import objectives, terms
from mnmt.training.batch import Batch, Passes
from mnmt.training.examples import is_monolingual, read_pairs, with_noise
from mnmt.training.methods._base import Method
from mnmt.training.objectives._base import Objective
from mnmt.training.shapes import Shape, Shapes
from mnmt.training.stage import Stage
from mnmt.world import World

_SAMPLE = 256  # batches, at most, to which the shapes are fitted


@dataclasses.dataclass(frozen=True)
class TrainingSet:
    """The text that a stage trains on, and how it is drawn."""

    streams: Sequence[Stream]
    seed: int
    temperature: float


class Feed:
    """A batch's dropout and noise follow from its position, and not from which rank has it, or from a restart."""

    def __init__(
        self,
        text: TrainingSet,
        model: Model,
        stage: Stage,
        world: World,
        *,
        start: Position,
        longest_unpadded: int,
        methods: Sequence[Method] = (),
    ) -> None:
        self.text = text
        self.model = model
        self.stage = stage
        self.world = world
        self.longest_unpadded = longest_unpadded
        self.methods = methods
        self.position = start  # of the next batch
        self._upcoming = self._draw_from(start)
        self._translating = terms.objective_with_terms(stage.objective, stage)
        self._denoising = terms.objective_with_terms(objectives.DEFAULT, stage)
        self._shapes = self._fit_shapes()

    def next_update(self) -> list[Batch]:
        """Every rank walks the same sequence and takes its share, so all know the token count without asking."""
        for method in self.methods:
            method.before_update(self._draw_from(self.position))
        everyones = list(itertools.islice(self._upcoming, self.stage.accumulate * self.world.size))
        last = everyones[-1].position
        self.position = Position(window=last.window, batch=last.batch + 1)
        tokens = sum(drawn.selection.target_tokens for drawn in everyones)
        own = everyones[self.world.rank :: self.world.size]
        return [self._batch(self._passes(drawn), normalizer=tokens, seed=self._seed(drawn)) for drawn in own]

    def two_of_one_shape(self) -> tuple[Batch, Batch]:
        """For checking a replay: the second has half of the first's pairs, and another dropout and share."""
        drawn = next(self._draw_from(Position()))
        whole = self._passes(drawn)
        half = self._passes(drawn, part=slice(None, None, -2))
        first = self._batch(whole, normalizer=whole.tokens, seed=0)
        return first, half.batch(first.shape, half.tokens, dropout=np.random.default_rng(1))

    def _fit_shapes(self) -> dict[Objective, Shapes]:
        """To the stage's first batches, wherever it resumes."""
        first_window = itertools.takewhile(lambda drawn: drawn.position.window == 0, self._draw_from(Position()))
        needs: dict[Objective, list[Shape]] = {self._translating: [], self._denoising: []}
        for drawn in itertools.islice(first_window, _SAMPLE):
            passes = self._passes(drawn)
            needs[passes.objective].append(passes.least_shape(self.longest_unpadded))
        return {objective: Shapes(sample, self.stage.batch_tokens) for objective, sample in needs.items()}

    def _draw_from(self, start: Position) -> Iterator[Drawn]:
        return training_batches(
            self.text.streams,
            batch_tokens=self.stage.batch_tokens,
            temperature=self.text.temperature,
            seed=self.text.seed,
            start=start,
            denoising=self.stage.denoising,
            by_target=any(method.batches_by_target for method in self.methods),
        )

    def _seed(self, drawn: Drawn) -> int:
        return int(np.random.SeedSequence((self.text.seed, *drawn.position)).generate_state(1)[0])

    def _passes(self, drawn: Drawn, part: slice = slice(None)) -> Passes:
        streams = self.text.streams
        seed = self._seed(drawn)
        examples = read_pairs(streams, drawn.selection, self.model.vocabulary, seed)
        for method in self.methods:
            examples = method.rewrite(examples, drawn.position, np.random.default_rng((seed, 2)))
        objective = self._translating
        if is_monolingual(streams, drawn.selection):
            objective = self._denoising
            examples = with_noise(examples, self.model, self.stage.noise, seed)
        return Passes(examples[part], objective, self.model.card.model.tags)

    def _batch(self, passes: Passes, *, normalizer: int, seed: int) -> Batch:
        shape = self._shapes[passes.objective].fit(passes.least_shape(self.longest_unpadded))
        dropout = np.random.default_rng((seed, 1))  # the noise has the seed alone
        return passes.batch(shape, normalizer, dropout)
