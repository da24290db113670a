"""Two texts, where sentence n of one translates sentence n of the other."""

import itertools
from collections.abc import Iterable, Iterator, Sequence

from mnmt.data.formats.layout import Row
from mnmt.support.errors import MnmtError


def pair_up(firsts: Iterable[str], seconds: Iterable[str], names: Sequence[object]) -> Iterator[Row]:
    """The pairs. Texts of unequal length are an error, which gives their two `names`."""
    first_lines = 0
    second_lines = 0
    unmatched = False
    for x, y in itertools.zip_longest(firsts, seconds):
        if x is not None:
            first_lines += 1
        if y is not None:
            second_lines += 1
        if x is not None and y is not None:
            yield x, y
        elif (x or y or "").strip():  # blank lines past the other file's end shift nothing
            unmatched = True
    if unmatched:
        raise MnmtError(
            f"{names[0]} has {first_lines} lines, but {names[1]} has {second_lines}. Line n of one must translate "
            "line n of the other, and only LF ends a line."
        )
