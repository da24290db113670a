"""The lines that `mnmt mine` writes. The pairs here count lines of the texts, and not sentences."""

import codecs
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from mnmt.data.formats.quoting import scored_row
from mnmt.data.spaces import BREAKS
from mnmt.mining import Pairs
from mnmt.mining.bitext.corpus import Corpus


class Errors(NamedTuple):
    """LASER's count for a search of line-aligned texts: how many lines did not find the text of their own line."""

    wrong: int
    compared: int


def scored_pairs(pairs: Pairs, source: Corpus, target: Corpus, *, ids: bool, encoding: str) -> Iterator[str]:
    """A score, a source and a target on each line."""
    sources = _cells(source, pairs.src, ids=ids, encoding=encoding)
    targets = _cells(target, pairs.tgt, ids=ids, encoding=encoding)
    for score, left, right in zip(pairs.score.numpy(), sources, targets, strict=True):
        yield scored_row(str(score), left, right)  # the shortest digits that give the float32 back


def best_targets(found: Tensor, target: Corpus, *, ids: bool, encoding: str) -> Iterator[str]:
    """A line for each entry of `found`, which is a line of `target`, or −1 for an empty line."""
    cells = _cells(target, found[found >= 0], ids=ids, encoding=encoding)
    for line in found.numpy():
        yield next(cells) if line >= 0 else ""


def count_errors(found: Tensor, source: Corpus, target: Corpus) -> Errors | None:
    """None for texts of unequal length, which cannot be aligned."""
    if source.length != target.length:
        return None
    compared = (source.sentence_of[: source.length] >= 0) & (target.sentence_of[: target.length] >= 0)
    lines = (compared & (found >= 0)).nonzero()[:, 0]
    own_lines = target.line_of("amin")[target.sentence_of[lines]]
    got = target.texts.select(found[lines].numpy())
    wanted = target.texts.select(own_lines.numpy())
    right = sum(1 for first, second in zip(got, wanted, strict=True) if first == second)
    total = int(torch.count_nonzero(compared))
    return Errors(wrong=total - right, compared=total)


def _cells(corpus: Corpus, lines: Tensor, *, ids: bool, encoding: str) -> Iterator[str]:
    """The text or the ID of each of these lines, with nothing in it that would add a column or a line."""
    spaces = dict.fromkeys(map(ord, BREAKS), " ")
    if codecs.lookup(encoding).name == "iso8859-1":  # it stands for any bytes, and this one can be part of a letter
        del spaces[0x85]
    for text in (corpus.ids if ids else corpus.texts).select(lines.numpy()):
        yield text if text.isprintable() else text.translate(spaces)  # which is slow, and seldom needed
