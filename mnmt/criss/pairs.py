"""A round's pairs: embed each language, mine each language pair, and keep the best."""

import dataclasses
import itertools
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


@dataclasses.dataclass(frozen=True)
class Cut:
    """Which candidates a round keeps."""

    threshold: float
    max_pairs: int | None

    @classmethod
    def of(cls, criss: Criss, number: int) -> "Cut":
        return cls(criss.threshold[:number][-1], criss.max_pairs[:number][-1] if criss.max_pairs else None)


@dataclasses.dataclass(frozen=True)
class Training:
    """What the round's training has already, and can take."""

    seed: list[Bitext]
    fits: Callable[[str], bool]  # whether a sentence is short enough
    has_valid: bool


def embed(folder: Path, criss: Criss, load: Callable[[], Encoder], world: World) -> None:
    """LANG.npy, a row for each line of the run's text. The processes take the languages in turn."""
    languages = dict.fromkeys(language for pair in criss.pairs for language in pair.split("-"))
    with world.together():
        own = [x for x in list(languages)[world.rank :: world.size] if not (folder / f"{x}.npy").exists()]
        if own:
            loaded = load()
            for language in own:
                lines, encoder = list(read_lines(sentences_file(folder.parent, language))), loaded.of(language)
                encoder = whitened(encoder, lines) if criss.whiten else encoder
                encoder.write(folder / f"{language}.npy", lines, language, False, world.leads)


def candidates_file(folder: Path, pair: str) -> Path:
    return folder / f"candidates.{pair}.tsv"


def find_candidates(folder: Path, pair: str, criss: Criss, world: World) -> None:
    """What `mnmt mine` would write: each one-to-one pair with its score, best first."""
    languages, work = pair.split("-"), folder / f"search.{pair}"
    x, y = (open_embeddings(folder / f"{language}.npy") for language in languages)
    index = Approximate() if criss.approximate else None
    found = mine(x, y, criss.k, device=world.device, resume=work, distributed=world.size > 1, approximate=index)
    with world.together():
        if world.leads:
            left, right = (list(read_lines(sentences_file(folder.parent, language))) for language in languages)
            rows = zip(found.score.numpy(), found.src.tolist(), found.tgt.tolist(), strict=True)
            lines = (f"{score!s}\t{left[i]}\t{right[j]}" for score, i, j in rows if np.isfinite(score))
            write_lines(candidates_file(folder, pair), lines, "utf-8")
            shutil.rmtree(work, ignore_errors=True)


def gold_keys(pattern: str | None, folder: Path, pair: str) -> set[Key]:
    return _keys(find_bitexts([Corpus(pairs=[pair], tsv=pattern)] if pattern else [], folder), pair)


def _keys(bitexts: list[Bitext], pair: str) -> set[Key]:
    """Of those bitexts that have this pair's languages, in its order."""
    return {
        tuple(map(fingerprint, row[::step]))
        for bitext in bitexts
        for step in (1, -1)
        if [bitext.first, bitext.second][::step] == pair.split("-")
        for row in bitext
    } - {(b"", b"")}


def select(folder: Path, pair: str, cut: Cut, training: Training, gold: set[Key]) -> Mined:
    """Writes train.PAIR.tsv. Where there is no validation set, an even sample goes to valid.PAIR.tsv instead."""
    scores, kept, keys, lowest = [], list[str](), set[Key](), None
    known, validates, dropped = _keys(training.seed, pair), not training.has_valid, {"copies": 0, "too_long": 0}
    for score, text in _candidates(candidates_file(folder, pair)):
        scores.append(score)
        if score > cut.threshold and len(kept) != cut.max_pairs:
            key = tuple(map(fingerprint, text.split("\t")))
            if key[0] == key[1] or key in known:
                dropped["copies"] += 1
            elif not all(map(training.fits, text.split("\t"))):
                dropped["too_long"] += 1
            else:
                kept.append(text)
                keys.add(key)
                lowest = score
    aside = set(np.linspace(0, len(kept), held_out(len(kept)) * validates, endpoint=False, dtype=int).tolist())
    write_lines(folder / f"train.{pair}.tsv", (text for i, text in enumerate(kept) if i not in aside), "utf-8")
    if validates:
        write_lines(folder / f"valid.{pair}.tsv", (kept[i] for i in sorted(aside)), "utf-8")

    figures = {}
    if gold:
        quality = Quality(None, len(kept), len(keys & gold), len(gold))
        figures = {name: 100 * getattr(quality, name) for name in ("precision", "recall", "f1")}
    return Mined(pairs=len(kept), lowest=lowest, histogram=_histogram(scores), **dropped, **figures)


def too_few(folder: Path, pair: str, mined: Mined, cut: Cut, criss: Criss) -> MnmtError:
    edges, counts = mined.histogram.edges, mined.histogram.counts
    totals = list(itertools.accumulate(counts[::-1]))[::-1]
    rows = [
        f"{edge:8.3f} {count:>9,} {total:>12,}  {'#' * -(-40 * count // max(*counts, 1))}"
        for edge, count, total in zip(edges, counts, totals, strict=False)
    ]
    first = folder.name == "round-1"
    remedies = {
        "set criss.whiten = true": not criss.whiten,
        "give the first round a multilingual criss.encoder": first,
        "train a stage for longer, and remove the folders of the stages after it": first and not criss.encoder,
        "take the pair out of criss.pairs": len(criss.pairs) > 1,
        "start a new run with a stage on a few hundred seed pairs": True,
    }
    return MnmtError(
        f"{folder.name} mined {mined.pairs:,} {pair} pairs above {cut.threshold:g}, besides {mined.copies:,} copies "
        f"or seed pairs and {mined.too_long:,} over data.max_length, and criss.min_pairs is {criss.min_pairs:,}. "
        "The candidates' scores:\n"
        + "\n".join([f"{'from':>8} {'pairs':>9} {'and higher':>12}", *rows[::-1]])
        + f"\nRead the top of {candidates_file(folder, pair)}. If translations go on below the threshold, lower "
        f"criss.threshold and run again{'' if first else ' with --allow-changes'}. If there are few, the encoder does "
        f"not align these languages. You can: {'; '.join(remedy for remedy, applies in remedies.items() if applies)}."
    )


def _candidates(path: Path) -> Iterator[tuple[float, str]]:
    for number, line in enumerate(read_lines(path), 1):
        score, _, text = line.partition("\t")
        try:
            _, _ = text.split("\t")
            yield float(score), text
        except ValueError:
            raise MnmtError(f"{path}, line {number}, is not a score and two sentences with tabs between") from None


def _histogram(scores: list[float]) -> Histogram:
    """The outermost thousandths join the end bins, so that one stray score does not flatten the rest."""
    low, high = np.quantile(scores, (0.001, 0.999)) if scores else (0, 1)
    counts, edges = np.histogram(np.clip(scores, low, high), _BINS)
    return Histogram(edges=edges.tolist(), counts=counts.tolist())
