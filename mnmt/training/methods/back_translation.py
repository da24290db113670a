"""Back-translation (Gu et al., 2019; Zhang et al., 2020): the model makes new sources for its training targets.

Every `renew_every` updates it translates for just the batches that come next. So the cost and the memory do not grow
with the corpus, and each source is used once.
"""

import collections
import dataclasses
import itertools
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mnmt.data.batching import Drawn, Position
from mnmt.data.prepared import Integers, Stream, TextStream
from mnmt.decoding.settings import Sampling, TranslationSettings
from mnmt.decoding.translator import Translator, start_job
from mnmt.errors import MnmtError
from mnmt.model.tags import ADDED_TOKENS
from mnmt.training.examples import Example
from mnmt.training.methods._base import Method, Setting

_LINES = 1024  # that a rank translates at a turn


class _Place(NamedTuple):
    """An example of the stage's endless sequence."""

    window: int
    batch: int
    row: int


class _Source(NamedTuple):
    tag: int
    pieces: Integers


class _Order(NamedTuple):
    """A sentence to translate, and the example whose source that will be."""

    place: _Place
    text: str


class BackTranslation(Method):
    """A pair's new source is in a language that has no pairs into its target. Monolingual text's may be in any."""

    def __init__(self, setting: Setting) -> None:
        super().__init__(setting)
        assert setting.stage.back_translation is not None
        self.settings = setting.stage.back_translation
        self._batches_per_update = setting.stage.accumulate * setting.world.size
        self._choices = [self._languages_for(stream) for stream in setting.streams]  # of each stream
        if not any(self._choices):
            raise MnmtError(
                f"stages.{setting.folder.name}.back_translation has no source to make: each of its languages already "
                "has pairs into every target. Add a third language, or monolingual text and a share of denoising."
            )
        self._batches_left = 0  # that have been translated for
        self._sources: dict[_Place, _Source] = {}
        # Empty until an update begins, so that the batches' shapes are planned alike wherever the stage resumes.
        self._in_use: dict[_Place, _Source] = {}

    def before_update(self, upcoming: Iterator[Drawn]) -> None:
        if self._batches_left < self._batches_per_update:
            self._batches_left = self.settings.renew_every * self._batches_per_update
            self._sources = self._translate(self._orders(itertools.islice(upcoming, self._batches_left)))
        self._batches_left -= self._batches_per_update
        self._in_use = self._sources

    def rewrite(self, examples: list[Example], position: Position, rng: np.random.Generator) -> list[Example]:
        # A batch that outgrew batch_tokens would take a shape of twice the size. So a source that does not fit is left.
        room = self.setting.stage.batch_tokens - sum(len(example.x) + ADDED_TOKENS for example in examples)
        made = {row: self._in_use.get(_Place(*position, row)) for row in range(len(examples))}
        sources = {row: source for row, source in made.items() if source is not None}
        growth = {row: len(source.pieces) - len(examples[row].x) for row, source in sources.items()}
        rewritten = list(examples)
        for row in sorted(sources, key=growth.__getitem__):
            room -= growth[row]
            if room >= 0 or growth[row] <= 0 or len(examples) == 1:
                rewritten[row] = examples[row].with_source(sources[row].pieces, sources[row].tag)
        return rewritten

    def state(self) -> dict[str, Tensor]:
        rows = [(*place, source.tag, len(source.pieces)) for place, source in self._sources.items()]
        pieces = [np.zeros(0, np.int64), *(source.pieces for source in self._sources.values())]
        return {
            "batches_left": torch.tensor(self._batches_left),
            "examples": torch.tensor(rows, dtype=torch.int64).reshape(-1, 5),  # window, batch, row, tag, length
            "pieces": torch.from_numpy(np.concatenate(pieces)),  # of all the sources, end to end
        }

    def restore(self, state: Mapping[str, Tensor]) -> None:
        self._batches_left = 0
        self._sources = {}
        if not state:
            return
        self._batches_left = int(state["batches_left"])
        pieces = state["pieces"].numpy()
        start = 0
        for *place, tag, length in state["examples"].tolist():
            self._sources[_Place(*place)] = _Source(tag, pieces[start : start + length])
            start += length

    def _languages_for(self, stream: Stream) -> list[str]:
        """Those in which an example of this stream may get its new source."""
        streams = self.setting.streams
        languages = self.settings.languages or sorted({code for each in streams for code in (each.source, each.target)})
        for language in languages:
            self.setting.data.vocabulary.tag(language)  # it raises for one that the model lacks
        taken = {stream.target}
        if not isinstance(stream, TextStream):
            taken.update(each.source for each in streams if each.target == stream.target)
        return [language for language in languages if language not in taken]

    def _orders(self, batches: Iterator[Drawn]) -> dict[tuple[str, str], list[_Order]]:
        """What to translate for these batches, by the language from which and into which."""
        trained = set(self.model.card.directions)
        orders = collections.defaultdict(list)
        for position, selection in batches:
            rng = np.random.default_rng((self.setting.seed, *position, 1))
            for row, (number, index) in enumerate(zip(selection.streams, selection.pairs, strict=True)):
                stream = self.setting.streams[number]
                choices = self._choices[number]
                share = self.settings.monolingual_share if isinstance(stream, TextStream) else self.settings.share
                if not choices or rng.random() >= share:
                    continue
                into = choices[rng.integers(len(choices))]
                x, y = stream.pair(index)
                # Both sentences mean the same, so the model translates the one in a direction that it was trained in.
                is_source_better = f"{stream.source}-{into}" in trained and f"{stream.target}-{into}" not in trained
                language, pieces = (stream.source, x) if is_source_better else (stream.target, y)
                order = _Order(_Place(*position, row), self.model.vocabulary.decode(pieces.tolist()))
                orders[language, into].append(order)
        return orders

    def _translate(self, orders: dict[tuple[str, str], list[_Order]]) -> dict[_Place, _Source]:
        """The ranks share the work in turns that do not depend on their number, and each gets all the results."""
        world = self.setting.world
        vocabulary = self.model.vocabulary
        turns = [(way, start) for way, own in sorted(orders.items()) for start in range(0, len(own), _LINES)]
        sample = None
        if self.settings.top_k and orders:
            first = min(own[0].place for own in orders.values())
            sample = Sampling(seed=hash((self.setting.seed, *first)), top_k=self.settings.top_k)
        settings = TranslationSettings(beam=self.settings.beam, sample=sample)
        dtype = torch.float32 if world.device.type == "cpu" else self.updater.dtype  # which decodes faster

        sources = {}
        with world.together():
            job = None
            for (language, into), start in turns[world.rank :: world.size]:
                if job is None:  # one engine serves every turn
                    translator = Translator(self.model, dtype)
                    batch_tokens = self.setting.stage.batch_tokens
                    job = start_job(translator, source=language, to=into, settings=settings, batch_tokens=batch_tokens)
                job = dataclasses.replace(job, source=language, to=into, first_line=start, notes=[])
                own = orders[language, into][start : start + _LINES]
                encoded = vocabulary.encode(job.translate([order.text for order in own]))
                cut_short = {note.line for note in job.notes}  # most of these repeat themselves without end
                for line, (order, pieces) in enumerate(zip(own, encoded, strict=True), start):
                    if line not in cut_short and 0 < len(pieces) <= self.model.card.max_length:
                        sources[order.place] = _Source(vocabulary.tag(into), np.array(pieces, np.int64))
        return dict(sorted(item for part in world.gather_objects(sources) for item in part.items()))
