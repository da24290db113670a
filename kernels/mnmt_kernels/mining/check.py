"""The CUDA kernels against the reference, on the card that is about to use them."""

from collections.abc import Callable, Iterator
from types import ModuleType
from typing import NamedTuple

import torch
from torch import Tensor

from mnmt_kernels.checks import CPU, Draws, compare
from mnmt_kernels.mining import reference
from mnmt_kernels.mining.keys import NO_KEY, Side, indices_of, scores_of

_K = 3
_CLUSTERS = 40
_TOLERANCE = 1e-6

_Search = Callable[[Side, Side, int], Iterator[float]]


class _Case(NamedTuple):
    rows: int
    columns: int
    dim: int
    scratch: int


_CASES = (
    _Case(rows=250, columns=290, dim=64, scratch=100_000),  # several tiles, whose last rows are padding
    _Case(rows=140, columns=600, dim=768, scratch=1 << 25),  # one tile of several blocks, at a real model's width
)


def check_mining(gpu: ModuleType, device: torch.device) -> None:
    """Checks each kernel of `gpu`, which is mnmt_kernels.mining.gpu."""
    for case in _CASES:
        _check_case(gpu, device, case)


def _check_case(gpu: ModuleType, device: torch.device, case: _Case) -> None:
    # Float16 cannot order the rows of a cluster. So a search is right only if its bounds hold and it rescores.
    draw = Draws(torch.float32)
    clusters = draw(_CLUSTERS, case.dim) + 0.3
    x, y = (
        _unit(clusters[torch.arange(count, device=CPU) % _CLUSTERS] + draw(count, case.dim, scale=0.01))
        for count in (case.rows, case.columns)
    )
    x_best, y_best = _nearest(reference.search, x, y, case.scratch)
    wanted = [scores_of(x_best), scores_of(y_best)]

    for tiles, search in {"float32": gpu.search_in_float32, "float16": gpu.search_in_float16}.items():
        of_x, of_y = _nearest(search, x.to(device), y.to(device), case.scratch)
        what = f"mining's search in {tiles} tiles"
        compare(what, [scores_of(of_x), scores_of(of_y)], wanted, _TOLERANCE)
        at_found = [reference.cosines(x, y, indices_of(of_x)), reference.cosines(y, x, indices_of(of_y))]
        compare(what, at_found, wanted, _TOLERANCE)

    cosines = gpu.cosines(x.to(device), y.to(device), indices_of(x_best).to(device))
    compare("mining's cosines", [cosines], wanted[:1], _TOLERANCE)
    arguments = (x_best, *(scores.mean(1) for scores in wanted))
    proposals = gpu.proposals("ratio", *(each.to(device) for each in arguments))
    right = reference.proposals("ratio", *arguments)
    compare("mining's margins", [scores_of(proposals)], [scores_of(right)], _TOLERANCE)


def _unit(rows: Tensor) -> Tensor:
    return (rows / rows.norm(dim=1, keepdim=True)).float()


def _nearest(search: _Search, x: Tensor, y: Tensor, scratch: int) -> tuple[Tensor, Tensor]:
    """Each side's keys, on the CPU."""
    x_side = Side(x, best=x.new_full((len(x), _K), NO_KEY, dtype=torch.int64), first=0)
    y_side = Side(y, best=y.new_full((len(y), _K), NO_KEY, dtype=torch.int64), first=0)
    for _ in search(x_side, y_side, scratch):
        pass
    return x_side.best.cpu(), y_side.best.cpu()
