"""What `mnmt mine` does: from two texts, through their embeddings, to LASER's output."""

import collections
import contextlib
import dataclasses
import functools
import shutil
import time
from collections.abc import Iterator
from pathlib import Path

import torch

from mnmt.data.text import write_lines
from mnmt.mining import Approximate, SearchOptions, ranking
from mnmt.mining.bitext import estimates, filters, output
from mnmt.mining.bitext.corpus import Corpus, copy_text
from mnmt.mining.bitext.embed import embed_sides
from mnmt.mining.bitext.gold import Gold, Judgement, judge, read_gold
from mnmt.mining.bitext.request import Embedding, Inputs, Mining, Outputs, Request
from mnmt.mining.embedding.encoders import Encoder, load_encoder
from mnmt.mining.pairs import Pairs, take
from mnmt.mining.vectors.cutoff import are_above
from mnmt.mining.vectors.rows import Rows
from mnmt.support import storage
from mnmt.support.errors import MnmtError
from mnmt.support.terminal import console
from mnmt.support.world import World, join

_COPIES = ".mnmt-text"  # in the work folder, for as long as the command runs
_FEWEST_TO_WHITEN = 500  # sentences a side


@dataclasses.dataclass(frozen=True)
class Result:
    """What there is to tell the user."""

    lines: int  # in the output
    left_out: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)  # by cleaning
    errors: output.Errors | None = None
    judgement: Judgement | None = None
    estimate: str | None = None  # of the threshold, in words


@dataclasses.dataclass(frozen=True)
class _Texts:
    """All that is read as text. Only the leading process has `gold` and `held_out`."""

    source: Corpus
    target: Corpus
    gold: Gold | None
    held_out: set[bytes]


def run(request: Request, device: str) -> Result | None:
    """Reads, embeds, searches and writes. Only the leading process returns a result."""
    request.check()
    outputs = request.outputs
    with join(device) as world, contextlib.ExitStack() as stack:
        _suggest_all_gpus(world)
        step = functools.partial(_timed, outputs.verbose and world.leads)
        world.lead(lambda: stack.enter_context(_working(outputs)))

        with step("reading"):
            texts = _read(request, world)
            with world.together():
                given = _open_given(request.inputs, texts)
                encoder = _load(request.embedding, world, given)

        with step("embedding") if encoder else contextlib.nullcontext():
            whiten = _whitens(request, texts, encoder)
            x, y = _embed(texts, given, encoder, outputs.work, world, whiten=whiten)

        with step(f"searching {len(x):,} × {len(y):,} sentences on {world.size} × {world.device.type}"):
            ranked = _search(x, y, texts, request, _search_options(request.mining, outputs.work, world))

        with world.together():
            return _write(ranked, texts, request, is_whitened=whiten) if world.leads else None


@contextlib.contextmanager
def _working(outputs: Outputs) -> Iterator[None]:
    """Holds the work folder's lock. Unless the user keeps it, the folder goes when there is nothing left to resume."""
    work = outputs.work
    with storage.exclusively(work):
        finished = False
        try:
            yield
            finished = True
        finally:
            shutil.rmtree(work / _COPIES, ignore_errors=True)
            has_progress = any(work.glob("*.npy")) or any(work.glob("search/[!.]*"))
            if outputs.kept_work is None and (finished or not has_progress):
                with contextlib.suppress(MnmtError):  # a full disk must not hide the outcome
                    storage.remove(work)  # under the lock, or it could be the next command's by now


@contextlib.contextmanager
def _timed(show: bool, name: str) -> Iterator[None]:
    start = time.perf_counter()
    yield
    if show:
        console.print(f"{name}: {time.perf_counter() - start:.2f} s")


def _suggest_all_gpus(world: World) -> None:
    if world.size == 1 and world.device.type == "cuda":
        gpus = torch.cuda.device_count()
        if gpus > 1:
            console.print(f"Using one GPU. For all {gpus}: torchrun --nproc-per-node {gpus} -m mnmt mine ...")


def _read(request: Request, world: World) -> _Texts:
    """The leading process reads the user's texts, and all open its copies."""
    inputs = request.inputs
    folders = [request.outputs.work / _COPIES / name for name in ("source", "target")]
    with world.together():
        if world.leads:
            for text, folder in zip(inputs.texts, folders, strict=True):
                copy_text(text, folder, unify=inputs.unify)
    with world.together():
        source, target = map(Corpus.open, inputs.texts, folders)
        if request.mining.mode in ("score", "filter"):
            _aligned_length(source, target, request.mining)
        if not world.leads:
            return _Texts(source, target, gold=None, held_out=set())
        gold = read_gold(inputs.gold, inputs.encoding, source, target) if inputs.gold else None
        held_out = filters.read_held_out(request.cleaning.held_out, inputs.encoding)
        return _Texts(source, target, gold=gold, held_out=held_out)


def _aligned_length(source: Corpus, target: Corpus, mining: Mining) -> int:
    """The number of lines to pair. It is an error if one text has sentences past the other's end."""
    length = max(source.length, target.length)
    if length > min(len(source.sentence_of), len(target.sentence_of)):
        raise MnmtError(
            f"--mode {mining.mode} pairs line n with line n, but {source.file.path} has {len(source.sentence_of):,} "
            f"lines and {target.file.path} has {len(target.sentence_of):,}"
        )
    return length


def _open_given(inputs: Inputs, texts: _Texts) -> list[Rows | None]:
    """Each side's embeddings, or None for a side that came without."""
    # Lines that differ in more than spacing have different rows, and the pair shows the first line's text.
    takes_last = inputs.unify in ("nothing", "spacing")
    return [
        corpus.embeddings(path, dim=inputs.dim, fp16=inputs.fp16, takes_last=takes_last) if path else None
        for corpus, path in zip((texts.source, texts.target), inputs.embeddings, strict=True)
    ]


def _load(embedding: Embedding, world: World, given: list[Rows | None]) -> Encoder | None:
    """The encoder, if a side needs it. Both sides must have the same number of dimensions."""
    encoder = None
    if embedding.encoder is not None and any(rows is None for rows in given):
        encoder = load_encoder(embedding.encoder, world.device, embedding.precision, embedding.pooling, embedding.tag)
    dims = {each.dim for each in (*given, encoder) if each is not None}
    if len(dims) > 1:
        raise MnmtError(f"the two sides have {min(dims)} and {max(dims)} dimensions; they must come from one encoder")
    return encoder


def _whitens(request: Request, texts: _Texts, encoder: Encoder | None) -> bool:
    """Our own models mine far better if whitened. But that moves the scores, for which a given threshold was chosen."""
    if request.embedding.whiten is not None:
        return request.embedding.whiten
    embeds_both = encoder is not None and encoder.is_translator and not any(request.inputs.embeddings)
    return embeds_both and request.mining.estimates and min(texts.source.count, texts.target.count) >= _FEWEST_TO_WHITEN


def _embed(
    texts: _Texts, given: list[Rows | None], encoder: Encoder | None, work: Path, world: World, *, whiten: bool
) -> list[Rows]:
    """Both sides' rows: those that were given, and the encoder's in place of the others."""
    lacking = [corpus for corpus, rows in zip((texts.source, texts.target), given, strict=True) if rows is None]
    made = iter(embed_sides(lacking, encoder, work, world, whiten=whiten) if encoder else ())
    return [next(made) if rows is None else rows for rows in given]


def _search_options(mining: Mining, work: Path, world: World) -> SearchOptions:
    index = Approximate() if mining.probes is None else Approximate(probes=mining.probes)
    return SearchOptions(
        device=world.device,
        memory_budget=mining.budget,
        approximate=index if mining.approximate else None,
        resume=work / "search",
        distributed=world.size > 1,
    )


def _search(x: Rows, y: Rows, texts: _Texts, request: Request, options: SearchOptions) -> ranking.Ranked:
    """Pairs of lines: mined ones, best first, or the aligned ones in order, where a blank line scores NaN."""
    source = texts.source
    target = texts.target
    mining = request.mining
    estimate_with = None
    if mining.estimates:
        drops_copies = request.cleaning.rules.copies
        estimate_with = filters.copies_among(source.sentences, target.sentences) if drops_copies else ranking.no_copies
    if mining.mode in ("mine", "search"):
        retrieval = "fwd" if mining.mode == "search" else mining.retrieval
        pairs, estimate = ranking.mined(x, y, mining.k, mining.margin, retrieval, options, estimate_with)
        pairs = Pairs(src=source.line_of("amin")[pairs.src], tgt=target.line_of("amin")[pairs.tgt], score=pairs.score)
        return ranking.Ranked(pairs, estimate)
    lines = torch.arange(_aligned_length(source, target, mining))
    src = source.sentence_of[: len(lines)]
    tgt = target.sentence_of[: len(lines)]
    filled = (src >= 0) & (tgt >= 0)
    pairs, estimate = ranking.aligned(x, y, mining.k, mining.margin, (src[filled], tgt[filled]), options, estimate_with)
    scores = torch.full((len(lines),), torch.nan)
    scores[filled] = pairs.score
    return ranking.Ranked(Pairs(src=lines, tgt=lines, score=scores), estimate)


def _write(ranked: ranking.Ranked, texts: _Texts, request: Request, *, is_whitened: bool) -> Result:
    pairs, estimate = ranked
    mining = request.mining
    if mining.mode == "search":
        return _write_best_targets(pairs, texts, request)
    if mining.mode == "score":
        return Result(lines=_write_pairs(pairs, texts, request))

    threshold = estimate.threshold if estimate else mining.threshold
    kept, left_out = _clean(take(pairs, are_above(pairs.score, threshold)), texts, request)
    if mining.mode == "mine" and mining.retrieval != "max":  # LASER writes these in the order of the side that proposes
        proposers = kept.tgt if mining.retrieval == "bwd" else kept.src
        kept = take(kept, proposers.argsort())
    count = _write_pairs(kept, texts, request)
    judgement = None
    if texts.gold:
        at_any_score = _clean(pairs, texts, request).pairs
        judgement = judge(at_any_score, texts.source, texts.target, texts.gold, threshold)
    told = None
    if estimate:
        below = take(pairs, pairs.score.double() <= estimate.threshold)
        examples = estimates.nearest(kept, below, texts.source.texts, texts.target.texts)
        flags = "--threshold and --whiten" if is_whitened else "--threshold"
        told = estimates.describe(estimate, examples, advice=f"To choose another, give {flags}.")
        if count < min(len(texts.source.texts), len(texts.target.texts)) / 10:
            told += "\nFew lines found a pair. If you expected more, try a stronger encoder, such as LaBSE."
    return Result(lines=count, left_out=left_out, judgement=judgement, estimate=told)


def _clean(pairs: Pairs, texts: _Texts, request: Request) -> filters.Cleaned:
    before = len(pairs)
    if request.mining.mode == "filter":  # a mined pair has the first lines of its sentences already
        pairs = filters.first_of_repeats(pairs, texts.source, texts.target)
    left_out = collections.Counter(duplicates=before - len(pairs))
    if request.cleaning.is_wanted:
        pairs, by_rules = filters.clean(pairs, texts.source, texts.target, request.cleaning.rules, texts.held_out)
        left_out += by_rules
    return filters.Cleaned(pairs, +left_out)


def _write_pairs(pairs: Pairs, texts: _Texts, request: Request) -> int:
    encoding = request.inputs.encoding
    lines = output.scored_pairs(pairs, texts.source, texts.target, ids=request.outputs.ids, encoding=encoding)
    return write_lines(request.outputs.path, lines, encoding)


def _write_best_targets(pairs: Pairs, texts: _Texts, request: Request) -> Result:
    source = texts.source
    encoding = request.inputs.encoding
    by_sentence = torch.full((source.count + 1,), -1)  # the last is for blank lines, whose sentence is −1
    by_sentence[source.sentence_of[pairs.src]] = pairs.tgt
    found = by_sentence[source.sentence_of[: source.length]]  # for each source line, a target line or −1
    lines = output.best_targets(found, texts.target, ids=request.outputs.ids, encoding=encoding)
    count = write_lines(request.outputs.path, lines, encoding)
    return Result(lines=count, errors=output.count_errors(found, source, texts.target))
