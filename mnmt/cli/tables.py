"""Scores as tables, on standard output."""

from collections.abc import Mapping

from rich import box
from rich.console import Console
from rich.table import Table

from mnmt.bitext.gold import Quality
from mnmt.evaluation.scores import METRICS, Scores

TITLES = {"bleu": "BLEU", "chrf": "chrF", "wrong_language": "Wrong language, %"}


def print_scores(scores: Scores) -> None:
    sources, targets = (sorted({getattr(score, side) for score in scores.directions}) for side in ("source", "target"))
    by_direction = {(score.source, score.target): score for score in scores.directions}
    console = _console(12 + 9 * len(targets))
    for metric in METRICS:
        table = _table("from \\ to", *targets)
        for source in sources:
            row = (by_direction.get((source, target)) for target in targets)
            table.add_row(source, *(_figure(getattr(s, metric)) + " *"[not s.supervised] if s else "" for s in row))
        console.print(TITLES[metric], table)
    console.print(f"* zero-shot{f', through {scores.pivot}' if scores.pivot else ''}\n")
    print_averages({"supervised": (scores, True), "zero-shot": (scores, False)})
    console.print(f"beam {scores.decoding.beam}, length penalty {scores.decoding.length_penalty}")
    for metric in ("bleu", "chrf"):
        users: dict[str, set[str]] = {}
        for score in scores.directions:
            users.setdefault(getattr(score, f"{metric}_signature"), set()).add(score.target)
        for signature, languages in users.items():
            console.print(f"{TITLES[metric]} into {', '.join(sorted(languages))}: {signature}", soft_wrap=True)


def print_averages(rows: dict[str, tuple[Scores, bool]]) -> None:
    """Each row averages the supervised directions of its scores, or the zero-shot ones."""
    table = _table("Average", *TITLES.values())
    for name, (scores, supervised) in rows.items():
        table.add_row(name, *(_figure(scores.average(metric, supervised=supervised)) for metric in METRICS))
    _console(80).print(table)


def print_accuracies(title: str, accuracies: Mapping[tuple[str, str], float]) -> None:
    languages = sorted({source for source, _ in accuracies})
    table = _table("from \\ to", *languages)
    for source in languages:
        table.add_row(source, *(_figure(accuracies.get((source, target))) for target in languages))
    console = _console(12 + (len(languages) + 1) * (3 + max(6, *map(len, languages))))
    console.print(title, soft_wrap=True)
    console.print(table)


def print_quality(used: Quality, best: Quality) -> None:
    table = _table("", "Threshold", "Pairs", "Precision", "Recall", "F1")
    for name, each in (("as written", used), ("best F1", best)):
        threshold = "none" if each.threshold is None else f"{each.threshold:.9g}"
        table.add_row(
            name, threshold, str(each.pairs), *(f"{100 * x:.2f}" for x in (each.precision, each.recall, each.f1))
        )
    _console(80).print(table)


def _console(width: int) -> Console:
    return Console(markup=False, highlight=False, emoji=False, width=max(width, 80))  # never cut a figure to fit


def _table(corner: str, *columns: str) -> Table:
    table = Table(corner, box=box.SIMPLE_HEAD)
    for column in columns:
        table.add_column(column, justify="right")
    return table


def _figure(value: float | None) -> str:
    return "-" if value is None else f"{value:.1f}"
