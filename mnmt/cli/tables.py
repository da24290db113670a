"""The small tables that the demo and the mining commands print."""

from collections.abc import Mapping

from mnmt.evaluation.layout import TITLES, written
from mnmt.evaluation.scores import METRICS, Scores
from mnmt.mining.bitext.gold import Quality
from mnmt.support.tables import Table


def print_averages(rows: dict[str, tuple[Scores, bool]]) -> None:
    """Each row averages the supervised directions of its scores, or the zero-shot ones."""
    cells = [
        [name, *(written(scores.average(metric, supervised=supervised)) for metric in METRICS)]
        for name, (scores, supervised) in rows.items()
    ]
    print(Table("", ["Average", *TITLES.values()], cells).text())


def print_accuracies(title: str, accuracies: Mapping[tuple[str, str], float]) -> None:
    """A matrix, with a row for each source language and a column for each target language."""
    languages = sorted({source for source, _ in accuracies})
    rows = [[source, *(written(accuracies.get((source, target))) for target in languages)] for source in languages]
    print(Table(title, ["from \\ to", *languages], rows).text())


def print_quality(used: Quality, best: Quality) -> None:
    """Mined pairs against the gold ones, at the threshold that was used and at the best one."""
    rows = []
    for name, quality in (("as written", used), ("best F1", best)):
        threshold = "none" if quality.threshold is None else f"{quality.threshold:.9g}"
        shares = (quality.precision, quality.recall, quality.f1)
        rows.append([name, threshold, str(quality.pairs), *(f"{100 * share:.2f}" for share in shares)])
    print(Table("", ["", "Threshold", "Pairs", "Precision", "Recall", "F1"], rows).text())
