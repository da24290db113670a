"""Leaves out of a vocabulary the pieces that a text does not use."""

import dataclasses
import itertools
import re
from collections.abc import Iterable, Mapping
from typing import Any

from mnmt.data.vocabulary import Vocabulary
from mnmt.data.vocabulary_extras import model_proto
from mnmt.support.errors import MnmtError

_BLOCK = 20_000  # lines


def trim(vocabulary: Vocabulary, lines: Iterable[str]) -> tuple[Vocabulary, list[int]]:
    """The pieces that these lines use, as sources or as targets, with their old numbers.

    The lines are then split exactly as before. Tags and single characters stay too, so that any other text can still be
    spelt.
    """
    used = _used_pieces(vocabulary, lines)
    table = model_proto(vocabulary.serialized)
    splitters = vocabulary.splitters
    models = [table]
    if splitters is not None:
        models = [model_proto(each) for each in dict.fromkeys([splitters.source, splitters.target])]
    needed = _needed_pieces(used, models, rows=set(vocabulary.pieces))

    kept = _keep(table, needed)
    extras = vocabulary.extras
    if splitters is None or extras is None:
        return Vocabulary(table.SerializeToString()), kept

    for model in models:
        _keep(model, needed)
    order = vocabulary.their_order()
    stays = set(kept)
    order = [row for row in order if row in stays]
    their_rows = [order.index(row) for row in range(len(extras.notes.their_rows))]
    extras = dataclasses.replace(
        extras,
        notes=extras.notes.model_copy(update={"their_rows": their_rows, "imported": len(kept)}),
        source=models[0].SerializeToString(),
        target=models[1].SerializeToString() if extras.target else b"",
    )
    return Vocabulary(extras.written_into(table.SerializeToString())), kept


def _used_pieces(vocabulary: Vocabulary, lines: Iterable[str]) -> set[str]:
    """With those that have no row, since the text around them would be split otherwise without them."""
    used: set[str] = set()
    lines = iter(lines)
    while block := list(itertools.islice(lines, _BLOCK)):
        used.update(*vocabulary.split(block))
        if vocabulary.splits_targets_apart:
            used.update(*vocabulary.split(block, target=True))
    if not used:
        raise MnmtError("the text to trim the vocabulary to is empty")
    return used


def _needed_pieces(used: set[str], models: list[Any], rows: set[str]) -> set[str]:
    """The used pieces, and those that keep the models' splitting right. `rows` has the pieces that have a row.

    A character or a piece without a row is `<unk>` unless a longer piece takes it in, so all such longer ones stay.
    """
    learnt = {each.piece for model in models for each in model.pieces if each.type == each.NORMAL}
    needed = used | {piece for piece in rows & learnt if not rows.issuperset(piece)}
    while True:
        needed = needed.union(*(_merged_on_the_way(model, needed) for model in models))
        rowless = (needed & learnt) - rows
        if not rowless:
            return needed
        pattern = re.compile("|".join(map(re.escape, rowless)))
        longer = set(filter(pattern.search, rows & learnt))
        if longer <= needed:
            return needed
        needed |= longer


def _merged_on_the_way(model: Any, used: set[str]) -> set[str]:
    """BPE reaches a piece only through the shorter ones that it merges first. A unigram model needs none."""
    if model.trainer_spec.model_type != model.trainer_spec.BPE:
        return set()
    scores = {each.piece: each.score for each in model.pieces if each.type == each.NORMAL}
    return {merged for piece in used if piece in scores for merged in _merges(piece, scores)}


def _merges(piece: str, scores: Mapping[str, float]) -> Iterable[str]:
    """What BPE makes of the characters of a piece, in turn: always the best pair, and of equals the first."""
    parts = list(piece)
    while True:
        pairs = [left + right for left, right in itertools.pairwise(parts)]
        best = max(filter(scores.__contains__, pairs), key=scores.__getitem__, default=None)
        if best is None:
            return
        place = pairs.index(best)
        parts[place : place + 2] = [best]
        yield best


def _keep(model: Any, needed: set[str]) -> list[int]:
    """Removes the other pieces of several characters from the model, and returns the numbers of those that stay."""
    pieces = list(model.pieces)
    kept = [
        row
        for row, each in enumerate(pieces)
        if each.piece in needed or each.type != each.NORMAL or len(each.piece) == 1
    ]
    del model.pieces[:]
    model.pieces.extend(pieces[row] for row in kept)
    return kept
