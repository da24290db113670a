"""Marian and M2M100 split text by sentencepiece models whose pieces are not the network's rows.

A piece is then looked up by its text, and is `<unk>` if it has no row. Both happen in the published models: some of
their pieces have no row, and some characters that sentencepiece does not know have one.
"""

import sentencepiece

from mnmt.data.vocabulary_extras import Extras, model_proto


class Splitters:
    """The models for sources and for targets, which may be one."""

    def __init__(self, serialized: bytes, extras: Extras, unk: int) -> None:
        """`serialized` is the vocabulary whose `extras` these are."""
        pieces = model_proto(serialized).pieces
        self._unk = unk
        self._rows = {each.piece: row for row, each in enumerate(pieces) if each.type != each.CONTROL}
        added = {each.piece: each.score for each in pieces[extras.notes.imported :] if each.type == each.NORMAL}
        self.source = _with_pieces(extras.source, added)
        self.target = _with_pieces(extras.target, added) if extras.target else self.source
        self._processors = {
            model: sentencepiece.SentencePieceProcessor(model_proto=model) for model in {self.source, self.target}
        }

    def split(self, sentences: list[str], target: bool) -> list[list[str]]:
        """Each sentence's pieces. A run of unknown characters is one."""
        return self._processors[self.target if target else self.source].encode(sentences, out_type=str)

    def encode(self, sentences: list[str], target: bool) -> list[list[int]]:
        """The rows of each sentence's pieces."""
        rows = self._rows
        unk = self._unk
        return [[rows.get(piece, unk) for piece in pieces] for pieces in self.split(sentences, target)]


def _with_pieces(serialized: bytes, scores: dict[str, float]) -> bytes:
    """The model, with those of these pieces that it lacks."""
    if not scores:
        return serialized
    model = model_proto(serialized)
    known = {each.piece for each in model.pieces}
    for piece, score in scores.items():
        if piece not in known:
            model.pieces.add(piece=piece, score=score)
    return model.SerializeToString()
