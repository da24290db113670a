"""Which of a round's candidates it trains on, and what to tell the user if they are too few."""

import array
import collections
import dataclasses
import heapq
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mnmt.criss import candidates
from mnmt.criss.record import Histogram, Mined
from mnmt.data.cleaning import fingerprint
from mnmt.data.sources import Bitext
from mnmt.data.text import write_lines
from mnmt.data.writer import held_out
from mnmt.mining.bitext.estimates import SHOWN, Examples, Scored
from mnmt.mining.bitext.gold import Quality
from mnmt.mining.threshold import Estimate
from mnmt.support.errors import MnmtError

Key = tuple[bytes, bytes]  # the fingerprints of a pair's two sentences
_BINS = 20
_BAR_WIDTH = 40  # in characters, of a histogram's fullest bin


@dataclasses.dataclass(frozen=True)
class Cut:
    """Where a round stops taking candidates, which come best first."""

    threshold: float
    max_pairs: int | None
    fill_to: int = 0
    estimate: Estimate | None = None  # that the threshold is from

    def takes(self, score: float, kept: int) -> bool:
        """Whether a candidate with this score is wanted, once `kept` better ones have been kept."""
        if kept == self.max_pairs:
            return False
        return score > self.threshold or kept < self.fill_to


@dataclasses.dataclass(frozen=True)
class Training:
    """What the round's training has already, and can take."""

    seed: list[Bitext]
    fits: Callable[[str], bool]  # whether a sentence is short enough
    has_valid: bool
    warm_start: bool = False  # whether it goes on from the model of the round before


@dataclasses.dataclass
class _Selection:
    """What one pass over a language pair's candidates has found."""

    scores: "array.array[float]" = dataclasses.field(default_factory=lambda: array.array("d"))  # of all candidates
    kept: list[str] = dataclasses.field(default_factory=list)  # two sentences with a tab between, best first
    correct: set[Key] = dataclasses.field(default_factory=set)  # the kept pairs that are gold
    worst_kept: collections.deque[Scored] = dataclasses.field(default_factory=lambda: collections.deque(maxlen=SHOWN))
    best_not_kept: list[Scored] = dataclasses.field(default_factory=list)
    copies: int = 0
    too_long: int = 0


class Selected(NamedTuple):
    """What a round records of a language pair, and what it shows."""

    mined: Mined
    examples: Examples


def keys_of(bitexts: list[Bitext], pair: str) -> set[Key]:
    """The pairs of those bitexts that have this pair's languages, in its order."""
    languages = pair.split("-")
    keys: set[Key] = set()
    for bitext in bitexts:
        if languages == [bitext.first, bitext.second]:
            keys.update((fingerprint(first), fingerprint(second)) for first, second in bitext)
        if languages == [bitext.second, bitext.first]:
            keys.update((fingerprint(second), fingerprint(first)) for first, second in bitext)
    keys.discard((b"", b""))
    return keys


def select(folder: Path, pair: str, cut: Cut, training: Training, gold: set[Key]) -> Selected:
    """Writes train.PAIR.tsv. Where there is no validation set, an even sample goes to valid.PAIR.tsv instead."""
    selection = _keep_best(folder, pair, cut, training, gold)
    _write_sets(folder, pair, selection.kept, training)

    percentages = {}
    if gold:
        quality = Quality(threshold=None, pairs=len(selection.kept), correct=len(selection.correct), gold=len(gold))
        percentages = {"precision": 100 * quality.precision, "recall": 100 * quality.recall, "f1": 100 * quality.f1}
    mined = Mined(
        pairs=len(selection.kept),
        lowest=selection.worst_kept[-1].score if selection.kept else None,
        copies=selection.copies,
        too_long=selection.too_long,
        histogram=_histogram(selection.scores),
        estimate=cut.estimate,
        **percentages,
    )
    return Selected(mined, Examples(selection.worst_kept, selection.best_not_kept))


def too_few(
    folder: Path, pair: str, mined: Mined, *, threshold: float, min_pairs: int, flags: str, remedies: Sequence[str]
) -> MnmtError:
    """The error for fewer than `min_pairs`. `flags` is what the command needs to take a new threshold."""
    return MnmtError(
        f"{folder.name} mined {mined.pairs:,} {pair} pairs above {threshold:g}, besides {mined.copies:,} copies "
        f"or seed pairs and {mined.too_long:,} over data.max_length, and criss.min_pairs is {min_pairs:,}. "
        f"The candidates' scores:\n{_bar_chart(mined.histogram)}\n"
        f"Read the top of {candidates.file_of(folder, pair)}. If translations go on below the threshold, set a lower "
        f"criss.threshold and run again{f' with {flags}' if flags else ''}. If there are few, the encoder does "
        f"not align these languages. You can: {'; '.join(remedies)}."
    )


def _keep_best(folder: Path, pair: str, cut: Cut, training: Training, gold: set[Key]) -> _Selection:
    seed = keys_of(training.seed, pair)
    selection = _Selection()
    for candidate in candidates.read(folder, pair):
        score, source, target = candidate
        selection.scores.append(score)
        if not cut.takes(score, kept=len(selection.kept)):
            if len(selection.best_not_kept) < SHOWN:
                selection.best_not_kept.append(candidate)
            continue
        source_key = fingerprint(source)
        target_key = fingerprint(target)
        key = (source_key, target_key)
        if source_key == target_key or key in seed:
            selection.copies += 1
        elif not (training.fits(source) and training.fits(target)):
            selection.too_long += 1
        else:
            selection.kept.append(f"{source}\t{target}")
            selection.worst_kept.append(candidate)
            if key in gold:
                selection.correct.add(key)
    return selection


def _write_sets(folder: Path, pair: str, kept: list[str], training: Training) -> None:
    count = 0 if training.has_valid else held_out(len(kept))
    if training.warm_start:
        # By hash, so that each round holds out much the same pairs, which the model has therefore not learnt.
        aside = set(heapq.nsmallest(count, range(len(kept)), key=lambda i: fingerprint(kept[i])))
    else:
        aside = set(np.linspace(0, len(kept), count, endpoint=False, dtype=int).tolist())
    write_lines(folder / f"train.{pair}.tsv", (text for i, text in enumerate(kept) if i not in aside), "utf-8")
    if not training.has_valid:
        write_lines(folder / f"valid.{pair}.tsv", (kept[i] for i in sorted(aside)), "utf-8")


def _histogram(scores: Sequence[float]) -> Histogram:
    """The outermost thousandths join the end bins, so that one stray score does not flatten the rest."""
    low, high = np.quantile(scores, (0.001, 0.999)) if scores else (0, 1)
    counts, edges = np.histogram(np.clip(scores, low, high), _BINS)
    return Histogram(edges=edges.tolist(), counts=counts.tolist())


def _bar_chart(histogram: Histogram) -> str:
    """A line for each bin, from the highest scores down."""
    fullest = max(*histogram.counts, 1)
    bins = list(zip(histogram.edges, histogram.counts, strict=False))  # each with its lower edge
    lines = [f"{'from':>8} {'pairs':>9} {'and higher':>12}"]
    total = 0
    for edge, count in reversed(bins):
        total += count
        bar = "#" * math.ceil(_BAR_WIDTH * count / fullest)
        lines.append(f"{edge:8.3f} {count:>9,} {total:>12,}  {bar}")
    return "\n".join(lines)
