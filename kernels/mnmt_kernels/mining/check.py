"""The CUDA kernels against the reference, on the card that is about to use them."""

from collections.abc import Callable, Iterator
from types import ModuleType

import torch
from torch import Tensor

from mnmt_kernels.checks import CPU, Draws, compare
from mnmt_kernels.mining import reference
from mnmt_kernels.mining.keys import NO_KEY, Side, indices_of, scores_of

_K = 3
_DIM = 64
_CLUSTERS = 40
_SCRATCH = 100_000  # so little that both searches take several tiles, whose last rows are padding
_TOLERANCE = 1e-6

_Search = Callable[[Side, Side, int], Iterator[float]]


def check_mining(gpu: ModuleType, device: torch.device) -> None:
    """Checks each kernel of `gpu`, which is mnmt_kernels.mining.gpu."""
    # Float16 cannot order the rows of a cluster. So a search is right only if its bounds hold and it rescores.
    draw = Draws(torch.float32)
    clusters = draw(_CLUSTERS, _DIM) + 0.3
    x = _unit(clusters[torch.arange(250, device=CPU) % _CLUSTERS] + draw(250, _DIM, scale=0.01))
    y = _unit(clusters[torch.arange(290, device=CPU) % _CLUSTERS] + draw(290, _DIM, scale=0.01))
    x_best, y_best = _nearest(reference.search, x, y)
    wanted = [scores_of(x_best), scores_of(y_best)]

    searches = {"float32": gpu.search_in_float32}
    if gpu.gpu_card.has_half_products(device):
        searches["float16"] = gpu.search_in_float16
    for tiles, search in searches.items():
        of_x, of_y = _nearest(search, x.to(device), y.to(device))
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


def _nearest(search: _Search, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """Each side's keys, on the CPU."""
    x_side = Side(x, best=x.new_full((len(x), _K), NO_KEY, dtype=torch.int64), first=0)
    y_side = Side(y, best=y.new_full((len(y), _K), NO_KEY, dtype=torch.int64), first=0)
    for _ in search(x_side, y_side, _SCRATCH):
        pass
    return x_side.best.cpu(), y_side.best.cpu()
