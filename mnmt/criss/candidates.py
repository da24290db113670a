"""A round's search: embed each language, and mine the candidates of each language pair."""

import functools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mnmt.criss.lexical.search import search
from mnmt.criss.text import sentences_file
from mnmt.data.formats.quoting import scored_row
from mnmt.data.text import read_lines, write_lines
from mnmt.mining import Approximate, SearchOptions, open_embeddings, ranking, score_pairs
from mnmt.mining.bitext.estimates import Scored
from mnmt.mining.bitext.filters import copies_among
from mnmt.mining.bitext.lines import Lines, Numbers
from mnmt.mining.embedding.encoders import Encoder
from mnmt.mining.embedding.whitening import whitened
from mnmt.mining.threshold import Estimate
from mnmt.mining.vectors.rows import Rows
from mnmt.support import storage
from mnmt.support.errors import MnmtError
from mnmt.support.settings import Settings, validate
from mnmt.support.world import World


class _Stored(Settings):
    """An estimate's file."""

    estimate: Estimate


def languages_of(pairs: Sequence[str]) -> list[str]:
    """Each once, in order."""
    return list(dict.fromkeys(language for pair in pairs for language in pair.split("-")))


def embed(folder: Path, pairs: Sequence[str], load: Callable[[], Encoder], world: World, *, whiten: bool) -> None:
    """Writes LANG.npy, with a row for each line of the run's text. The processes take the languages in turn."""
    with world.together():
        own = languages_of(pairs)[world.rank :: world.size]
        missing = [language for language in own if not _embeddings_file(folder, language).exists()]
        if missing:
            loaded = load()
            for language in missing:
                lines = _sentences(folder, language)
                encoder = loaded.of(language)
                if whiten:
                    encoder = whitened(encoder, lines)
                encoder.write(_embeddings_file(folder, language), lines, language, fp16=False, progress=world.leads)


def file_of(folder: Path, pair: str) -> Path:
    """Where `find` writes."""
    return folder / f"candidates.{pair}.tsv"


def are_found(folder: Path, pair: str, *, with_estimate: bool) -> bool:
    """Whether the search has left what the round needs."""
    return file_of(folder, pair).exists() and (not with_estimate or _estimate_file(folder, pair).exists())


def find(folder: Path, pair: str, world: World, *, k: int, approximate: bool) -> None:
    """Writes each one-to-one pair with its score, best first, and an estimate of where the translations end."""
    source, target = pair.split("-")
    with world.together():
        # The pairs share a folder, so that a language's index is built once. An older run has one for each pair.
        own = folder / f"search.{pair}"
        work = own if own.exists() else folder / "search"
    x = Rows(open_embeddings(_embeddings_file(folder, source)))
    y = Rows(open_embeddings(_embeddings_file(folder, target)))
    index = Approximate() if approximate else None
    options = SearchOptions(device=world.device, resume=work, distributed=world.size > 1, approximate=index)
    found, estimate = ranking.mined(x, y, k, "ratio", "max", options, estimate_with=_copies(folder, pair))
    assert estimate is not None
    with world.together():
        if world.leads:
            _write(folder, pair, estimate, src=found.src.numpy(), tgt=found.tgt.numpy(), score=found.score.numpy())
            for neighbours in work.glob("*.safetensors"):
                neighbours.unlink()


def find_by_words(folder: Path, pairs: Sequence[str], world: World, *, k: int, weight: float) -> None:
    """Writes the same files as `find`. The words' margin has this `weight`, and the embeddings' has the rest.

    The processes take the language pairs in turn.
    """
    with world.together():
        for pair in pairs[world.rank :: world.size]:
            source, target = pair.split("-")
            found = search(_sentences(folder, source), _sentences(folder, target), k, world.device)
            if weight < 1:
                x = open_embeddings(_embeddings_file(folder, source))
                y = open_embeddings(_embeddings_file(folder, target))
                by_model = score_pairs(x, y, k, src=found.src, tgt=found.tgt, device=world.device, progress=False)
                found = found._replace(score=weight * found.score + (1 - weight) * by_model.numpy())
            best = found.mutual_best()
            estimate = found.estimate(best, _copies(folder, pair))
            _write(folder, pair, estimate, src=best.src, tgt=best.tgt, score=best.score)


def forget_searches(folder: Path) -> None:
    """Removes what `find` has kept for the round's other pairs, once all have their candidates."""
    for work in list(folder.glob("search*")):
        storage.remove(work)


def read(folder: Path, pair: str) -> Iterator[Scored]:
    """What `find` wrote, which a user may have edited since."""
    path = file_of(folder, pair)
    for number, line in enumerate(read_lines(path), 1):
        try:
            score, source, target = line.split("\t")
            yield Scored(float(score), source, target)
        except ValueError:
            raise MnmtError(f"{path}, line {number}, is not a score and two sentences with tabs between") from None


def read_estimate(folder: Path, pair: str) -> Estimate:
    """What `find` wrote beside the candidates."""
    path = _estimate_file(folder, pair)
    return validate(_Stored, storage.read_json(path, "round"), path).estimate


def _write(folder: Path, pair: str, estimate: Estimate, *, src: Numbers, tgt: Numbers, score: NDArray[Any]) -> None:
    storage.write_json(_estimate_file(folder, pair), "round", _Stored(estimate=estimate).model_dump())
    source, target = pair.split("-")
    sources = _sentences(folder, source).select(src)
    targets = _sentences(folder, target).select(tgt)
    rows = zip(score.astype(np.float32), sources, targets, strict=True)
    lines = (scored_row(str(score), left, right) for score, left, right in rows if np.isfinite(score))
    write_lines(file_of(folder, pair), lines, "utf-8")


def _copies(folder: Path, pair: str) -> ranking.AreCopies:
    return copies_among(*(functools.partial(_sentences, folder, language) for language in pair.split("-")))


def _estimate_file(folder: Path, pair: str) -> Path:
    return folder / f"estimate.{pair}.json"


def _embeddings_file(folder: Path, language: str) -> Path:
    return folder / f"{language}.npy"


def _sentences(folder: Path, language: str) -> Lines:
    """The text of the run that the round in `folder` belongs to."""
    return Lines.of(sentences_file(folder.parent, language))
