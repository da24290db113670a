"""Draws a run's validation figures from its logs: python recipes/plot_training.py RUN picture.png [FIGURE ...]

Each figure is a name in log.jsonl, such as loss or chrf/en-de, and gets a panel with a curve for each stage. A stage's
curve begins at the update of the model that it started from. This needs the "plots" extra.
"""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mnmt import MnmtError
from mnmt.support import storage
from mnmt.support.errors import import_extra
from mnmt.training import journal
from mnmt.training.chosen import Methods
from mnmt.training.folder import RunFolder
from mnmt.training.stage import Stage
from mnmt.training.stage_folder import StageFolder

#: Drawn unless others are named. A run that has logged neither gets its loss.
TITLES = {"bleu/supervised": "BLEU in the supervised directions", "bleu/zero_shot": "BLEU in the zero-shot directions"}

Curves = dict[str, dict[int, float]]  # each figure's values, by update


def read_curves(stage_folder: Path) -> Curves:
    """Every figure of a stage's validations."""
    curves: Curves = {}
    for entry in journal.read(stage_folder):
        update = entry.pop("update")
        if entry.pop("split") == "valid":
            for name, value in entry.items():
                curves.setdefault(name, {})[update] = value
    return curves


def earlier_updates(run: Path, stage: Stage) -> int:
    """How many updates the stage's first weights had behind them. A stage that lost its checkpoint counts none."""
    parent = StageFolder(run / stage.start_from).header() if stage.start_from else None
    if parent is None:
        return 0
    return earlier_updates(run, parent.stage) + parent.progress.best_update


def choose_figures(logged: set[str], asked: Sequence[str], run: Path) -> Sequence[str]:
    """The figures that were asked for, or else the usual ones of those that were logged."""
    if not logged:
        raise MnmtError(f"no stage of {run} has been validated yet")
    if unknown := [name for name in asked if name not in logged]:
        raise MnmtError(f"no stage of {run} has logged {unknown[0]}; there are {', '.join(sorted(logged))}")
    return asked or [name for name in TITLES if name in logged] or ["loss"]


def draw(run: Path, asked: Sequence[str] = ()) -> Any:
    """A matplotlib Figure. Panels that all show one metric share their scale."""
    stages = RunFolder(run).recipe().stages
    logs = {name: read_curves(run / name) for name in stages}
    figures = choose_figures({figure for curves in logs.values() for figure in curves}, asked, run)
    metrics = {figure.partition("/")[0] for figure in figures}

    picture = import_extra("matplotlib.figure", "plots").Figure(figsize=(4.5 * len(figures), 3.6), layout="constrained")
    (panels,) = picture.subplots(1, len(figures), sharey=len(metrics) == 1, squeeze=False)
    for axes, figure in zip(panels, figures, strict=True):
        for number, (name, stage) in enumerate(stages.items()):
            if curve := logs[name].get(figure):
                start = earlier_updates(run, stage)
                updates = [start + update for update in curve]
                label = f"{name} ({Methods(stage).described()})"
                axes.plot(updates, curve.values(), marker=".", color=f"C{number}", label=label)
        axes.set(title=TITLES.get(figure, figure), xlabel="update")
        axes.grid(alpha=0.3)
        axes.legend()
    panels[0].set_ylabel("on the validation set")
    return picture


def plot(run: Path, path: Path, asked: Sequence[str]) -> None:
    """Writes the picture, whole or not at all."""
    storage.check_output_file(path)
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise MnmtError(f"{path} must end in .png, .svg or .pdf")
    with storage.replacing(path) as partial:
        draw(run, asked).savefig(partial, dpi=110)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("picture", type=Path)
    parser.add_argument("figures", nargs="*", metavar="figure")
    arguments = parser.parse_args()
    try:
        plot(arguments.run, arguments.picture, arguments.figures)
    except MnmtError as error:
        sys.exit(f"error: {error}")
