"""How near the estimated threshold comes to the best one, on real text.

    python bench/mine_threshold.py DATA CACHE [--encoders NAME ...]

DATA has the folders multi30k, belopsem and tatoeba. CACHE keeps the embeddings, which take most of the time. Each cell
is the mean of several draws of the lines. The true pairs only score the result.
"""

import argparse
import statistics
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from mine_corpora import Case, Embedded, embedded
from mnmt.mining import SearchOptions, ranking
from mnmt.mining.vectors.cutoff import are_above
from mnmt.mining.vectors.rows import Rows
from mnmt.support.tables import Table

ENCODERS = ["sentence-transformers/LaBSE", "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"]
SHARES = (0.02, 0.1, 0.5, 1.0)
DRAWS = 10
OPTIONS = SearchOptions(device="cpu", progress=False)


class Outcome(NamedTuple):
    """In per cent."""

    written: float  # of the lines
    best_f1: float
    shortfall: float  # of the F1
    misjudged: float | None  # the expected precision less the true one


def outcome(case: Case, flags: argparse.Namespace, mode: str) -> Outcome:
    """Mines or filters one case."""
    x, y = Rows(case.x), Rows(case.y)
    if mode == "mine":
        pairs, estimate = ranking.mined(x, y, flags.k, flags.margin, flags.retrieval, OPTIONS, ranking.no_copies)
    else:
        lines = torch.arange(len(x))
        pairs, estimate = ranking.aligned(x, y, flags.k, flags.margin, (lines, lines), OPTIONS, ranking.no_copies)
    is_true = (pairs.src == pairs.tgt) & (pairs.src < case.pairs)
    correct = np.append(0, is_true[pairs.score.nan_to_num(-np.inf).argsort(descending=True)].cumsum(0).numpy())
    f1 = 200 * correct / np.maximum(np.arange(len(correct)) + case.pairs, 1)  # by the number of pairs kept
    kept = int(are_above(pairs.score, estimate.threshold).sum())
    misjudged = 100 * (estimate.precision - correct[kept] / kept) if estimate.precision else None
    return Outcome(100 * kept / len(x), f1.max(), f1.max() - f1[kept], misjudged)


def cells(texts: Embedded, flags: argparse.Namespace, mode: str) -> dict[str, str]:
    """One text and encoder, at each share of translations."""
    written = [outcome(texts.case(0, seed), flags, mode).written for seed in range(DRAWS)]
    row = {"None: written (worst)": f"{statistics.fmean(written):.1f} ({max(written):.1f})"}
    errors = []
    for share in SHARES:
        draws = [outcome(texts.case(share, seed), flags, mode) for seed in range(DRAWS)]
        shortfall = statistics.fmean(each.shortfall for each in draws)
        row[f"{share:.0%}: shortfall (best F1)"] = f"{shortfall:.1f} ({statistics.fmean(e.best_f1 for e in draws):.0f})"
        errors += [abs(each.misjudged) for each in draws if share >= 0.1 and each.misjudged is not None]
    return row | {"Precision's error": f"{statistics.fmean(errors):.1f}"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("cache", type=Path)
    parser.add_argument("--encoders", nargs="+", default=ENCODERS)
    parser.add_argument("--modes", nargs="+", default=["mine", "filter"])
    parser.add_argument("--margin", default="ratio")
    parser.add_argument("--retrieval", default="max")
    parser.add_argument("-k", type=int, default=4)
    flags = parser.parse_args()
    by_encoder = {Path(name).name: embedded(flags.data, name, flags.cache) for name in flags.encoders}
    for mode in flags.modes:
        rows = [
            {"Encoder": encoder, "Text": name, **cells(texts, flags, mode)}
            for encoder, by_name in by_encoder.items()
            for name, texts in by_name.items()
        ]
        print(Table.from_dicts(f"--mode {mode}, in per cent", rows).markdown())


if __name__ == "__main__":
    main()
