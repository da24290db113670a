"""From a pass's rows to its sentences. A batch has fewer than `most_sentences` or as many, and the rest are empty."""

import torch
from torch import Tensor

from mnmt.training.passes import IGNORED, States


def widened(rows: Tensor) -> Tensor:
    """In float32 at least, which sums over a sentence and the norms of its states need."""
    return rows.to(torch.promote_types(rows.dtype, torch.float32))


def slots(states: States) -> Tensor:
    """[source rows]: each row's sentence, with all the filler in a spare one at the end."""
    return torch.where(states.sentence < 0, states.most_sentences, states.sentence)


def sums(values: Tensor, states: States) -> Tensor:
    """[source rows, ...] → [most_sentences + 1, ...], of which the last is the filler's."""
    zeros = values.new_zeros(states.most_sentences + 1, *values.shape[1:])
    return zeros.index_add(0, slots(states), values)


def lengths(states: States) -> Tensor:
    """[most_sentences]: the source rows of each."""
    return sums(torch.ones_like(states.sentence), states)[:-1]


def mean_pooled(states: States) -> Tensor:
    """[most_sentences, width], with zeros for an empty sentence."""
    return sums(widened(states.encoder), states)[:-1] / lengths(states).clamp(min=1)[:, None]


def max_pooled(states: States) -> Tensor:
    """[most_sentences, width], with zeros for an empty sentence."""
    rows = widened(states.encoder)
    zeros = rows.new_zeros(states.most_sentences + 1, rows.shape[1])
    places = slots(states)[:, None].expand_as(rows)
    return zeros.scatter_reduce(0, places, rows, "amax", include_self=False)[:-1]


def weighed_like_tokens(total: Tensor, translation: States) -> Tensor:
    """A sum over the sentences, times their mean target length. It then weighs as much as a sum over the tokens."""
    tokens = (translation.target != IGNORED).sum()
    sentences = (lengths(translation) > 0).sum()
    return total * tokens / sentences
