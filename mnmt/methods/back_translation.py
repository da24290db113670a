"""Back-translation (Gu et al., 2019; Zhang et al., 2020): the model makes new sources for its training targets.

It can also make a new target for a source, as in the teacher-student method of Chen et al. (2017).

Every `renew_every` updates it translates for just the batches that come next. So the cost and the memory do not grow
with the corpus.
"""

import collections
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from pydantic import Field, NonNegativeInt, PositiveInt, model_validator
from torch import Tensor

from mnmt.data.batching import Drawn, Position
from mnmt.data.corpus import DataSettings, Language
from mnmt.data.prepared import Integers, Stream, TextStream
from mnmt.decoding.sampling import Sampling
from mnmt.decoding.translator import start_job, with_current_weights
from mnmt.model.folder import MAX_BEAM, DecodingSettings
from mnmt.model.tags import ADDED_TOKENS
from mnmt.support.errors import MnmtError
from mnmt.support.settings import Settings
from mnmt.training.examples import Example
from mnmt.training.method import Method, StageInputs
from mnmt.training.stage import Share, Stage

_LINES = 1024  # that a rank translates at a turn


class Table(Settings):
    """Which examples get a sentence that the model makes, and how it makes them."""

    share: Share = 0.5
    """Of the pairs whose target has a zero-shot direction into it"""
    forward_share: Share = 0.0
    """Of the other pairs, those that get a new target instead"""
    monolingual_share: Share = 1.0
    """Of the monolingual examples. The others are denoised"""
    languages: list[Language] = []
    """To make sentences in. Empty: all that the stage has"""
    renew_every: PositiveInt = 200
    """The updates that are translated for at once"""
    beam: int = Field(default=1, ge=1, le=MAX_BEAM)
    """For those translations"""
    top_k: NonNegativeInt = 0
    """Sample from this many of the likeliest pieces. 0 searches"""
    drop_loops: bool = True
    """Leave out a translation that repeats itself more than its source"""

    @model_validator(mode="after")
    def _check(self) -> "Table":
        if self.top_k and self.beam > 1:
            raise ValueError(f"top_k samples in place of a beam search, so leave out the beam of {self.beam}")
        return self


class _Place(NamedTuple):
    """An example of the stage's endless sequence."""

    window: int
    batch: int
    row: int


class _Made(NamedTuple):
    """A sentence that the model has written, to stand on one side of an example."""

    is_target: bool
    tag: int
    pieces: Integers


class _Order(NamedTuple):
    """A sentence to translate, and where the result will stand."""

    place: _Place
    is_target: bool
    text: str
    repeats: int  # as `_repeats` counts them in its pieces


class _Option(NamedTuple):
    """One way to remake the examples of a stream."""

    is_target: bool
    share: float
    languages: list[str]


class BackTranslation(Method):
    """It turns a pair into one of a direction that has no pairs. Monolingual text gets a source in any language."""

    class Keys(Stage):
        back_translation: Table | None = None

    stage: Keys
    translates = True

    @property
    def settings(self) -> Table:
        assert self.stage.back_translation is not None
        return self.stage.back_translation

    def check(self, data: DataSettings, table: str) -> None:
        if self.settings.monolingual_share and self.stage.denoising:
            texts = [corpus for corpus in data.monolingual if corpus.name in self.stage.corpora] or data.monolingual
            if any(corpus.join != 1 for corpus in texts):
                raise ValueError(
                    f"{table}.back_translation translates single sentences, so give data.monolingual join = 1"
                )

    def prepare(self, inputs: StageInputs) -> None:
        super().prepare(inputs)
        self._batches_per_update = self.stage.accumulate * inputs.world.size
        self._options = [self._options_for(stream) for stream in inputs.streams]
        if not any(self._options):
            raise MnmtError(
                f"stages.{inputs.folder.name}.back_translation has no source to make: each of its languages already "
                "has pairs into every target. Add a third language, or monolingual text and a share of denoising."
            )
        self._batches_left = 0  # that have been translated for
        self._made: dict[_Place, _Made] = {}
        # Empty until an update begins, so that the batches' shapes are planned alike wherever the stage resumes.
        self._in_use: dict[_Place, _Made] = {}

    def before_update(self, upcoming: Iterator[Drawn]) -> None:
        if self._batches_left < self._batches_per_update:
            self._batches_left = self.settings.renew_every * self._batches_per_update
            self._made = self._translate(self._orders(itertools.islice(upcoming, self._batches_left)))
        self._batches_left -= self._batches_per_update
        self._in_use = self._made

    def rewrite(self, examples: list[Example], position: Position, rng: np.random.Generator) -> list[Example]:
        found = {row: self._in_use.get(_Place(*position, row)) for row in range(len(examples))}
        rewritten = list(examples)
        for is_target in (False, True):
            made = {row: each for row, each in found.items() if each is not None and each.is_target == is_target}
            lengths = [len(example.y if is_target else example.x) for example in examples]
            growth = {row: len(each.pieces) - lengths[row] for row, each in made.items()}
            # A batch that outgrew batch_tokens would take a shape of twice the size, so what does not fit is left.
            room = self.stage.batch_tokens - sum(lengths) - ADDED_TOKENS * len(lengths)
            for row in sorted(made, key=growth.__getitem__):
                room -= growth[row]
                if room >= 0 or growth[row] <= 0 or len(examples) == 1:
                    remake = examples[row].with_target if is_target else examples[row].with_source
                    rewritten[row] = remake(made[row].pieces, made[row].tag)
        return rewritten

    def state(self) -> dict[str, Tensor]:
        rows = [(*place, made.tag, len(made.pieces)) for place, made in self._made.items()]
        pieces = [np.zeros(0, np.int64), *(made.pieces for made in self._made.values())]
        return {
            "batches_left": torch.tensor(self._batches_left),
            "examples": torch.tensor(rows, dtype=torch.int64).reshape(-1, 5),  # window, batch, row, tag, length
            "targets": torch.tensor([row for row, made in enumerate(self._made.values()) if made.is_target]).long(),
            "pieces": torch.from_numpy(np.concatenate(pieces)),  # of all the sentences, end to end
        }

    def restore(self, state: Mapping[str, Tensor]) -> None:
        self._batches_left = 0
        self._made = {}
        if not state:
            return
        self._batches_left = int(state["batches_left"])
        pieces = state["pieces"].numpy()
        targets = set(state["targets"].tolist()) if "targets" in state else set()
        start = 0
        for row, (*place, tag, length) in enumerate(state["examples"].tolist()):
            self._made[_Place(*place)] = _Made(row in targets, tag, pieces[start : start + length])
            start += length

    def _options_for(self, stream: Stream) -> list[_Option]:
        """In the order in which they are tried."""
        streams = self.inputs.streams
        paired = {(each.source, each.target) for each in streams}
        languages = self.settings.languages or sorted({code for direction in paired for code in direction})
        for language in languages:
            self.inputs.data.vocabulary.tag(language)  # it raises for one that the model lacks
        others = [code for code in languages if code not in (stream.source, stream.target)]
        if isinstance(stream, TextStream):
            options = [_Option(is_target=False, share=self.settings.monolingual_share, languages=others)]
        else:
            sources = [code for code in others if (code, stream.target) not in paired]
            targets = [code for code in others if (stream.source, code) not in paired]
            options = [
                _Option(is_target=False, share=self.settings.share, languages=sources),
                _Option(is_target=True, share=self.settings.forward_share, languages=targets),
            ]
        return [option for option in options if option.languages]

    def _orders(self, batches: Iterator[Drawn]) -> dict[tuple[str, str], list[_Order]]:
        """What to translate for these batches, by the language from which and into which."""
        trained = set(self.model.card.directions)
        orders = collections.defaultdict(list)
        for position, selection in batches:
            rng = np.random.default_rng((self.inputs.seed, *position, 1))
            for row, (number, index) in enumerate(zip(selection.streams, selection.pairs, strict=True)):
                options = [each for each in self._options[number] if each.share]
                option = next((each for each in options if rng.random() < each.share), None)
                if option is None:
                    continue
                stream = self.inputs.streams[number]
                into = option.languages[rng.integers(len(option.languages))]
                x, y = stream.pair(index)
                # Both sentences mean the same, so the model translates the one in a direction that it was trained in.
                is_source_better = f"{stream.source}-{into}" in trained and f"{stream.target}-{into}" not in trained
                language, pieces = (stream.source, x) if is_source_better else (stream.target, y)
                text = self.model.vocabulary.decode(pieces.tolist())
                order = _Order(_Place(*position, row), option.is_target, text, _repeats(pieces.tolist()))
                orders[language, into].append(order)
        return orders

    def _translate(self, orders: dict[tuple[str, str], list[_Order]]) -> dict[_Place, _Made]:
        """The ranks share the work in turns that do not depend on their number, and each gets all the results."""
        world = self.inputs.world
        lines = {way: self._lines(own) for way, own in sorted(orders.items())}
        turns = [(way, start) for way, own in lines.items() for start in range(0, len(own), _LINES)]
        sample = None
        if self.settings.top_k and orders:
            first = min(own[0].place for own in orders.values())
            sample = Sampling(seed=hash((self.inputs.seed, *first)), top_k=self.settings.top_k)
        settings = DecodingSettings(beam=self.settings.beam, split_sentences=False)
        batch_tokens = self.stage.batch_tokens

        made: dict[_Place, _Made] = {}
        with world.together(), with_current_weights(self.translator) as translator:
            for (language, into), start in turns[world.rank :: world.size]:
                job = start_job(
                    translator,
                    settings,
                    source=language,
                    to=into,
                    sample=sample,
                    batch_tokens=batch_tokens,
                    first_line=start,
                )
                own = lines[language, into][start : start + _LINES]
                texts = job.translate([alike[0].text for alike in own])
                cut_short = {note.line for note in job.notes}  # most of these repeat themselves without end
                for line, (alike, text) in enumerate(zip(own, texts, strict=True), start):
                    if line not in cut_short:
                        made.update(self._usable(text, into, alike))
        return dict(sorted(item for part in world.gather_objects(made) for item in part.items()))

    def _lines(self, orders: list[_Order]) -> list[list[_Order]]:
        """The orders that each translation serves. A search gives one text one result, however often it is drawn."""
        alike = collections.defaultdict(list)
        for order in orders:
            alike[order.place if self.settings.top_k else order.text].append(order)
        return list(alike.values())

    def _usable(self, text: str, language: str, orders: list[_Order]) -> Iterator[tuple[_Place, _Made]]:
        """A translation in the places that it was made for, where it is fit to train on."""
        vocabulary = self.model.vocabulary
        for is_target in {order.is_target for order in orders}:
            (pieces,) = vocabulary.encode([text], target=is_target)
            # Marian and M2M100 can write what they then split otherwise.
            if vocabulary.unk in pieces or not 0 < len(pieces) <= self.model.card.max_length:
                continue
            made = _Made(is_target, vocabulary.tag(language), np.array(pieces, np.int64))
            repeats = _repeats(pieces) if self.settings.drop_loops else 0
            yield from (
                (each.place, made) for each in orders if each.is_target == is_target and repeats <= each.repeats
            )


def _repeats(pieces: Sequence[int]) -> int:
    """How many of the sentence's runs of three pieces have occurred in it before."""
    runs = list(zip(pieces, pieces[1:], pieces[2:], strict=False))
    return len(runs) - len(set(runs))


METHOD = BackTranslation
