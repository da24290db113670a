"""A sample of the validation set, which is translated during training for BLEU, chrF and the wrong-language share."""

import collections
import itertools
import math
import statistics
import warnings
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch

from mnmt.data.languages import LanguageIdentifier
from mnmt.data.metrics import Scorer
from mnmt.data.prepared import Stream
from mnmt.data.vocabulary import Vocabulary
from mnmt.decoding.translator import Translator
from mnmt.support.errors import MnmtError
from mnmt.support.world import World
from mnmt.training.stage import SAMPLE_METRICS, ValidationSettings

_SENTENCES = 2000  # in all directions together, where the recipe gives no number
_Pair = tuple[Any, Any]  # the pieces of a source and of its target
_Identity = Callable[[Any], Hashable]  # gives the same for the pieces of the same sentence


class Direction(NamedTuple):
    """Two languages, in order."""

    source: str
    target: str

    def __str__(self) -> str:
        return f"{self.source}-{self.target}"


class _Lines(NamedTuple):
    sources: list[str]
    references: list[str]


class Sample:
    """The same sentences of each direction, at every validation and on any number of ranks.

    The directions in `trained`, such as en-de, are the supervised ones. The others are zero-shot.
    """

    def __init__(
        self, streams: Sequence[Stream], vocabulary: Vocabulary, settings: ValidationSettings, trained: Sequence[str]
    ) -> None:
        self.beam = settings.beam
        self.trained = trained
        # A recipe that sets `sentences` asks to watch every score. Otherwise the sample only has to choose the model.
        self.metrics = SAMPLE_METRICS if settings.sentences else (settings.metric,)
        if not settings.sentences and (settings.best_by or "").endswith("/supervised"):
            streams = [stream for stream in streams if stream.direction in trained] or streams
            found = given_pairs(streams)
        else:
            # Marian gives a sentence other pieces as a target than as a source.
            as_text = vocabulary.splits_targets_apart
            found = find_pairs(streams, (lambda pieces: vocabulary.decode(pieces.tolist())) if as_text else bytes)
        found = _chosen(found, settings.directions)

        self.lines: dict[Direction, _Lines] = {}
        for direction, pairs in found.items():
            sampled = _evenly_spaced(pairs, settings.sentences or math.ceil(_SENTENCES / len(found)))
            self.lines[direction] = _Lines(
                sources=[vocabulary.decode(source.tolist()) for source, _ in sampled],
                references=[vocabulary.decode(target.tolist()) for _, target in sampled],
            )

        real_text = {direction.target: lines.references for direction, lines in self.lines.items()}
        self._scorers = {language: Scorer(language, moses=False) for language in real_text}
        if "wrong_language" in self.metrics:
            self._identifier = LanguageIdentifier(vocabulary.languages)
            # Only a language that the identifier finds in real text has a wrong-language share.
            known = {code for code, text in real_text.items() if self._identifier.wrong_share(text, code) is not None}
            self._identifiable = known - self._identifier.confused(real_text)

    def names(self) -> list[str]:
        """The names of the figures that `scores` gives. It raises if a language's tokenizer is not installed."""
        scores = {direction: self._score(direction, lines.references) for direction, lines in self.lines.items()}
        return list(self._named(scores))

    def scores(self, translator: Translator, world: World) -> dict[str, float]:
        """The scores of its translations, by their names in the log. The ranks share out the directions."""
        directions = list(self.lines)
        table = torch.zeros(len(directions), len(self.metrics), dtype=torch.float64)
        with world.together(), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # a young model often runs into the limit on a translation's length
            for row in range(world.rank, len(directions), world.size):
                direction = directions[row]
                sources = self.lines[direction].sources
                # Whole, as the model is trained on them.
                output = translator.translate(
                    sources, source=direction.source, to=direction.target, beam=self.beam, split_sentences=False
                )
                table[row] = table.new_tensor(self._score(direction, output))
        rows: list[Any] = world.total(table)
        return self._named(dict(zip(directions, rows, strict=True)))

    def _score(self, direction: Direction, output: list[str]) -> list[float]:
        """In the order of `metrics`."""
        scorer = self._scorers[direction.target]
        references = self.lines[direction].references
        figures = {
            "bleu": lambda: scorer.bleu(output, references).score,
            "chrf": lambda: scorer.chrf(output, references).score,
            "wrong_language": lambda: self._wrong_share(output, direction.target),
        }
        return [figures[metric]() for metric in self.metrics]

    def _wrong_share(self, output: list[str], language: str) -> float:
        """NaN where there is no such figure."""
        if language not in self._identifiable:
            return math.nan
        share = self._identifier.wrong_share(output, language)
        return 100.0 if share is None else share  # output with no letter at all must not pass for the best

    def _named(self, scores: dict[Direction, list[float]]) -> dict[str, float]:
        """For each metric, the means over all directions and over each group, then each direction's own figure."""
        values: dict[str, float] = {}
        for column, metric in enumerate(self.metrics):
            known = {str(direction): row[column] for direction, row in scores.items() if not math.isnan(row[column])}
            groups = {
                metric: list(known.values()),
                f"{metric}/supervised": [value for name, value in known.items() if name in self.trained],
                f"{metric}/zero_shot": [value for name, value in known.items() if name not in self.trained],
            }
            values |= {name: statistics.fmean(group) for name, group in groups.items() if group}
            values |= {f"{metric}/{name}": value for name, value in known.items()}
        return values


def given_pairs(streams: Sequence[Stream]) -> dict[Direction, list[_Pair]]:
    """The pairs of each direction of the streams."""
    given: dict[Direction, list[_Pair]] = collections.defaultdict(list)
    for stream in streams:
        given[Direction(stream.source, stream.target)] += map(stream.pair, range(len(stream)))
    return dict(given)


def find_pairs(streams: Sequence[Stream], identity: _Identity = bytes) -> dict[Direction, list[_Pair]]:
    """The pairs of each direction of the streams, and of those that follow from two of them.

    In a multi-way set, de-en and en-fr have the same English sentences, which gives pairs for de-fr.
    """
    given = given_pairs(streams)
    found = dict(given)
    for first, second in itertools.permutations(given, 2):
        direction = Direction(first.source, second.target)
        if first.target != second.source or direction.source == direction.target or direction in found:
            continue
        joined = _join(given[first], given[second], identity)
        # Unrelated sets share a "Thank you." by chance, and a score over a few such lines would be noise.
        if 2 * len(joined) >= min(len(given[first]), len(given[second])):
            found[direction] = joined
    return dict(sorted(found.items()))


def _join(into_shared: list[_Pair], out_of_shared: list[_Pair], identity: _Identity) -> list[_Pair]:
    targets = {identity(shared): target for shared, target in out_of_shared}
    return [(source, targets[identity(shared)]) for source, shared in into_shared if identity(shared) in targets]


def _chosen(found: dict[Direction, list[_Pair]], names: Sequence[str]) -> dict[Direction, list[_Pair]]:
    """The directions that are named, or all of them if none is."""
    known = [str(direction) for direction in found]
    if unknown := [name for name in names if name not in known]:
        raise MnmtError(
            f"validation.directions has {unknown[0]}, but data.valid has sentences only for {', '.join(known)}"
        )
    return {direction: pairs for direction, pairs in found.items() if not names or str(direction) in names}


def _evenly_spaced(pairs: list[_Pair], most: int) -> list[_Pair]:
    """From all over the set, whose first lines may be one document."""
    count = min(most, len(pairs))
    return [pairs[place * len(pairs) // count] for place in range(count)]
