"""Unicode can spell one text in several ways, and a lossless vocabulary knows only the way of its training text."""

import unicodedata
from collections.abc import Callable, Sequence

import regex

_MARKED_LETTER = regex.compile(r"\p{ccc=0}\P{ccc=0}*")  # what normalising may compose, take apart or reorder
_UNKNOWN_COST = 100  # pieces. One <unk> can stand for any number of characters


class Spelling:
    """Encodes a source in the spelling that the model was taught, so canonically equal texts get the same pieces."""

    def __init__(self, pieces: Sequence[str], unk: int, encode: Callable[[Sequence[str]], list[list[int]]]) -> None:
        self._unk = unk
        self._encode = encode
        # Some text is neither NFC nor NFD, such as Bengali with U+09DF, or Hebrew with its points in the usual order.
        # An earlier piece is a more frequent one.
        self._own: dict[str, str] = {}
        for piece in pieces:
            if not unicodedata.is_normalized("NFC", piece):
                for letter in _MARKED_LETTER.findall(piece):
                    self._own.setdefault(unicodedata.normalize("NFC", letter), letter)

    def encode(self, sentences: Sequence[str]) -> list[list[int]]:
        """The spelling that takes the fewest pieces is the one that the vocabulary was learnt from."""
        choices = list(map(self._spellings, sentences))
        encoded = iter(self._encode([spelling for spellings in choices for spelling in spellings]))
        return [min([next(encoded) for _ in spellings], key=self._cost) for spellings in choices]

    def _spellings(self, sentence: str) -> list[str]:
        if sentence.isascii():
            return [sentence]
        composed = unicodedata.normalize("NFC", sentence)
        spellings = [composed, unicodedata.normalize("NFD", sentence)]
        if self._own:
            spellings.append(_MARKED_LETTER.sub(lambda letter: self._own.get(letter[0], letter[0]), composed))
        return list(dict.fromkeys(spellings))

    def _cost(self, pieces: list[int]) -> int:
        return len(pieces) + _UNKNOWN_COST * pieces.count(self._unk)
