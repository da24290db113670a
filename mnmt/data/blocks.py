"""Rows of text in blocks, which sentencepiece encodes quickly and which take little memory."""

from collections.abc import Iterable, Iterator

from mnmt.data.formats.layout import Row

BLOCK = 40_000  # sentences
BLOCK_SIZE = 1 << 22  # characters, or pieces: it ends a block of long sentences sooner
_LONGEST = 1 << 20  # characters of a line that are encoded: enough to show that it is too long


def blocks(rows: Iterable[Row]) -> Iterator[list[Row]]:
    """Consecutive rows, in which a very long sentence is cut."""
    block: list[Row] = []
    characters = 0
    for row in rows:
        size = sum(map(len, row))
        block.append(row if size <= _LONGEST else tuple(sentence[:_LONGEST] for sentence in row))
        characters += size
        if characters > BLOCK_SIZE or len(block) * len(row) >= BLOCK:
            yield block
            block = []
            characters = 0
    if block:
        yield block
