"""From pairs to a loss: the one or two passes, as a single batch, into the fused linear loss."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from mnmt import losses
from mnmt.data.vocabulary import EOS
from mnmt.model.packing import Packed
from mnmt.model.transformer import Transformer
from mnmt.training.recipe import Stage

Example = tuple[int, Any, Any]  # the target language's tag, x, y


@dataclasses.dataclass(frozen=True)
class Batch:
    source: Packed  # `<tag> x </s>`; for two passes, the second's sources follow
    previous: Packed  # `</s> y`, once for each pass
    target: Tensor  # `y </s>`, end to end, once


def make_batch(examples: Sequence[Example], objective: str, device: torch.device) -> Batch:
    sources = [np.concatenate(([tag], x, [EOS])) for tag, x, _ in examples]
    previous = [np.concatenate(([EOS], y)) for _, _, y in examples]
    target = np.roll(np.concatenate(previous, dtype=np.int64), -1)  # each sentence's </s> is the next one's start
    if objective != "ce":
        sources += (
            [np.concatenate(([tag], y, [EOS])) for tag, _, y in examples] if objective == "crossconst" else sources
        )
        previous *= 2
    return Batch(
        Packed.of(sources, device), Packed.of(previous, device), torch.from_numpy(target).to(device, non_blocking=True)
    )


class Objective(nn.Module):
    """The network with its loss. DDP wraps this, since the loss uses the embedding."""

    def __init__(self, network: Transformer, stage: Stage) -> None:
        super().__init__()
        self.network, self.stage = network, stage

    def forward(self, batch: Batch, normalizer: float) -> tuple[Tensor, Tensor]:
        """The loss, and the sums [NLL, smoothed CE, KL, correct tokens, tokens]. A batch of one pass gets plain CE."""
        stage, weight = self.stage, self.network.embedding.weight
        states = self.network(batch.source, batch.previous)
        options: dict[str, Any] = {
            "label_smoothing": stage.label_smoothing,
            "smoothing": stage.smoothing,
            "ignore_index": None,  # there is no padding, so the loss need not wait for the host
            "normalizer": normalizer,
            "return_stats": True,
        }
        if len(states) == len(batch.target):
            loss, stats = losses.linear_cross_entropy(states, weight, batch.target, **options)
        else:
            function = losses.linear_rdrop_loss if stage.objective == "rdrop" else losses.linear_crossconst_loss
            options |= {"detach_paired": stage.stop_gradient} | ({} if stage.alpha is None else {"alpha": stage.alpha})
            first, second = states.chunk(2)
            loss, stats = function(first, second, weight, batch.target, **options)
        return loss, torch.stack([stats.nll, stats.ce, stats.kl, stats.correct.float(), stats.tokens.float()])
