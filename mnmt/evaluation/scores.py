"""Translates a test set in every direction and scores it."""

import dataclasses
import statistics
from collections.abc import Sequence
from typing import Any

from mnmt.data.corpus import Bitext
from mnmt.decoding.translator import Translator, translate_lines
from mnmt.errors import MnmtError
from mnmt.evaluation.metrics import LanguageJudge, Scorer
from mnmt.model.folder import DecodingSettings
from mnmt.terminal import progress_bar

METRICS = ("bleu", "chrf", "wrong_language")


@dataclasses.dataclass(frozen=True)
class DirectionScore:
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
    decoding: DecodingSettings
    pivot: str | None
    directions: list[DirectionScore]

    def average(self, metric: str, *, supervised: bool) -> float | None:
        values = [getattr(score, metric) for score in self.directions if score.supervised == supervised]
        known = [value for value in values if value is not None]
        return statistics.fmean(known) if known else None

    def as_json(self) -> dict[str, Any]:
        averages = {
            group: {metric: self.average(metric, supervised=supervised) for metric in METRICS}
            for group, supervised in (("supervised", True), ("zero_shot", False))
        }
        directions = [dataclasses.asdict(score) for score in self.directions]
        return {**self.decoding.model_dump(), "pivot": self.pivot, **averages, "directions": directions}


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
    for language in [language for direction in tests for language in direction] + ([pivot] if pivot else []):
        translator.translate([], to=language, source=language)  # an unknown one fails before any is decoded
    scorers, judge = {target: Scorer(target, moses) for _, target in tests}, LanguageJudge(translator.languages)
    done: dict[object, list[str]] = {}  # a multi-way set asks for the pivot's lines many times

    def translate(lines: list[str], source: str, to: str) -> list[str]:
        if (key := (source, to, tuple(lines))) not in done:
            name = f"{source} line"
            done[key] = translate_lines(translator, lines, source, to, None, decoding, batch_tokens, name=name)
        return done[key]

    scores = []
    with progress_bar() as bar:
        for (source, target), (lines, references) in bar.track(tests.items(), description="directions"):
            supervised = f"{source}-{target}" in translator.directions
            pivoted = not supervised and pivot not in (None, source, target)
            if pivot and pivoted:
                output = translate(translate(lines, source, pivot), pivot, target)
            else:
                output = translate(lines, source, target)
            (bleu, bleu_signature), (chrf, chrf_signature) = (
                score(output, references) for score in (scorers[target].bleu, scorers[target].chrf)
            )
            wrong = judge.wrong_share(output, target), judge.wrong_share(references, target)
            scores.append(
                DirectionScore(
                    source, target, supervised, pivoted, len(lines), bleu, chrf, *wrong, bleu_signature, chrf_signature
                )
            )
    return Scores(decoding, pivot, scores)


def _read_directions(bitexts: Sequence[Bitext]) -> dict[tuple[str, str], tuple[list[str], list[str]]]:
    """Sources and references by direction. A pair that is blank on both sides is no sentence."""
    tests: dict[tuple[str, str], tuple[list[str], list[str]]] = {}
    for bitext in bitexts:
        pairs = [pair for pair in bitext if any(side.strip() for side in pair)]
        if not pairs:
            raise MnmtError(f"there is no sentence in {' and '.join(map(str, bitext.paths))}")
        languages = bitext.first, bitext.second
        for side in range(1 + bitext.both_ways):
            lines, references = tests.setdefault((languages[side], languages[1 - side]), ([], []))
            lines += [pair[side] for pair in pairs]
            references += [pair[1 - side] for pair in pairs]
    return dict(sorted(tests.items()))
