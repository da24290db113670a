"""Several systems' scores side by side: means over seeds, and p-values against a baseline."""

import dataclasses
import statistics
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from mnmt.evaluation.extras import Extra
from mnmt.evaluation.scores import AGAINST_REFERENCES, METRICS, DirectionScore, Scores, mean_of
from mnmt.evaluation.sets import group_of
from mnmt.evaluation.significance import PairedBootstrap
from mnmt.evaluation.systems import System


@dataclasses.dataclass(frozen=True)
class Figure:
    """The mean over a system's seeds, their standard deviation, and the p-value against the baseline.

    `mean` is None where the language identifier cannot tell, `sd` for a single seed, and `p_value` without a test.
    """

    mean: float | None
    sd: float | None = None
    p_value: float | None = None


@dataclasses.dataclass(frozen=True)
class Result:
    """One system's figures on one test set. `direction` is such as "de-fr", or the `group`'s name for its average."""

    system: str
    test_set: str
    group: str  # "supervised" or "zero-shot"
    direction: str
    seeds: int
    bleu: Figure
    chrf: Figure
    wrong_language: Figure  # percent of the output
    chrfpp: Figure  # chrF++


class Scored(NamedTuple):
    """A system, and the scores of each of its seeds. All systems' scores list the same directions in the same order."""

    system: System
    seeds: list[Scores]

    def at(self, places: Sequence[int]) -> list[list[DirectionScore]]:
        """[seeds, places]"""
        return [[scores.directions[place] for place in places] for scores in self.seeds]


class Comparison(NamedTuple):
    """All that the tables are made from. `baseline` is a system's name."""

    systems: Sequence[Scored]
    baseline: str | None
    results: Sequence[Result]
    extras: Sequence[Extra] = ()

    def extras_of(self, test_set: str) -> list[Extra]:
        """The further columns of that set's averages."""
        return [extra for extra in self.extras if extra.test_set in (None, test_set)]

    @property
    def is_one_model(self) -> bool:
        """Whether there is nothing to compare."""
        return len(self.systems) == 1 and len(self.systems[0].seeds) == 1


class _Column(NamedTuple):
    test_set: str
    group: str
    direction: str
    places: list[int]  # of the directions that it averages


def compare(systems: Sequence[Scored], baseline: str | None) -> Comparison:
    """The first model decides which directions are zero-shot, so that every system's average is over the same ones."""
    reference = next((each for each in systems if each.system.name == baseline), None)
    bootstrap = PairedBootstrap()
    results = []
    for scored in systems:
        for column in _columns(systems[0].seeds[0].directions):
            seeds = scored.at(column.places)
            p_values = {}
            if reference is not None and reference is not scored:
                p_values = _p_values(bootstrap, seeds, reference.at(column.places))
            result = Result(
                system=scored.system.name,
                test_set=column.test_set,
                group=column.group,
                direction=column.direction,
                seeds=len(seeds),
                **{metric: _figure(seeds, metric, p_values) for metric in METRICS},
            )
            results.append(result)
    return Comparison(systems=systems, baseline=baseline, results=results)


def _columns(directions: Sequence[DirectionScore]) -> Iterator[_Column]:
    """For each set and group, the average and then each direction."""
    for test_set in dict.fromkeys(each.test_set for each in directions):
        for supervised in (True, False):
            group = group_of(supervised)
            members = {
                place: f"{each.source}-{each.target}"
                for place, each in enumerate(directions)
                if (each.test_set, each.supervised) == (test_set, supervised)
            }
            if members:
                yield _Column(test_set, group, direction=group, places=list(members))
            for place, direction in members.items():
                yield _Column(test_set, group, direction=direction, places=[place])


def _p_values(
    bootstrap: PairedBootstrap, system: list[list[DirectionScore]], baseline: list[list[DirectionScore]]
) -> dict[str, float]:
    return {
        metric: bootstrap.p_value(
            [score.corpus_scores[metric] for seed in system for score in seed],
            [score.corpus_scores[metric] for seed in baseline for score in seed],
        )
        for metric in AGAINST_REFERENCES
    }


def _figure(seeds: list[list[DirectionScore]], metric: str, p_values: dict[str, float]) -> Figure:
    values = [value for seed in seeds if (value := mean_of(seed, metric)) is not None]
    if len(values) < len(seeds):
        return Figure(None)
    sd = statistics.stdev(values) if len(values) > 1 else None
    return Figure(mean=statistics.fmean(values), sd=sd, p_value=p_values.get(metric))
