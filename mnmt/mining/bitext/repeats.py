"""Which lines of a text count as one sentence. Lines are compared by a 64-bit hash, so none is held in memory."""

import hashlib
import re
from collections.abc import Iterable
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from mnmt.data.cleaning import fingerprint
from mnmt.data.spaces import tidy
from mnmt.mining.bitext.lines import Numbers

#: How lines may differ and still be one sentence. Each also ignores what those before it do.
Ignoring = Literal["nothing", "spacing", "punctuation", "digits"]
_DIGITS = re.compile(r"\d+")


def number_sentences(sentences: Iterable[str], ignoring: Ignoring) -> Numbers:
    """A number for each of `sentences`, which a repeat shares. They count from 0, in the order of first appearance."""
    digests = (hashlib.blake2b(_key(sentence, ignoring), digest_size=8).digest() for sentence in sentences)
    hashes = np.fromiter((int.from_bytes(digest, "little") for digest in digests), np.uint64)
    first_line = _first_places(hashes)
    is_first = first_line == np.arange(len(first_line))
    return (np.cumsum(is_first) - 1)[first_line]


def _first_places(hashes: NDArray[np.uint64]) -> Numbers:
    """For each hash, the first place that has it. It sorts `hashes` in place, where np.unique would make copies."""
    order = hashes.argsort(kind="stable")  # so of equal hashes, the first place comes first
    hashes.sort()
    firsts = order[np.searchsorted(hashes, hashes)]  # in the order of the sorted hashes
    places = np.empty_like(order)
    places[order] = firsts
    return places


def _key(sentence: str, ignoring: Ignoring) -> bytes:
    if ignoring == "nothing":
        return sentence.encode()
    if ignoring == "spacing":
        return tidy(sentence).encode()
    if ignoring == "punctuation":
        return fingerprint(sentence)
    return fingerprint(_DIGITS.sub("", sentence))
