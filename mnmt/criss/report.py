"""The tables and the plot of all rounds."""

import collections
import importlib.util
import math
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mnmt.criss.record import Mined, Record, RoundSettings
from mnmt.support import storage
from mnmt.support.tables import Table
from mnmt.support.terminal import console

TABLE = "report.md"
PLOT = "report.png"
_SPLITS = {"valid": "validation", "test": "test"}
_METRICS = {"retrieval": "Retrieval accuracy in per cent", "bleu": "BLEU"}
_COLUMNS = 3  # of the plot's panels
_Series = dict[int, dict[str, float]]  # by round, then by direction or language pair


def write_report(out: Path, records: Sequence[Record]) -> str:
    """`records` starts with round 0. Gives the tables, as Markdown."""
    text = "\n".join(table.markdown() for table in _tables(records))
    with storage.replacing(out / TABLE) as partial:
        partial.write_text(f"# CRISS\n\n{text}\n![The same, with the scores' histograms]({PLOT})\n", encoding="utf-8")
    if importlib.util.find_spec("matplotlib"):
        _draw(out / PLOT, records)
    else:
        console.print(f'warning: {PLOT} needs the "plots" extra. Install it, and the same command draws it.')
    return text


def _tables(records: Sequence[Record]) -> list[Table]:
    tables = []
    mining = [
        _mining_row(number, pair, mined)
        for number, record in enumerate(records)
        for pair, mined in (record.mined or {}).items()
    ]
    if mining:
        tables.append(Table.from_dicts(_mining_title(records), mining))
    for split, name in _SPLITS.items():
        for metric, title in _METRICS.items():
            rows = [_score_row(number, values) for number, values in _series(records, split, metric).items()]
            if rows:
                tables.append(Table.from_dicts(f"{title}, on the {name} sets", rows))
    return tables


def _mining_title(records: Sequence[Record]) -> str:
    usual = "the model of the round before"
    others = collections.defaultdict(list)  # the rounds that mined with something else, by what that was
    for number, record in enumerate(records):
        if record.mined and (miner := RoundSettings(**record.settings).miner(usual)) != usual:
            others[miner].append(str(number))
    notes = [f"round {', '.join(numbers)}: with {miner}" for miner, numbers in others.items()]
    if sum(map(len, others.values())) == len(records) - 1:
        return f"Pairs mined ({'; '.join(notes)})"
    return f"Pairs mined, with {usual}" + (f" ({'; '.join(notes)})" if notes else "")


def _mining_row(number: int, pair: str, mined: Mined) -> dict[str, str]:
    row = {"Round": str(number), "Languages": pair, "Pairs": f"{mined.pairs:,}", "Lowest score": f"{mined.lowest:.3f}"}
    for heading, value in (("Precision", mined.precision), ("Recall", mined.recall), ("F1", mined.f1)):
        if value is not None:
            row[heading] = f"{value:.1f}"
    return row


def _score_row(number: int, values: dict[str, float]) -> dict[str, str]:
    row = {"Model": f"round {number}" if number > 0 else "start"}
    for direction, value in sorted(values.items()):
        row[direction.replace("-", "→")] = f"{value:.1f}"
    row["Mean"] = f"{statistics.fmean(values.values()):.1f}"
    return row


def _series(records: Sequence[Record], split: str, metric: str) -> _Series:
    return {
        number: getattr(record.scores[split], metric)
        for number, record in enumerate(records)
        if record.scores and split in record.scores
    }


def _draw(path: Path, records: Sequence[Record]) -> None:
    """A panel of histograms for each language pair, then a panel for each metric."""
    from matplotlib.figure import Figure

    mined = {number: record.mined for number, record in enumerate(records) if record.mined}
    pairs = list(dict.fromkeys(pair for by_pair in mined.values() for pair in by_pair))
    curves = _curves(records, mined)
    rows = max(1, math.ceil((len(curves) + len(pairs)) / _COLUMNS))
    figure = Figure(figsize=(12, 3.4 * rows), layout="constrained")
    for place, pair in enumerate(pairs, 1):
        _draw_histograms(figure.add_subplot(rows, _COLUMNS, place), pair, mined)
    for place, (title, series) in enumerate(curves.items(), len(pairs) + 1):
        _draw_curves(figure.add_subplot(rows, _COLUMNS, place), title, series)
    with storage.replacing(path) as partial:
        figure.savefig(partial, dpi=80)


def _curves(records: Sequence[Record], mined: dict[int, dict[str, Mined]]) -> dict[str, _Series]:
    """The metrics that have any values, by their panels' titles."""
    counts: _Series = {}
    f1: _Series = {}
    for number, by_pair in mined.items():
        counts[number] = {pair: float(found.pairs) for pair, found in by_pair.items()}
        f1[number] = {pair: found.f1 for pair, found in by_pair.items() if found.f1 is not None}
    split = "test" if _series(records, "test", "bleu") else "valid"
    curves = {
        "Pairs mined": counts,
        "Mining F1": f1,
        f"Retrieval accuracy, % ({_SPLITS[split]})": _series(records, split, "retrieval"),
        f"BLEU ({_SPLITS[split]})": _series(records, split, "bleu"),
    }
    return {title: series for title, series in curves.items() if any(series.values())}


def _draw_histograms(axes: Any, pair: str, mined: dict[int, dict[str, Mined]]) -> None:
    for number, by_pair in mined.items():
        if found := by_pair.get(pair):
            steps = axes.stairs(found.histogram.counts, found.histogram.edges, label=f"round {number}")
            axes.axvline(found.lowest, color=steps.get_edgecolor(), linestyle=":")
    axes.set(title=f"{pair} candidates (dotted: the last one kept)", xlabel="margin score")
    axes.legend(frameon=False)


def _draw_curves(axes: Any, title: str, series: _Series) -> None:
    names = sorted({name for values in series.values() for name in values})
    for name in names:
        points = {number: values[name] for number, values in series.items() if name in values}
        axes.plot(list(points), list(points.values()), marker="o", label=name)
    axes.set(title=title, xlabel="round", xticks=list(series), ylim=(0, None))
    if len(names) <= 10:  # there are no more colours
        axes.legend(frameon=False, ncols=2)
