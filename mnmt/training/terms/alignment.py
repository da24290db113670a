"""SR Alignment (Arivazhagan et al., 2019): 1 − cos(x̄, ȳ), of the max-pooled encodings of a pair's two sentences."""

from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

from mnmt.training.objectives._base import OutputLayer, States
from mnmt.training.terms._base import Term
from mnmt.training.terms._sentences import lengths, max_pooled, weighed_like_tokens


class Alignment(Term):
    """The gradient reaches both sentences."""

    def __call__(self, states: Mapping[str, States], output: OutputLayer) -> Tensor:
        translation = states["translation"]
        cosines = F.cosine_similarity(max_pooled(translation), max_pooled(states["copy"]))  # [most_sentences]
        distances = torch.where(lengths(translation) > 0, 1 - cosines, 0)
        return weighed_like_tokens(distances.sum(), translation)


TERM = Alignment
