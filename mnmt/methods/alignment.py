"""SR Alignment (Arivazhagan et al., 2019): 1 − cos(x̄, ȳ), of the max-pooled encodings of a pair's two sentences."""

from collections.abc import Mapping

import torch
import torch.nn.functional as F

from mnmt.methods._sentences import lengths, max_pooled, weighed_like_tokens
from mnmt.training.examples import Example
from mnmt.training.method import Method
from mnmt.training.passes import OutputLayer, Pass, Result, States


class Alignment(Method):
    """The gradient reaches both sentences."""

    chosen_by = "terms"

    def passes(self) -> dict[str, Pass]:
        return {"copy": Pass(read=Example.as_copy, decodes=False)}

    def loss(self, states: Mapping[str, States], output: OutputLayer) -> Result:
        translation = states["translation"]
        cosines = F.cosine_similarity(max_pooled(translation), max_pooled(states["copy"]))  # [most_sentences]
        distances = torch.where(lengths(translation) > 0, 1 - cosines, 0)
        return Result(weighed_like_tokens(distances.sum(), translation))


METHOD = Alignment
