"""The CrossConST paper's picture: sentence embeddings after t-SNE, as density contours, one colour a language."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mnmt.mining.embedding.encoders import Embeddings
from mnmt.support import storage
from mnmt.support.errors import MnmtError, import_extra

_MOST_POINTS = 6000  # in a panel; t-SNE takes about a minute for these
_FEWEST_LINES = 5
_SHARES = (0.9, 0.6, 0.3)  # of a language's sentences, inside each contour


def check_can_draw(path: Path, lines: int) -> None:
    """Refuse, before anything is embedded, a picture that `draw` could not make."""
    import_extra("sklearn", "plots")
    import_extra("matplotlib", "plots")
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise MnmtError(f"the picture's name must end in .png, .svg or .pdf, got {path}")
    if lines < _FEWEST_LINES:
        raise MnmtError(f"a picture needs {_FEWEST_LINES} or more lines, and the set has {lines}")


def draw(path: Path, panels: Mapping[str, Mapping[str, Embeddings]]) -> None:
    """`panels` has each model's title, and its embeddings of the same sentences in each language."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(4.6 * len(panels) + 0.8, 4.6), layout="constrained")
    row_of_axes = figure.subplots(1, len(panels), squeeze=False)[0]
    for axes, (title, embeddings) in zip(row_of_axes, panels.items(), strict=True):
        _contours(axes, embeddings)
        axes.set_title(title, parse_math=False)
        axes.set(xticks=[], yticks=[])
    handles, labels = figure.axes[0].get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside right center", frameon=False)
    with storage.replacing(path) as partial:
        figure.savefig(partial, dpi=100)


def _contours(axes: Any, embeddings: Mapping[str, Embeddings]) -> None:
    from matplotlib import colormaps
    from sklearn.neighbors import KernelDensity

    points = _project(embeddings)
    spread = float(points.std())
    grid = _grid_around(points, margin=0.6 * spread)
    colours = colormaps["tab10"] if len(embeddings) <= 10 else colormaps["turbo"].resampled(len(embeddings))
    points_by_language = np.split(points, len(embeddings))
    for i, (language, own) in enumerate(zip(embeddings, points_by_language, strict=True)):
        density = KernelDensity(bandwidth=0.2 * spread).fit(own)
        levels = np.unique(np.quantile(density.score_samples(own), [1 - share for share in _SHARES]))
        heights = density.score_samples(grid.reshape(-1, 2)).reshape(grid.shape[:2])
        axes.contour(
            grid[..., 0], grid[..., 1], heights, levels, colors=[colours(i)], linestyles="solid", linewidths=1.3
        )
        axes.plot([], [], color=colours(i), label=language)  # draws nothing but the legend's entry


def _project(embeddings: Mapping[str, Embeddings]) -> NDArray[Any]:
    """[languages × lines, 2]: the first lines of one language after another, in one t-SNE plane."""
    from sklearn.manifold import TSNE

    lines = max(_FEWEST_LINES, _MOST_POINTS // len(embeddings))
    rows = np.concatenate([each[:lines] for each in embeddings.values()])
    perplexity = min(30, (len(rows) - 1) / 3)
    return TSNE(perplexity=perplexity, metric="cosine", random_state=0).fit_transform(rows)


def _grid_around(points: NDArray[Any], margin: float) -> NDArray[Any]:
    """[90, 90, 2]: evenly spaced places that cover `points` and a margin around them."""
    xs, ys = np.linspace(points.min(0) - margin, points.max(0) + margin, 90).T
    return np.stack(np.meshgrid(xs, ys), -1)
