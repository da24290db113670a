"""Goes on with BPE from words that a vocabulary has already split, which sentencepiece's trainer cannot do."""

import collections
import heapq
from collections.abc import Iterator, Mapping
from collections.abc import Set as AbstractSet
from typing import NamedTuple

_LONGEST_PIECE = 16  # characters, as in sentencepiece


class Merge(NamedTuple):
    """A piece that two neighbours make, and how often they do."""

    piece: str
    occurrences: int


def learn_merges(words: Mapping[tuple[str, ...], int], characters: AbstractSet[str]) -> Iterator[Merge]:
    """Joins the most frequent neighbours again and again, but only into pieces that have one of the `characters`.

    `words` has each word's pieces, and how often it occurs. Of equally frequent pieces, the alphabet's first wins.
    """
    chain = _Chain(words, characters)
    queue = [(-count, piece) for piece, count in chain.counts.items()]  # an entry's count may have fallen since
    heapq.heapify(queue)
    while queue:
        negated, piece = heapq.heappop(queue)
        if -negated == chain.counts[piece]:
            yield Merge(piece, -negated)
            changed = chain.merge(piece)
        else:
            changed = {piece}
        for each in changed:
            if chain.counts[each]:
                heapq.heappush(queue, (-chain.counts[each], each))


class _Chain:
    """All words' pieces as one linked list, so that a merge takes time only where it applies."""

    def __init__(self, words: Mapping[tuple[str, ...], int], characters: AbstractSet[str]) -> None:
        self._characters = characters
        self._pieces = [""]  # "" stands between words, and for a piece that has joined the one before it
        self._weights = [0]  # how often each piece's word occurs
        for word, count in words.items():
            self._pieces += [*word, ""]
            self._weights += [count] * (len(word) + 1)
        size = len(self._pieces)
        self._before = list(range(-1, size - 1))
        self._after = list(range(1, size + 1))

        self.counts: collections.Counter[str] = collections.Counter()  # of the pieces that two neighbours would make
        self._places: dict[str, list[int]] = collections.defaultdict(list)  # where they would, or once would have
        for place in range(size):
            self._remember(place)

    def merge(self, piece: str) -> set[str]:
        """Makes the piece wherever it can be made. Returns the pieces whose counts have risen."""
        risen = set()
        for place in sorted(self._places.pop(piece)):
            if self._joined(place) != piece:
                continue
            before = self._before[place]
            second = self._after[place]
            for each in (before, place, second):
                self._forget(each)
            self._pieces[place] = piece
            self._pieces[second] = ""
            self._after[place] = self._after[second]
            self._before[self._after[second]] = place
            risen |= {self._remember(before), self._remember(place)}
        return risen - {""}

    def _joined(self, place: int) -> str:
        """The piece at this place and the next as one, or "" if they may not be joined."""
        first = self._pieces[place]
        second = first and self._pieces[self._after[place]]
        piece = first + second
        is_allowed = second and len(piece) <= _LONGEST_PIECE and not self._characters.isdisjoint(piece)
        return piece if is_allowed else ""

    def _remember(self, place: int) -> str:
        if piece := self._joined(place):
            self.counts[piece] += self._weights[place]
            self._places[piece].append(place)
        return piece

    def _forget(self, place: int) -> None:
        if piece := self._joined(place):
            self.counts[piece] -= self._weights[place]
