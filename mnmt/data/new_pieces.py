"""Appends pieces to a finished vocabulary, so that no training text has to be `<unk>`.

They come after the old pieces, and text that had no `<unk>` keeps its pieces and their rows.
"""

import collections
import dataclasses
import math
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from mnmt.data.blocks import blocks
from mnmt.data.cleaning import Judged
from mnmt.data.sources import Bitext
from mnmt.data.splitters import with_pieces
from mnmt.data.vocabulary import Vocabulary
from mnmt.data.vocabulary_extras import model_proto
from mnmt.support.terminal import console

_LISTED = 10  # pieces, in the log


def for_unknown_text(vocabulary: Vocabulary, shards: Sequence[Judged]) -> Vocabulary:
    """With a piece for each character that would be `<unk>` in these shards, and a row for each piece that has none."""
    if vocabulary.splitters is None and model_proto(vocabulary.serialized).trainer_spec.byte_fallback:
        return vocabulary
    counts: collections.Counter[str] = collections.Counter()
    words = 0
    for sentences, is_target in _columns(shards, vocabulary.splits_targets_apart):
        counts.update(unknown_in(sentences, vocabulary, is_target))
        words += sum(sentence.count(" ") + 1 for sentence in sentences)
    wanted = collections.Counter({piece: count for piece, count in counts.items() if may_be_one(piece)})
    if not wanted:
        return vocabulary
    console.print(f"the vocabulary gains a piece for each of these, which would be <unk>: {listed(wanted)}")
    present = set(vocabulary.pieces)
    vocabulary = _with_splitters_knowing(vocabulary, [piece for piece in wanted if piece in present])
    total = words + wanted.total()
    return appended(vocabulary, {piece: count / total for piece, count in wanted.most_common() if piece not in present})


def unknown_in(sentences: Sequence[str], vocabulary: Vocabulary, is_target: bool) -> Iterator[str]:
    """What each `<unk>` of the sentences stands for: a splitter's piece that has no row, or else characters."""
    unk = vocabulary.unk
    encoded = vocabulary.encode(sentences, target=is_target)
    places = [place for place, rows in enumerate(encoded) if unk in rows]
    if not places:
        return
    splitters = vocabulary.splitters
    for place, pieces in zip(places, vocabulary.split([sentences[i] for i in places], target=is_target), strict=True):
        for piece, row in zip(pieces, encoded[place], strict=True):
            if row == unk:
                yield from [piece] if splitters and splitters.has(piece, is_target) else piece


def may_be_one(piece: str) -> bool:
    """A model must not write a control character, and sentencepiece cannot hold U+0000."""
    return all(unicodedata.category(character) != "Cc" for character in piece)


def listed(counts: collections.Counter[str]) -> str:
    """The most frequent pieces, for the log."""
    first = ", ".join(f"{piece!r} × {count:,}" for piece, count in counts.most_common(_LISTED))
    return first if len(counts) <= _LISTED else f"{first}, and {len(counts) - _LISTED:,} more"


def appended(vocabulary: Vocabulary, shares: Mapping[str, float]) -> Vocabulary:
    """With these pieces, each of which has that share of the text."""
    if not shares:
        return vocabulary
    model = model_proto(vocabulary.serialized)
    lowest = _lowest_scores(vocabulary, model)
    if model.trainer_spec.model_type == model.trainer_spec.BPE:  # it merges by score, so these come last, in turn
        scores = [min(lowest) - rank for rank in range(1, len(shares) + 1)]
    else:  # a unigram model's lowest score sets that of `<unk>`, and so must stay
        scores = [max(*lowest, math.log(share)) for share in shares.values()]
    for piece, score in zip(shares, scores, strict=True):
        model.pieces.add(piece=piece, score=score, type="NORMAL")
    grown = Vocabulary(model.SerializeToString())
    return grown.with_first_added(vocabulary.notes.first_added or len(vocabulary))


def _lowest_scores(vocabulary: Vocabulary, model: Any) -> list[float]:
    """Of the vocabulary's own `model`, and of each of its splitters."""
    models = [model]
    if vocabulary.splitters:
        models += map(model_proto, {vocabulary.splitters.source, vocabulary.splitters.target})
    return [min(piece.score for piece in each.pieces) for each in models]


def _with_splitters_knowing(vocabulary: Vocabulary, characters: Sequence[str]) -> Vocabulary:
    """These have rows. But a splitter that lacks them makes one piece of a run of them, and that has none."""
    extras = vocabulary.extras
    if not characters or extras is None:
        return vocabulary

    def knowing(splitter: bytes) -> bytes:
        lowest = min(each.score for each in model_proto(splitter).pieces)
        return with_pieces(splitter, dict.fromkeys(characters, lowest))

    extras = dataclasses.replace(extras, source=knowing(extras.source), target=extras.target and knowing(extras.target))
    return Vocabulary(extras.written_into(vocabulary.serialized))


def _columns(shards: Sequence[Judged], has_two_splitters: bool) -> Iterator[tuple[Sequence[str], bool]]:
    """Blocks of sentences, each with whether they are split as targets. A row's last sentence is a target."""
    for judged in shards:
        is_both = has_two_splitters and isinstance(judged.shard, Bitext) and judged.shard.both_ways
        for block in blocks(judged):
            for place, column in enumerate(zip(*block, strict=True), 1):
                for is_target in (False, True) if is_both else (place == len(block[0]),):
                    yield column, is_target
