"""From pairs to a loss: the one or two passes, as a single batch, into the fused linear loss."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from mnmt import losses
from mnmt.data.batching import Selection
from mnmt.data.noise import NoiseSettings, add_noise
from mnmt.data.prepared import Stream, TextStream
from mnmt.data.vocabulary import EOS
from mnmt.model.folder import Model
from mnmt.model.packing import Packed
from mnmt.model.tags import Scheme, decoder_prefix, tagged_source
from mnmt.model.transformer import Transformer
from mnmt.training.recipe import Stage

Example = tuple[int, int, Any, Any]  # the source language's tag, the target's, x, y


@dataclasses.dataclass(frozen=True)
class Batch:
    source: Packed  # x, tagged; for two passes, the second's sources follow
    previous: Packed  # the decoder's prefix and y, once for each pass
    target: Tensor  # `y </s>`, end to end, once
    predicting: Tensor | None  # the states that have a target, unless all do: a tag is given, and never predicted


def read_examples(
    streams: Sequence[Stream], selection: Selection, model: Model, noise: NoiseSettings, seed: int
) -> tuple[list[Example], bool]:
    """And whether they are monolingual, in which case their sources are noised."""
    owners, tag = [streams[i] for i in selection.streams.tolist()], model.vocabulary.tag
    pairs = [stream.pair(i) for stream, i in zip(owners, selection.pairs.tolist(), strict=True)]
    if denoises := isinstance(owners[0], TextStream):
        noised = add_noise([y for _, y in pairs], noise, model.vocabulary, np.random.default_rng(seed))
        pairs = [(x[: model.card.max_length], y) for x, (_, y) in zip(noised, pairs, strict=True)]
    return [(tag(s.source), tag(s.target), x, y) for s, (x, y) in zip(owners, pairs, strict=True)], denoises


def make_batch(examples: Sequence[Example], objective: str, scheme: Scheme, device: torch.device) -> Batch:
    sources = [tagged_source(scheme, x, source, to) for source, to, x, _ in examples]
    previous = [np.concatenate((decoder_prefix(scheme, to), y)) for _, to, _, y in examples]
    target = np.concatenate([part for *_, y in examples for part in (y, [EOS])], dtype=np.int64)
    if objective != "ce":
        copies = (tagged_source(scheme, y, to, to) for _, to, _, y in examples)
        sources += list(copies) if objective == "crossconst" else sources
        previous *= 2
    predicting = None
    if given := len(decoder_prefix(scheme, 0)) - 1:
        places = np.concatenate([np.arange(len(each)) for each in previous])
        predicting = torch.from_numpy(np.flatnonzero(places >= given)).to(device, non_blocking=True)
    on_device = torch.from_numpy(target).to(device, non_blocking=True)
    return Batch(Packed.of(sources, device), Packed.of(previous, device), on_device, predicting)


class Objective(nn.Module):
    """The network with its loss. DDP wraps this, since the loss uses the embedding."""

    def __init__(self, network: Transformer, stage: Stage) -> None:
        super().__init__()
        self.network, self.stage = network, stage

    def forward(self, batch: Batch, normalizer: float) -> tuple[Tensor, Tensor]:
        """The loss, and the sums [NLL, smoothed CE, KL, correct tokens, tokens]. A batch of one pass gets plain CE."""
        stage, weight = self.stage, self.network.embedding.weight
        states = self.network(batch.source, batch.previous)
        if batch.predicting is not None:
            states = states.index_select(0, batch.predicting)
        options: dict[str, Any] = {
            "bias": self.network.output_bias,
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
