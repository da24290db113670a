"""The settings of drawing a translation at random."""

import dataclasses
from numbers import Integral

from mnmt.support.errors import MnmtError


@dataclasses.dataclass(frozen=True)
class Sampling:
    """Draws each piece at random, in place of searching for the best. The limits apply in this order.

    Attributes:
        seed: with a line's number, it decides that line's sample. Neither the batch nor torch's random state does.
        temperature: divides the logits. Below 1, likely pieces become likelier.
        top_k: draw only from this many of the likeliest pieces.
        top_p: draw only from the fewest pieces that have this share of the probability.
    """

    seed: int = 0
    temperature: float = 1.0
    top_k: int | None = None
    top_p: float = 1.0

    def __post_init__(self) -> None:
        if not isinstance(self.seed, Integral):
            raise MnmtError(f"seed must be a whole number, got {self.seed!r}")
        if not 0.001 <= self.temperature <= 1000:
            raise MnmtError(f"temperature must be from 0.001 to 1000, got {self.temperature}")
        if self.top_k is not None and not (isinstance(self.top_k, Integral) and self.top_k >= 1):
            raise MnmtError(f"top_k must be a whole number from 1, got {self.top_k!r}")
        if not 0 < self.top_p <= 1:
            raise MnmtError(f"top_p must be above 0 and at most 1, got {self.top_p}")
