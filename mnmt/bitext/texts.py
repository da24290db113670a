"""What `mnmt mine` does: from two texts, through their embeddings, to LASER's output."""

import codecs
import contextlib
import dataclasses
import functools
import hashlib
import shutil
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import torch

from mnmt import storage
from mnmt.bitext.corpus import Corpus
from mnmt.bitext.gold import Quality, judge, read_gold
from mnmt.data.text import write_lines
from mnmt.embedding.encoders import Encoder, load_encoder
from mnmt.errors import MnmtError, import_extra
from mnmt.mining import Approximate, Pairs, SearchOptions, mine, open_embeddings, score_pairs
from mnmt.mining._api import above, check_threshold
from mnmt.terminal import console
from mnmt.vectors.limits import MAX_K, check_count
from mnmt.vectors.rows import Rows
from mnmt.world import World, join

# A tab would add a column, and to some reader each of the others ends a line.
_SPACES = dict.fromkeys(map(ord, "\t\r\v\f\x1c\x1d\x1e\x85\u2028\u2029"), " ")
_Labels = Callable[[int], str]  # what to write for a sentence's number, or for −1


@dataclasses.dataclass(frozen=True)
class Inputs:
    texts: tuple[Path, Path]
    embeddings: tuple[Path | None, Path | None]
    dim: int
    fp16: bool
    encoding: str
    ids: bool
    unify: bool
    gold: Path | None


@dataclasses.dataclass(frozen=True)
class Embedding:
    encoder: str | None
    precision: str
    pooling: str
    tag: str | None
    languages: tuple[str | None, str | None]


@dataclasses.dataclass(frozen=True)
class Mining:
    mode: str
    k: int
    margin: str
    retrieval: str
    threshold: float | None
    budget: int
    approximate: Approximate | None


@dataclasses.dataclass(frozen=True)
class Outputs:
    path: Path
    ids: bool
    work: Path | None
    verbose: bool


def run(
    inputs: Inputs, embedding: Embedding, mining: Mining, outputs: Outputs, device: str
) -> tuple[Quality, Quality] | None:
    """With gold pairs, the leading process gives the quality at the threshold and at the best one."""
    quality = None
    check_count("--neighborhood", mining.k, MAX_K)
    check_threshold(mining.threshold)
    if mining.approximate:
        import_extra("faiss", "faiss")
    storage.check_output_file(outputs.path, [*inputs.texts, *inputs.embeddings, inputs.gold])
    if outputs.work and outputs.work.resolve().is_relative_to(outputs.path.resolve()):
        raise MnmtError(f"--work {outputs.work} would take the place of the output; choose another folder")
    work = outputs.work or outputs.path.with_name(f".{outputs.path.name}.mnmt-work")
    with join(device) as world, contextlib.ExitStack() as stack:
        if world.size == 1 and world.device.type == "cuda" and (gpus := torch.cuda.device_count()) > 1:
            console.print(f"Using one GPU. For all {gpus}: torchrun --nproc-per-node {gpus} -m mnmt mine ...")
        step = functools.partial(_timed, outputs.verbose and world.leads)
        with world.together(), step("reading"):
            ids = inputs.ids or inputs.gold is not None
            source, target = (Corpus.read(path, inputs.encoding, ids=ids, unify=inputs.unify) for path in inputs.texts)
            gold = read_gold(inputs.gold, inputs.encoding, source, target) if inputs.gold else None
            aligned = _align(source, target) if mining.mode == "score" else None
            sides = zip((source, target), inputs.embeddings, strict=True)
            given = [corpus.embeddings(path, inputs.dim, inputs.fp16) if path else None for corpus, path in sides]
            encoder = _load(embedding, world, given)
            if world.leads:
                stack.enter_context(storage.exclusively(work))
        with step("embedding") if encoder else contextlib.nullcontext():
            x, y = _embed((source, target), embedding.languages, given, encoder, work, world)
        options = SearchOptions(device=world.device, memory_budget=mining.budget, approximate=mining.approximate)
        options.update({"resume": work / "search", "distributed": world.size > 1})
        with step(f"searching {len(x):,} × {len(y):,} sentences on {world.size} × {world.device.type}"):
            if aligned is not None:
                real = (aligned >= 0).all(0)
                pairs = Pairs(aligned[0], aligned[1], torch.full((len(real),), torch.nan))
                pairs.score[real] = score_pairs(
                    x, y, mining.k, mining.margin, src=pairs.src[real], tgt=pairs.tgt[real], **options
                )
            else:
                pairs = mine(
                    x, y, mining.k, mining.margin, "fwd" if mining.mode == "search" else mining.retrieval, **options
                )
        with world.together():
            if world.leads:
                labels = (_labels(corpus, outputs.ids, inputs.encoding) for corpus in (source, target))
                count = write_lines(outputs.path, _lines(pairs, source, target, mining, *labels), inputs.encoding)
                console.print(f"{count:,} lines are in {outputs.path}")
                if gold:
                    quality = judge(pairs, source, target, gold, mining.threshold)
    if world.leads and outputs.work is None:
        shutil.rmtree(work)
    return quality


@contextlib.contextmanager
def _timed(show: bool, name: str) -> Iterator[None]:
    start = time.perf_counter()
    yield
    if show:
        console.print(f"{name}: {time.perf_counter() - start:.2f} s")


def _align(source: Corpus, target: Corpus) -> torch.Tensor:
    """[2, lines]: each line's two sentences."""
    count = max(len(source.lines), len(target.lines))
    if count > min(len(source.sentence_of), len(target.sentence_of)):
        raise MnmtError(
            f"--mode score pairs line n with line n, but {source.path} has {len(source.sentence_of):,} lines and "
            f"{target.path} has {len(target.sentence_of):,}"
        )
    return torch.stack([source.sentence_of[:count], target.sentence_of[:count]])


def _load(embedding: Embedding, world: World, given: list[Rows | None]) -> Encoder | None:
    encoder = None
    if embedding.encoder is not None and any(rows is None for rows in given):
        encoder = load_encoder(embedding.encoder, world.device, embedding.precision, embedding.pooling, embedding.tag)
    if len(dims := {each.dim for each in (*given, encoder) if each is not None}) > 1:
        raise MnmtError(f"the two sides have {min(dims)} and {max(dims)} dimensions; they must come from one encoder")
    return encoder


def _embed(
    corpora: Iterable[Corpus],
    languages: Iterable[str | None],
    given: list[Rows | None],
    encoder: Encoder | None,
    work: Path,
    world: World,
) -> list[Rows]:
    """The first and the last process each take a side. One that is in `work` already is not embedded again."""
    sides = zip(corpora, languages, given, strict=True)
    missing = [(corpus, encoder.of(language)) for corpus, language, rows in sides if encoder and rows is None]
    paths = [work / f"{_name(*side, world)}.npy" for side in missing]
    with world.together():
        for (corpus, own), path, rank in zip(missing, paths, (0, world.size - 1), strict=False):
            if rank == world.rank and not path.exists() and not (rank and path == paths[0]):
                own.write(path, corpus.sentences, corpus.path.name, False, world.leads)
    made = (Rows(open_embeddings(path)) for path in paths)
    return [next(made) if rows is None else rows for rows in given]


def _name(corpus: Corpus, encoder: Encoder, world: World) -> str:
    """From the text and from what the encoder makes of a sentence, which no path or date would tell as surely."""
    digest = hashlib.sha256(encoder.encode(["mnmt 0123456789"]).tobytes())
    for sentence in corpus.sentences:
        digest.update(f"{sentence}\n".encode())
    return bytes(world.gather(torch.tensor(list(digest.digest()[:16])))[0].tolist()).hex()


def _lines(
    pairs: Pairs, source: Corpus, target: Corpus, mining: Mining, left: _Labels, right: _Labels
) -> Iterator[str]:
    if mining.mode == "search":
        best = torch.full((len(source.sentences) + 1,), -1)  # the last is for blank lines
        best[pairs.src] = pairs.tgt
        found = best[source.lines].tolist()
        _print_errors(found, source, target)
        yield from map(right, found)
        return
    if mining.mode == "mine":
        pairs = above(pairs, mining.threshold)
        if mining.retrieval != "max":  # LASER writes these in the order of the side that proposes
            order = (pairs.tgt if mining.retrieval == "bwd" else pairs.src).argsort()
            pairs = Pairs(pairs.src[order], pairs.tgt[order], pairs.score[order])
    for score, i, j in zip(pairs.score.numpy(), pairs.src.numpy(), pairs.tgt.numpy(), strict=True):
        yield f"{score!s}\t{left(i)}\t{right(j)}"  # the shortest digits that give the float32 back


def _labels(corpus: Corpus, ids: bool, encoding: str) -> _Labels:
    spaces = dict(_SPACES)
    if codecs.lookup(encoding).name == "iso8859-1":  # it stands for any bytes, and this one can be part of a letter
        del spaces[0x85]
    labels = [corpus.ids[line] for line in corpus.line_of("amin").tolist()] if ids and corpus.ids else corpus.sentences
    return lambda place: labels[place].translate(spaces) if place >= 0 else ""


def _print_errors(found: list[int], source: Corpus, target: Corpus) -> None:
    """LASER's count, which means something if the two texts are line-aligned."""
    if len(source.lines) == len(target.lines):
        lines = zip(found, source.lines.tolist(), target.lines.tolist(), strict=True)
        wrong = [got < 0 or target.sentences[got] != target.sentences[j] for got, i, j in lines if min(i, j) >= 0]
        print(f" - errors: {sum(wrong)}={100 * sum(wrong) / max(len(wrong), 1):.2f}%")
