"""mBART's tokenizer in transformers, to and from a sentencepiece model that gives every piece the same number."""

import base64
import itertools
import json
from collections.abc import Iterable
from typing import Any

from mnmt.data.vocabulary import Vocabulary
from mnmt.errors import MnmtError

_FIRST = ["<s>", "<pad>", "</s>", "<unk>"]


def _parsed(serialized: bytes = b"") -> Any:
    from sentencepiece import sentencepiece_model_pb2

    return sentencepiece_model_pb2.ModelProto.FromString(serialized)


def from_tokenizer(tokenizer: Any, rows: int, name: str) -> Vocabulary:
    """The vocabulary of a transformers tokenizer. Pieces past the model's `rows` are left out."""
    description = json.loads(tokenizer.backend_tokenizer.to_str())
    proto = _parsed()
    scores = dict(description["model"]["vocab"])
    special = {token["content"] for token in description["added_tokens"] if token["special"]}
    pieces = tokenizer.convert_ids_to_tokens(list(range(min(rows, len(tokenizer)))))
    if pieces[:4] != _FIRST or len(scores.keys() - special) < 2:
        raise MnmtError(f"{name} lacks mBART's vocabulary; it needs tokenizer.json or sentencepiece.bpe.model")
    if added := [piece for piece in pieces if piece not in scores and piece not in special]:
        raise MnmtError(f"{name} has added tokens, such as {added[0]!r}, which sentencepiece would split differently")
    for piece in pieces:
        if piece == "<unk>":
            kind = "UNKNOWN"
        elif piece in special:
            kind = "CONTROL"
        else:
            kind = "NORMAL"
        proto.pieces.add(piece=piece, score=scores.get(piece, 0), type=kind)
    normalizer = description["normalizer"] or {}
    for step in normalizer.get("normalizers", ()):
        if step["type"] == "Precompiled":
            proto.normalizer_spec.precompiled_charsmap = base64.b64decode(step["precompiled_charsmap"])
    vocabulary = Vocabulary(proto.SerializeToString())
    if not vocabulary.languages or len(scores) > rows + len(special):
        raise MnmtError(f"{name}: the tokenizer has {len(tokenizer):,} pieces, but the model has only {rows:,}")
    return vocabulary


def tokenizer_arguments(vocabulary: Vocabulary) -> dict[str, Any]:
    """The keyword arguments that give MBartTokenizer or MBart50Tokenizer this vocabulary."""
    proto = _parsed(vocabulary.serialized)
    return {
        "vocab": [(each.piece, each.score) for each in proto.pieces],
        "_spm_precompiled_charsmap": proto.normalizer_spec.precompiled_charsmap or None,
    }


def trim(vocabulary: Vocabulary, lines: Iterable[str]) -> tuple[Vocabulary, list[int]]:
    """The pieces that these lines use, with their old numbers. The lines are then split exactly as before.

    Tags and single characters stay too, so that any other text can still be spelt.
    """
    used: set[int] = set()
    lines = iter(lines)
    while block := list(itertools.islice(lines, 20_000)):
        used.update(*vocabulary.encode(block))
    if not used:
        raise MnmtError("the text to trim the vocabulary to is empty")
    proto = _parsed(vocabulary.serialized)
    pieces = list(proto.pieces)
    kept = [i for i, each in enumerate(pieces) if i in used or each.type != each.NORMAL or len(each.piece) == 1]
    del proto.pieces[:]
    proto.pieces.extend(pieces[i] for i in kept)
    return Vocabulary(proto.SerializeToString()), kept
