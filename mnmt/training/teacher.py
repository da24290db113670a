"""The model that a stage distils, ready to compute."""

import dataclasses
from pathlib import Path
from typing import get_args

import torch
from torch import Tensor

from mnmt.model.folder import Model
from mnmt.model.transformer import Transformer
from mnmt.training.stage import Part
from mnmt.training.weights import Weights


@dataclasses.dataclass(frozen=True)
class Teacher:
    """It has no dropout and gets no gradient. Only the weights that compute are kept, in the stage's precision."""

    network: Transformer
    output_weight: Tensor  # [vocabulary, width]

    @classmethod
    def load(cls, folder: Path, *, max_length: int, device: torch.device, dtype: torch.dtype) -> "Teacher":
        """`max_length` is the student's."""
        stored = Model.load(folder)
        settings = stored.card.model.model_copy(update={"dropout": 0.0})
        network = Transformer(settings, len(stored.vocabulary), max_length)
        network.load_state_dict(stored.network.state_dict(), assign=True)
        weights = Weights(network, dtype, frozen=get_args(Part))
        network = weights.network.to(device)
        output_weight = network.embedding.weight if dtype == torch.float32 else weights.output_weight.to(device)
        return cls(network, output_weight)
