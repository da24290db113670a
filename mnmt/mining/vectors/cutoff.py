"""The threshold that a mined pair's score must pass."""

import math
import numbers

from torch import Tensor

from mnmt.support.errors import MnmtError


def check_threshold(threshold: object) -> None:
    """Raises unless `threshold` is None, "auto" or one real number, which may be in a tensor and may not be NaN."""
    if isinstance(threshold, Tensor) and threshold.numel() == 1:
        threshold = threshold.item()
    is_auto = isinstance(threshold, str) and threshold == "auto"
    is_number = isinstance(threshold, numbers.Real) and not math.isnan(threshold)
    if not (threshold is None or is_auto or is_number):
        raise MnmtError(f'threshold must be a number or "auto", got {threshold!r}')


def are_above(scores: Tensor, threshold: float | None) -> Tensor:
    """Which of the float32 `scores` are above `threshold`, which is not rounded. All but NaN are above None."""
    if threshold is None:
        return ~scores.isnan()
    return scores.double() > float(threshold)
