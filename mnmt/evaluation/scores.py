"""Translates a test set in every direction and scores it."""

import dataclasses
import statistics
from collections.abc import Sequence
from typing import Any, NamedTuple

from mnmt.data.corpus import Bitext
from mnmt.decoding.translator import Translator, translate_lines
from mnmt.errors import MnmtError
from mnmt.evaluation.metrics import LanguageJudge, Scorer
from mnmt.model.folder import DecodingSettings
from mnmt.terminal import progress_bar

METRICS = ("bleu", "chrf", "wrong_language")


@dataclasses.dataclass(frozen=True)
class DirectionScore:
    """The scores of one direction. It is `supervised` if the model was trained on it, and otherwise zero-shot."""

    source: str
    target: str
    supervised: bool
    pivoted: bool
    sentences: int
    bleu: float
    chrf: float
    wrong_language: float | None  # percent of the output
    wrong_language_in_references: float | None  # the identifier's own error, for comparison
    bleu_signature: str
    chrf_signature: str


@dataclasses.dataclass(frozen=True)
class Scores:
    """The scores of every direction, and how the translations were decoded."""

    decoding: DecodingSettings
    pivot: str | None
    directions: list[DirectionScore]

    def average(self, metric: str, *, supervised: bool) -> float | None:
        """The mean over the supervised or the zero-shot directions; None if none of them has this metric."""
        values = [getattr(score, metric) for score in self.directions if score.supervised == supervised]
        known = [value for value in values if value is not None]
        return statistics.fmean(known) if known else None

    def as_json(self) -> dict[str, Any]:
        """The decoding settings, both groups' averages and every direction, as plain values."""
        return {
            **self.decoding.model_dump(),
            "pivot": self.pivot,
            "supervised": {metric: self.average(metric, supervised=True) for metric in METRICS},
            "zero_shot": {metric: self.average(metric, supervised=False) for metric in METRICS},
            "directions": [dataclasses.asdict(score) for score in self.directions],
        }


class _TestSet(NamedTuple):
    """One direction's source lines, and a reference for each."""

    lines: list[str]
    references: list[str]


def evaluate(
    translator: Translator,
    bitexts: Sequence[Bitext],
    decoding: DecodingSettings,
    *,
    pivot: str | None = None,
    moses: bool = False,
    batch_tokens: int = 2048,
) -> Scores:
    """With `pivot`, the zero-shot directions that do not touch that language go through it."""
    tests = _read_directions(bitexts)
    languages = [language for direction in tests for language in direction]
    if pivot:
        languages.append(pivot)
    for language in languages:
        translator.translate([], to=language, source=language)  # an unknown one fails before any is decoded

    scorers = {target: Scorer(target, moses) for _, target in tests}
    judge = LanguageJudge(translator.languages)
    done: dict[object, list[str]] = {}  # a multi-way set asks for the pivot's lines many times

    def translate(lines: list[str], source: str, to: str) -> list[str]:
        key = (source, to, tuple(lines))
        if key not in done:
            done[key] = translate_lines(
                translator,
                lines,
                source=source,
                to=to,
                pivot=None,
                settings=decoding,
                batch_tokens=batch_tokens,
                name=f"{source} line",
            )
        return done[key]

    scores = []
    with progress_bar() as bar:
        for (source, target), (lines, references) in bar.track(tests.items(), description="directions"):
            supervised = f"{source}-{target}" in translator.directions
            pivoted = not supervised and pivot not in (None, source, target)
            if pivot and pivoted:
                in_pivot = translate(lines, source, pivot)
                output = translate(in_pivot, pivot, target)
            else:
                output = translate(lines, source, target)
            bleu = scorers[target].bleu(output, references)
            chrf = scorers[target].chrf(output, references)
            score = DirectionScore(
                source=source,
                target=target,
                supervised=supervised,
                pivoted=pivoted,
                sentences=len(lines),
                bleu=bleu.score,
                chrf=chrf.score,
                wrong_language=judge.wrong_share(output, target),
                wrong_language_in_references=judge.wrong_share(references, target),
                bleu_signature=bleu.signature,
                chrf_signature=chrf.signature,
            )
            scores.append(score)
    return Scores(decoding, pivot, scores)


def _read_directions(bitexts: Sequence[Bitext]) -> dict[tuple[str, str], _TestSet]:
    """Sources and references by direction. A pair that is blank on both sides is no sentence."""
    tests: dict[tuple[str, str], _TestSet] = {}

    def add(source: str, target: str, lines: list[str], references: list[str]) -> None:
        test = tests.setdefault((source, target), _TestSet(lines=[], references=[]))
        test.lines.extend(lines)
        test.references.extend(references)

    for bitext in bitexts:
        pairs = [pair for pair in bitext if any(side.strip() for side in pair)]
        if not pairs:
            raise MnmtError(f"there is no sentence in {' and '.join(map(str, bitext.paths))}")
        firsts = [pair[0] for pair in pairs]
        seconds = [pair[1] for pair in pairs]
        add(bitext.first, bitext.second, lines=firsts, references=seconds)
        if bitext.both_ways:
            add(bitext.second, bitext.first, lines=seconds, references=firsts)
    return dict(sorted(tests.items()))
