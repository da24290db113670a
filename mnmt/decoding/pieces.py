"""Text to no more pieces than a model takes, and pieces that were cut short back to whole characters."""

import codecs
import functools
import re
from collections.abc import Sequence
from typing import NamedTuple

from mnmt.data.vocabulary import Vocabulary

_BYTE_PIECE = re.compile("<0x([0-9A-F]{2})>")
_CHARACTERS_IN_A_PIECE = 32  # a first guess, which is ample for anything but runs of white space
_LONGEST_CHARACTER = 4  # bytes of UTF-8


class Encoded(NamedTuple):
    """A text's first pieces."""

    pieces: list[int]
    excess: str | None  # if some were left out, how many it has, in words: "has 60 pieces"


def encode(vocabulary: Vocabulary, texts: Sequence[str], longest: int, *, target: bool = False) -> list[Encoded]:
    """At most `longest` pieces of each text. Only the start of a huge one is read, so it takes little memory."""
    characters = _CHARACTERS_IN_A_PIECE * 2 * longest
    results = []
    to_pieces = functools.partial(vocabulary.encode, target=True) if target else vocabulary.encode_as_taught
    starts = to_pieces([text[:characters] for text in texts])
    for text, pieces in zip(texts, starts, strict=True):
        # With as many pieces again after them, those that are kept are split as in the whole text.
        read = characters
        while read < len(text) and len(pieces) <= 2 * longest:
            read *= 2
            (pieces,) = to_pieces([text[:read]])

        if len(pieces) <= longest:
            results.append(Encoded(pieces, None))
        else:
            count = f"{len(pieces)}" if read >= len(text) else f"over {2 * longest}"
            results.append(Encoded(whole_characters(vocabulary, pieces[:longest]), f"has {count} pieces"))
    return results


def whole_characters(vocabulary: Vocabulary, pieces: list[int]) -> list[int]:
    """Without the first bytes of a character whose last were cut off. A rare character is spelt as its bytes."""
    tail = b""
    for piece in reversed(pieces[-_LONGEST_CHARACTER:]):
        if not (byte := _BYTE_PIECE.fullmatch(vocabulary.pieces[piece])):
            break
        tail = bytes.fromhex(byte[1]) + tail
    decoder = codecs.getincrementaldecoder("utf-8")(errors="ignore")
    decoder.decode(tail)
    unfinished, _ = decoder.getstate()
    return pieces[: len(pieces) - len(unfinished)]
