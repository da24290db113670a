"""mRASP2's term (Pan et al., 2021): −log softmax over the batch's targets of cos(x̄, ȳ) / τ, at the source's own."""

from collections.abc import Mapping

import torch
import torch.nn.functional as F
from pydantic import Field

from mnmt.losses import linear_cross_entropy
from mnmt.methods._sentences import lengths, mean_pooled, weighed_like_tokens
from mnmt.training.examples import Example
from mnmt.training.method import Method
from mnmt.training.passes import IGNORED, OutputLayer, Pass, Result, States
from mnmt.training.stage import Stage


class Contrastive(Method):
    """The encodings are mean-pooled, and the negatives are the other targets of the same micro-batch."""

    class Keys(Stage):
        contrastive_temperature: float = Field(default=0.1, ge=0.001)
        """τ of the `contrastive` term"""

    stage: Keys
    chosen_by = "terms"

    def passes(self) -> dict[str, Pass]:
        return {"copy": Pass(read=Example.as_copy, decodes=False)}

    def loss(self, states: Mapping[str, States], output: OutputLayer) -> Result:
        translation = states["translation"]
        sources = F.normalize(mean_pooled(translation))  # [most_sentences, width]
        targets = F.normalize(mean_pooled(states["copy"]))
        is_empty = lengths(translation) == 0

        # It is a cross-entropy whose classes are the targets. An empty sentence is neither a row nor a class.
        own = torch.arange(len(sources), device=sources.device).masked_fill(is_empty, IGNORED)
        bias = sources.new_zeros(len(targets)).masked_fill(is_empty, -torch.inf)
        options = {**output.options, "bias": bias, "label_smoothing": 0.0}
        total, _ = linear_cross_entropy(sources / self.stage.contrastive_temperature, targets, own, **options)
        return Result(weighed_like_tokens(total, translation))


METHOD = Contrastive
