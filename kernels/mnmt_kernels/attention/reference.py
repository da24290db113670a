"""What every backend takes, and the formula in plain torch: softmax(q·kᵀ / √size)·v within each sentence.

A row that is in no sentence is *filler*. It must be finite. Its result and its gradient are 0.
"""

from typing import NamedTuple

import torch
from torch import Tensor


class Sentences(NamedTuple):
    """Where the sentences of a matrix lie. Both tensors are contiguous int64."""

    spans: Tensor  # [sentences, 2]: the first row and how many, in ascending order. A sentence may be empty
    owners: Tensor  # [rows]: each row's sentence, or -1 for filler


class Parts(NamedTuple):
    """Each is [rows, heads·size], with adjacent columns. The same tuple holds their gradients."""

    q: Tensor
    k: Tensor
    v: Tensor

    @classmethod
    def of(cls, first: Tensor, second: Tensor | None) -> "Parts":
        """From queries and [keys | values]; or, with no second tensor, from [queries | keys | values]."""
        return cls(*first.chunk(3, 1)) if second is None else cls(first, *second.chunk(2, 1))


class Problem(NamedTuple):
    """Sentence i of the queries attends to sentence i of the keys. The two are empty or not together."""

    parts: Parts
    queries: Sentences
    keys: Sentences
    heads: int
    causal: bool  # the queries and the keys are then the same rows


def attend(problem: Problem) -> Tensor:
    """It scores every query against every key, so it is for checking the kernels, on small inputs."""
    q, k, v = (x.unflatten(1, (problem.heads, -1)).transpose(0, 1) for x in problem.parts)
    is_real = problem.queries.owners[:, None] >= 0
    visible = problem.queries.owners[:, None] == problem.keys.owners
    if problem.causal:
        visible = visible.tril()
    scores = (q @ k.mT / q.shape[-1] ** 0.5).masked_fill(is_real & ~visible, -torch.inf)
    return (scores.softmax(-1) @ v).transpose(0, 1).flatten(1) * is_real
