"""This rank's batches for each update of a stage, in their fixed shapes."""

import itertools
from collections.abc import Iterator

import numpy as np

from mnmt.data.batching import Drawn, Position, training_batches
from mnmt.model.folder import Model
from mnmt.training.batch import Batch, BatchText
from mnmt.training.chosen import Methods
from mnmt.training.examples import is_monolingual, read_pairs, with_noise
from mnmt.training.method import StageInputs
from mnmt.training.passes import Objective
from mnmt.training.shapes import Shape, Shapes

_SAMPLE = 256  # batches, at most, to which the shapes are fitted


def draw(inputs: StageInputs, methods: Methods, start: Position) -> Iterator[Drawn]:
    """All ranks' batches, without end."""
    return training_batches(
        inputs.streams,
        batch_tokens=methods.stage.batch_tokens,
        temperature=inputs.temperature,
        seed=inputs.seed,
        start=start,
        denoising=methods.stage.denoising,
        by_target=methods.batches_by_target,
    )


def batches_in_an_epoch(inputs: StageInputs, methods: Methods) -> float:
    """An epoch draws as many examples as the stage has. The first window shows how many go into a batch."""
    sizes = [len(drawn.selection.pairs) for drawn in _first_window(inputs, methods)]
    return len(sizes) * sum(map(len, inputs.streams)) / sum(sizes)


def _first_window(inputs: StageInputs, methods: Methods) -> Iterator[Drawn]:
    return itertools.takewhile(lambda drawn: drawn.position.window == 0, draw(inputs, methods, Position()))


class Feed:
    """A batch's dropout and noise follow from its position, and not from which rank has it, or from a restart."""

    def __init__(
        self, inputs: StageInputs, methods: Methods, model: Model, *, start: Position, longest_unpadded: int
    ) -> None:
        self.inputs = inputs
        self.methods = methods
        self.model = model
        self.longest_unpadded = longest_unpadded
        self.position = start  # of the next batch
        self._upcoming = draw(inputs, methods, start)
        self._shapes = self._fit_shapes()

    def next_update(self) -> list[Batch]:
        """Every rank walks the same sequence and takes its share, so all know the token count without asking."""
        world = self.inputs.world
        for method in self.methods:
            method.before_update(draw(self.inputs, self.methods, self.position))
        everyones = list(itertools.islice(self._upcoming, self.methods.stage.accumulate * world.size))
        last = everyones[-1].position
        self.position = Position(window=last.window, batch=last.batch + 1)
        tokens = sum(drawn.selection.target_tokens for drawn in everyones)
        own = everyones[world.rank :: world.size]
        return [self._batch(self._text(drawn), normalizer=tokens, seed=self._seed(drawn)) for drawn in own]

    def two_of_one_shape(self) -> tuple[Batch, Batch]:
        """For checking a replay: the second has half of the first's pairs, and another dropout and share."""
        drawn = next(draw(self.inputs, self.methods, Position()))
        whole = self._text(drawn)
        half = self._text(drawn, part=slice(None, None, -2))
        first = self._batch(whole, normalizer=whole.tokens, seed=0)
        return first, half.batch(first.shape, half.tokens, dropout=np.random.default_rng(1))

    def _fit_shapes(self) -> dict[Objective, Shapes]:
        """To the stage's first batches, wherever it resumes."""
        needs: dict[Objective, list[Shape]] = {self.methods.translating: [], self.methods.denoising: []}
        for drawn in itertools.islice(_first_window(self.inputs, self.methods), _SAMPLE):
            text = self._text(drawn)
            needs[text.objective].append(text.least_shape(self.longest_unpadded))
        return {objective: Shapes(sample, self.methods.stage.batch_tokens) for objective, sample in needs.items()}

    def _seed(self, drawn: Drawn) -> int:
        return int(np.random.SeedSequence((self.inputs.seed, *drawn.position)).generate_state(1)[0])

    def _text(self, drawn: Drawn, part: slice = slice(None)) -> BatchText:
        streams = self.inputs.streams
        seed = self._seed(drawn)
        examples = read_pairs(streams, drawn.selection, self.model.vocabulary, seed)
        for method in self.methods:
            examples = method.rewrite(examples, drawn.position, np.random.default_rng((seed, 2)))
        objective = self.methods.translating
        if is_monolingual(streams, drawn.selection):
            objective = self.methods.denoising
            examples = with_noise(examples, self.model, self.methods.stage.noise, seed)
        return BatchText(examples[part], objective, self.model.card.model.tags)

    def _batch(self, text: BatchText, *, normalizer: int, seed: int) -> Batch:
        shape = self._shapes[text.objective].fit(text.least_shape(self.longest_unpadded))
        dropout = np.random.default_rng((seed, 1))  # the noise has the seed alone
        return text.batch(shape, normalizer, dropout)
