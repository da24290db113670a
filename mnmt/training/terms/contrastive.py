"""mRASP2's term (Pan et al., 2021): −log softmax over the batch's targets of cos(x̄, ȳ) / τ, at the source's own."""

from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

from mnmt.losses import linear_cross_entropy
from mnmt.training.objectives._base import IGNORED, OutputLayer, States
from mnmt.training.terms._base import Term
from mnmt.training.terms._sentences import lengths, mean_pooled, weighed_like_tokens


class Contrastive(Term):
    """The encodings are mean-pooled, and the negatives are the other targets of the same micro-batch."""

    def __call__(self, states: Mapping[str, States], output: OutputLayer) -> Tensor:
        translation = states["translation"]
        sources = F.normalize(mean_pooled(translation))  # [most_sentences, width]
        targets = F.normalize(mean_pooled(states["copy"]))
        is_empty = lengths(translation) == 0

        # It is a cross-entropy whose classes are the targets. An empty sentence is neither a row nor a class.
        own = torch.arange(len(sources), device=sources.device).masked_fill(is_empty, IGNORED)
        bias = sources.new_zeros(len(targets)).masked_fill(is_empty, -torch.inf)
        options = {**output.options, "bias": bias, "label_smoothing": 0.0}
        total, _ = linear_cross_entropy(sources / self.stage.contrastive_temperature, targets, own, **options)
        return weighed_like_tokens(total, translation)


TERM = Contrastive
