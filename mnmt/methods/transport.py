"""The OT of Gu and Feng (2022): a lower bound on the cost of moving one sentence's encoder states onto the other's."""

from collections.abc import Mapping

import torch
from torch import Tensor

from mnmt.methods._sentences import slots, sums, weighed_like_tokens, widened
from mnmt.training.examples import Example
from mnmt.training.method import Method
from mnmt.training.passes import OutputLayer, Pass, Result, States

_ROWS = 1024  # whose distances to all of the other side are held at once


class Transport(Method):
    """Each state goes to the nearest of the other sentence. It is the mean of both ways, and the target's stay put."""

    chosen_by = "terms"

    def passes(self) -> dict[str, Pass]:
        return {"copy": Pass(read=Example.as_copy, gradient=False, decodes=False)}

    def loss(self, states: Mapping[str, States], output: OutputLayer) -> Result:
        translation = states["translation"]
        copy = states["copy"]
        x = widened(translation.encoder)
        y = widened(copy.encoder.detach())
        both_ways = _cost(x, translation, y, copy) + _cost(y, copy, x, translation)
        return Result(weighed_like_tokens(both_ways / 2, translation))


def _cost(moved: Tensor, moved_pass: States, goals: Tensor, goal_pass: States) -> Tensor:
    """Σ mass · L2 distance. A row's mass is its share of its sentence's norms, and has no gradient."""
    with torch.no_grad():
        norms = moved.norm(dim=1)  # [rows]
        sentence_norms = sums(norms, moved_pass).index_select(0, slots(moved_pass))
        masses = torch.where(moved_pass.sentence < 0, 0, norms / sentence_norms)
        nearest = _nearest(moved, moved_pass.sentence, goals, goal_pass.sentence)
    distances = (moved - goals.index_select(0, nearest)).norm(dim=1)
    return (masses * distances).sum()


def _nearest(moved: Tensor, moved_sentence: Tensor, goals: Tensor, goal_sentence: Tensor) -> Tensor:
    """[rows of moved]: the nearest goal in the same pair. Filler gets any, and is never the nearest of a token."""
    squared_norms = goals.square().sum(1)
    nearest = []
    for rows, sentences in zip(moved.split(_ROWS), moved_sentence.split(_ROWS), strict=True):
        squared = torch.addmm(squared_norms, rows, goals.T, alpha=-2)  # but for each row's own norm
        nearest.append(squared.masked_fill_(sentences[:, None] != goal_sentence, torch.inf).argmin(1))
    return torch.cat(nearest)


METHOD = Transport
