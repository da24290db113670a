"""Marian and M2M100 split text by sentencepiece models whose pieces are not the network's rows.

A piece is then looked up by its text, and is `<unk>` if it has no row. Both happen in the published models: some of
their pieces have no row, and some characters that sentencepiece does not know have one.
"""

from typing import Any

import sentencepiece

from mnmt.data.vocabulary_extras import Extras, as_published, model_proto


class Splitters:
    """The models for sources and for targets, which may be one."""

    def __init__(self, serialized: bytes, extras: Extras, unk: int) -> None:
        """`serialized` is the vocabulary whose `extras` these are."""
        pieces = model_proto(serialized).pieces
        self._unk = unk
        self._rows = {
            as_published(each.piece): row
            for row, each in enumerate(pieces)
            if each.type != each.CONTROL or "\0" in as_published(each.piece)
        }
        added = _for_both(pieces, extras.notes.imported)
        self.source = with_pieces(extras.source, added)
        self.target = with_pieces(extras.target, added) if extras.target else self.source
        self._processors = {
            model: sentencepiece.SentencePieceProcessor(model_proto=model) for model in {self.source, self.target}
        }

    def split(self, sentences: list[str], target: bool) -> list[list[str]]:
        """Each sentence's pieces. A run of unknown characters is one."""
        return self._processors[self.target if target else self.source].encode(sentences, out_type=str)

    def has(self, piece: str, target: bool) -> bool:
        """Whether it is one of the model's pieces, and not a run of characters that the model lacks."""
        processor = self._processors[self.target if target else self.source]
        return processor.id_to_piece(processor.piece_to_id(piece)) == piece

    def encode(self, sentences: list[str], target: bool) -> list[list[int]]:
        """The rows of each sentence's pieces."""
        rows = self._rows
        unk = self._unk
        return [[rows.get(piece, unk) for piece in pieces] for pieces in self.split(sentences, target)]


def _for_both(pieces: Any, imported: int) -> dict[str, float]:
    """The scores of the added pieces, but for a longer one of old characters alone.

    That is a splitter's own piece, which has gained a row. In the other splitter it would change how old text is split.
    """
    added = {each.piece: each.score for each in pieces[imported:] if each.type == each.NORMAL}
    if not added:
        return added
    old = set().union(*(each.piece for each in pieces[:imported] if each.type in (each.NORMAL, each.USER_DEFINED)))
    return {piece: score for piece, score in added.items() if len(piece) == 1 or not old.issuperset(piece)}


def with_pieces(serialized: bytes, scores: dict[str, float]) -> bytes:
    """The model, with those of these pieces that it lacks."""
    if not scores:
        return serialized
    model = model_proto(serialized)
    known = {each.piece for each in model.pieces}
    for piece, score in scores.items():
        if piece not in known:
            model.pieces.add(piece=piece, score=score)
    return model.SerializeToString()
