"""How well `criss.lexical = 1` mines, as translations get rarer and as parts of it are taken away.

    python bench/mine_by_words.py MULTI30K_FOLDER [--belopsem FOLDER]

Each Multi30k case has 14,000 shuffled captions a side. The true pairs only score what was mined.
"""

import argparse
import contextlib
import random
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np
import torch

from mnmt.criss.lexical import cooccurrence, search
from mnmt.criss.lexical.lexicon import Entries
from mnmt.data.text import read_lines
from mnmt.mining.bitext.gold import Quality
from mnmt.support.tables import Table

SENTENCES = 14_000
THRESHOLD = 1.1  # that of criss-multi30k-unsupervised
K = 4


class Case(NamedTuple):
    """Two texts, and the places of the translations in them."""

    x: list[str]
    y: list[str]
    gold: set[tuple[int, int]]


def captions(folder: Path, language: str, share: float) -> Case:
    """English and `language`, with a translation for this share of each side."""
    english = list(read_lines(folder / "train.en.gz"))
    other = list(read_lines(folder / f"train.{language}.gz"))
    rng = random.Random(1)
    rows = rng.sample(range(len(english)), len(english))
    first = SENTENCES - round(share * SENTENCES)
    x_rows = rows[:SENTENCES]
    y_rows = rng.sample(rows[first : first + SENTENCES], SENTENCES)
    in_x = {row: place for place, row in enumerate(x_rows)}
    gold = {(in_x[row], place) for place, row in enumerate(y_rows) if row in in_x}
    return Case([english[row] for row in x_rows], [other[row] for row in y_rows], gold)


def belopsem(folder: Path) -> Case:
    """Occitan and Spanish, whose files have an ID before each sentence."""
    x, y = (dict(line.split("\t", 1) for line in read_lines(folder / f"oci-es.train.{end}")) for end in ("oci", "es"))
    in_x, in_y = ({name: place for place, name in enumerate(side)} for side in (x, y))
    gold = {(in_x[first], in_y[second]) for first, second in map(str.split, read_lines(folder / "oci-es.train.gold"))}
    return Case(list(x.values()), list(y.values()), gold)


def without_common_spelling() -> contextlib.ExitStack:
    """As if the two languages had not a letter, digit or sign in common."""
    stack = contextlib.ExitStack()
    nothing = np.zeros(0, np.int64)
    for module in ("cooccurrence", "lexicon"):
        stack.enter_context(mock.patch(f"mnmt.criss.lexical.{module}.spelt_alike", return_value=(nothing, nothing)))
    return stack


def row(name: str, case: Case) -> dict[str, str]:
    """Mines one case."""
    start = time.process_time()
    found = search.search(case.x, case.y, K, torch.device("cpu")).mutual_best()
    seconds = time.process_time() - start
    kept = found.take(np.flatnonzero(found.score > THRESHOLD))
    pairs = set(zip(kept.src.tolist(), kept.tgt.tolist(), strict=True))
    result = {"Text": name, "True pairs": f"{len(case.gold):,}", "Mined": f"{len(pairs):,}"}
    result |= {"Precision": "", "Recall": "", "CPU seconds": f"{seconds:.0f}"}
    if case.gold:
        quality = Quality(threshold=None, pairs=len(pairs), correct=len(pairs & case.gold), gold=len(case.gold))
        result |= {"Precision": f"{100 * quality.precision:.1f}", "Recall": f"{100 * quality.recall:.1f}"}
    return result


def rows(multi30k: Path) -> Iterator[dict[str, str]]:
    """Those of Multi30k."""
    german = captions(multi30k, "de", 0.5)
    yield row("English–German", german)
    with mock.patch.object(search, "_MAX_PASSES", 1):
        yield row("The same, with the first guess only", german)
    with without_common_spelling():
        yield row("The same, without common spelling", german)
    no_guess = Entries(np.zeros(0, np.int64), np.zeros(0, np.int64), np.zeros(0))
    with mock.patch.object(cooccurrence, "guess", return_value=no_guess):
        yield row("The same, from common spelling alone", german)
    yield row("English–Czech", captions(multi30k, "cs", 0.5))
    for share in (0.1, 0.02, 0):
        yield row(f"English–German, {share:.0%} translated", captions(multi30k, "de", share))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("multi30k", type=Path)
    parser.add_argument("--belopsem", type=Path, help="the folder with oci-es.train.oci and the rest")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    results = list(rows(arguments.multi30k))
    if arguments.belopsem:
        results.append(row("Belopsem's Occitan–Spanish", belopsem(arguments.belopsem)))
    print(Table.from_dicts(f"Pairs above {THRESHOLD}", results).markdown())


if __name__ == "__main__":
    main()
