"""The options and limits that all of mining shares."""

import dataclasses
import numbers
import os
from collections.abc import Sequence

import torch
from typing_extensions import TypedDict

from mnmt.mining.vectors.limits import MAX_PROBES, MAX_ROWS, check_count
from mnmt.support.errors import MnmtError

DEFAULT_BUDGET = 1 << 30


@dataclasses.dataclass(frozen=True, kw_only=True)
class Approximate:
    """Lets a faiss IVF-PQ index propose the neighbours. Their cosines are exact, but some true ones are missed.

    Attributes:
        lists: the index's clusters. None takes twice the square root of its rows.
        probes: the clusters searched for each row.
        candidates: the rows that are proposed, and rescored, for each row. At least k are.
        code_bytes: the most that the index keeps of a row; a power of two.
    """

    lists: int | None = None
    probes: int = 64
    candidates: int = 32
    code_bytes: int = 128

    def __post_init__(self) -> None:
        if self.lists is not None:
            check_count("lists", self.lists, MAX_ROWS)
        for name in ("probes", "candidates", "code_bytes"):
            check_count(name, getattr(self, name), MAX_PROBES)
        if self.code_bytes & (self.code_bytes - 1):
            raise MnmtError(f"code_bytes must be a power of two, got {self.code_bytes}")


class SearchOptions(TypedDict, total=False):
    """The keyword arguments of `mine`, `score_pairs` and `two_way_top_k`."""

    device: str | torch.device
    memory_budget: int
    progress: bool
    resume: str | os.PathLike[str] | None
    distributed: bool
    approximate: Approximate | None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """`SearchOptions` with the defaults filled in, and checked."""

    device: str | torch.device = "auto"
    memory_budget: int = DEFAULT_BUDGET
    progress: bool = True
    resume: str | os.PathLike[str] | None = None
    distributed: bool = False
    approximate: Approximate | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.memory_budget, numbers.Integral) or self.memory_budget < 1:
            raise MnmtError(f"memory_budget must be a positive int, in bytes; got {self.memory_budget!r}")
        if not isinstance(self.approximate, Approximate | None):
            raise MnmtError(f"approximate must be None or an Approximate(), got {self.approximate!r}")
        if self.distributed and not torch.distributed.is_initialized():
            raise MnmtError("distributed=True needs torch.distributed.init_process_group() to have been called")


def check_choice(name: str, value: object, choices: Sequence[str]) -> None:
    """Raises unless the argument `name` is one of `choices`."""
    if value not in choices:
        raise MnmtError(f"{name} must be one of {', '.join(choices)}; got {value!r}")
