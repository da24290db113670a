"""Takes a job through files or pipes, a block of lines at a time. There is one line out for each line in."""

import contextlib
import dataclasses
import functools
import itertools
import json
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from mnmt.data.formats.aligned import pair_up
from mnmt.data.text import read_blocks, read_file_blocks, read_lines, write_lines
from mnmt.decoding.job import Job
from mnmt.decoding.results import PairScore
from mnmt.support.terminal import progress_bar

_PAIRS_IN_A_BLOCK = 4096


def translate(job: Job, file: Path | None, output: Path | None, *, nbest: int | None, show_progress: bool) -> None:
    """Translates `file` or standard input, into `output` or standard output. With `nbest`, each line is JSON."""
    total = None
    if output is not None and file is not None and file.is_file():
        # The output appears whole or not at all, so a bad line is looked for before any work is done.
        total = sum(map(len, read_file_blocks(file)))

    def results(job: Job) -> Iterator[list[str]]:
        for lines in read_file_blocks(file) if file else read_blocks(sys.stdin.buffer, "standard input"):
            if nbest is None:
                block = job.translate(lines)
            else:
                found = job.hypotheses(lines, nbest)
                block = _as_json(job, [{"hypotheses": list(map(dataclasses.asdict, each))} for each in found])
            job.give_warnings()
            yield block
            job.first_line += len(lines)

    with _with_progress(job, total, show_progress) as watched:
        _write(results(watched), output)


def score(
    job: Job, sources: Path, targets: Path, output: Path | None, *, with_tokens: bool, show_progress: bool
) -> None:
    """Writes a line of JSON for each pair, to `output` or standard output."""
    total = None
    if sources.is_file() and targets.is_file():  # a pipe can be read only once
        # Files of unequal length are out of step somewhere, so they are refused before any score is written.
        total = sum(1 for _ in _pairs(sources, targets))

    def results(job: Job) -> Iterator[list[str]]:
        pairs = _pairs(sources, targets)
        while block := list(itertools.islice(pairs, _PAIRS_IN_A_BLOCK)):
            scores = job.score([source for source, _ in block], [target for _, target in block])
            job.give_warnings()
            yield _as_json(job, [_fields(each, with_tokens) for each in scores])
            job.first_line += len(block)

    with _with_progress(job, total, show_progress) as watched:
        _write(results(watched), output)


def _pairs(sources: Path, targets: Path) -> Iterator[tuple[str, ...]]:
    return pair_up(read_lines(sources), read_lines(targets), (sources, targets))


def _fields(result: PairScore, with_tokens: bool) -> dict[str, Any]:
    if with_tokens:
        return dataclasses.asdict(result)
    return {"score": result.score, "log_prob": result.log_prob}


def _as_json(job: Job, records: list[dict[str, Any]]) -> list[str]:
    """Each record, headed by its line's number."""
    return [
        json.dumps({"line": number, **record}, ensure_ascii=False)
        for number, record in enumerate(records, job.first_line)
    ]


@contextlib.contextmanager
def _with_progress(job: Job, total: int | None, show: bool) -> Iterator[Job]:
    """A copy of the job that moves a progress bar."""
    with progress_bar(show) as bar:
        task = bar.add_task("lines", total=total)
        yield dataclasses.replace(job, advance=functools.partial(bar.advance, task))


def _write(blocks: Iterable[list[str]], output: Path | None) -> None:
    """Standard output gets each block at once, since a program may be waiting for it before it sends more."""
    if output is not None:
        write_lines(output, itertools.chain.from_iterable(blocks), "utf-8")
        return
    for lines in blocks:
        sys.stdout.buffer.write("".join(f"{line}\n" for line in lines).encode())
        sys.stdout.buffer.flush()
