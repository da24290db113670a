"""A round's pairs: embed each language, mine each language pair, and keep the best."""

import dataclasses
import math
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from mnmt.bitext.gold import Quality
from mnmt.criss.record import Histogram, Mined
from mnmt.criss.text import fingerprint, sentences_file
from mnmt.criss.whitening import whitened
from mnmt.data.corpus import Bitext, Corpus, find_bitexts
from mnmt.data.prepare import held_out
from mnmt.data.text import read_lines, write_lines
from mnmt.embedding.encoders import Encoder
from mnmt.errors import MnmtError
from mnmt.mining import Approximate, mine, open_embeddings
from mnmt.training.recipe import Criss
from mnmt.world import World

Key = tuple[bytes, ...]  # a pair's fingerprints
_BINS = 20
_BAR_WIDTH = 40  # in characters, of a histogram's fullest bin


@dataclasses.dataclass(frozen=True)
class Cut:
    """Which candidates a round keeps."""

    threshold: float
    max_pairs: int | None

    @classmethod
    def of(cls, criss: Criss, number: int) -> "Cut":
        """The cut of round `number`, from 1. The last value of a list holds for all later rounds."""
        threshold = criss.threshold[:number][-1]
        max_pairs = criss.max_pairs[:number][-1] if criss.max_pairs else None
        return cls(threshold, max_pairs)


@dataclasses.dataclass(frozen=True)
class Training:
    """What the round's training has already, and can take."""

    seed: list[Bitext]
    fits: Callable[[str], bool]  # whether a sentence is short enough
    has_valid: bool


@dataclasses.dataclass
class _Selection:
    """What one pass over a language pair's candidates has found."""

    scores: list[float] = dataclasses.field(default_factory=list)  # of all candidates
    kept: list[str] = dataclasses.field(default_factory=list)  # two sentences with a tab between, best first
    keys: set[Key] = dataclasses.field(default_factory=set)  # of the kept pairs
    lowest: float | None = None
    copies: int = 0
    too_long: int = 0


def embed(folder: Path, criss: Criss, load: Callable[[], Encoder], world: World) -> None:
    """LANG.npy, a row for each line of the run's text. The processes take the languages in turn."""
    languages = list(dict.fromkeys(language for pair in criss.pairs for language in pair.split("-")))
    with world.together():
        own = languages[world.rank :: world.size]
        missing = [language for language in own if not (folder / f"{language}.npy").exists()]
        if missing:
            loaded = load()
            for language in missing:
                lines = _sentences(folder, language)
                encoder = loaded.of(language)
                if criss.whiten:
                    encoder = whitened(encoder, lines)
                encoder.write(folder / f"{language}.npy", lines, language, False, world.leads)


def _sentences(folder: Path, language: str) -> list[str]:
    """The text of the run that the round in `folder` belongs to."""
    return list(read_lines(sentences_file(folder.parent, language)))


def candidates_file(folder: Path, pair: str) -> Path:
    """Where `find_candidates` writes."""
    return folder / f"candidates.{pair}.tsv"


def find_candidates(folder: Path, pair: str, criss: Criss, world: World) -> None:
    """What `mnmt mine` would write: each one-to-one pair with its score, best first."""
    source, target = pair.split("-")
    work = folder / f"search.{pair}"
    x = open_embeddings(folder / f"{source}.npy")
    y = open_embeddings(folder / f"{target}.npy")
    index = Approximate() if criss.approximate else None
    found = mine(x, y, criss.k, device=world.device, resume=work, distributed=world.size > 1, approximate=index)
    with world.together():
        if world.leads:
            left = _sentences(folder, source)
            right = _sentences(folder, target)
            rows = zip(found.score.numpy(), found.src.tolist(), found.tgt.tolist(), strict=True)
            lines = (f"{score!s}\t{left[i]}\t{right[j]}" for score, i, j in rows if np.isfinite(score))
            write_lines(candidates_file(folder, pair), lines, "utf-8")
            shutil.rmtree(work, ignore_errors=True)


def gold_keys(pattern: str | None, folder: Path, pair: str) -> set[Key]:
    """The true pairs in the file that `pattern` names. Empty without a pattern."""
    corpora = [Corpus(pairs=[pair], tsv=pattern)] if pattern else []
    return _keys(find_bitexts(corpora, folder), pair)


def _keys(bitexts: list[Bitext], pair: str) -> set[Key]:
    """Of those bitexts that have this pair's languages, in its order."""
    languages = pair.split("-")
    keys: set[Key] = set()
    for bitext in bitexts:
        if languages == [bitext.first, bitext.second]:
            keys.update((fingerprint(first), fingerprint(second)) for first, second in bitext)
        if languages == [bitext.second, bitext.first]:
            keys.update((fingerprint(second), fingerprint(first)) for first, second in bitext)
    keys.discard((b"", b""))
    return keys


def select(folder: Path, pair: str, cut: Cut, training: Training, gold: set[Key]) -> Mined:
    """Writes train.PAIR.tsv. Where there is no validation set, an even sample goes to valid.PAIR.tsv instead."""
    selection = _keep_best(folder, pair, cut, training)
    _write_sets(folder, pair, selection.kept, training.has_valid)

    percentages = {}
    if gold:
        quality = Quality(None, len(selection.kept), len(selection.keys & gold), len(gold))
        percentages = {"precision": 100 * quality.precision, "recall": 100 * quality.recall, "f1": 100 * quality.f1}
    return Mined(
        pairs=len(selection.kept),
        lowest=selection.lowest,
        copies=selection.copies,
        too_long=selection.too_long,
        histogram=_histogram(selection.scores),
        **percentages,
    )


def _keep_best(folder: Path, pair: str, cut: Cut, training: Training) -> _Selection:
    seed = _keys(training.seed, pair)
    selection = _Selection()
    for score, text in _candidates(candidates_file(folder, pair)):
        selection.scores.append(score)
        if score > cut.threshold and len(selection.kept) != cut.max_pairs:
            source, target = text.split("\t")
            key = (fingerprint(source), fingerprint(target))
            if key[0] == key[1] or key in seed:
                selection.copies += 1
            elif not (training.fits(source) and training.fits(target)):
                selection.too_long += 1
            else:
                selection.kept.append(text)
                selection.keys.add(key)
                selection.lowest = score
    return selection


def _write_sets(folder: Path, pair: str, kept: list[str], has_valid: bool) -> None:
    count = 0 if has_valid else held_out(len(kept))
    aside = set(np.linspace(0, len(kept), count, endpoint=False, dtype=int).tolist())
    write_lines(folder / f"train.{pair}.tsv", (text for i, text in enumerate(kept) if i not in aside), "utf-8")
    if not has_valid:
        write_lines(folder / f"valid.{pair}.tsv", (kept[i] for i in sorted(aside)), "utf-8")


def too_few(folder: Path, pair: str, mined: Mined, cut: Cut, criss: Criss) -> MnmtError:
    """The error for fewer than criss.min_pairs pairs, with the candidates' scores and what to try next."""
    first = folder.name == "round-1"
    remedies = {
        "set criss.whiten = true": not criss.whiten,
        "give the first round a multilingual criss.encoder": first,
        "train a stage for longer, and remove the folders of the stages after it": first and not criss.encoder,
        "take the pair out of criss.pairs": len(criss.pairs) > 1,
        "start a new run with a stage on a few hundred seed pairs": True,
    }
    advice = "; ".join(remedy for remedy, applies in remedies.items() if applies)
    option = "" if first else " with --allow-changes"
    return MnmtError(
        f"{folder.name} mined {mined.pairs:,} {pair} pairs above {cut.threshold:g}, besides {mined.copies:,} copies "
        f"or seed pairs and {mined.too_long:,} over data.max_length, and criss.min_pairs is {criss.min_pairs:,}. "
        f"The candidates' scores:\n{_bar_chart(mined.histogram)}\n"
        f"Read the top of {candidates_file(folder, pair)}. If translations go on below the threshold, lower "
        f"criss.threshold and run again{option}. If there are few, the encoder does "
        f"not align these languages. You can: {advice}."
    )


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


def _candidates(path: Path) -> Iterator[tuple[float, str]]:
    for number, line in enumerate(read_lines(path), 1):
        score, _, text = line.partition("\t")
        try:
            _, _ = text.split("\t")  # raises unless there are two sentences
            yield float(score), text
        except ValueError:
            raise MnmtError(f"{path}, line {number}, is not a score and two sentences with tabs between") from None


def _histogram(scores: list[float]) -> Histogram:
    """The outermost thousandths join the end bins, so that one stray score does not flatten the rest."""
    low, high = np.quantile(scores, (0.001, 0.999)) if scores else (0, 1)
    counts, edges = np.histogram(np.clip(scores, low, high), _BINS)
    return Histogram(edges=edges.tolist(), counts=counts.tolist())
