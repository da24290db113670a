"""Sinusoidal positions, as Marian and as fairseq compute them."""

import math
from typing import Literal

import torch
from torch import Tensor

Sinusoids = Literal["marian", "fairseq"]
#: fairseq numbers a sentence's tokens from the one after its padding's id.
FAIRSEQ_FIRST_POSITION = 2


def sinusoids(length: int, width: int, kind: Sinusoids = "marian") -> Tensor:
    """[length, width], with sines in the first half of the width, and cosines in the second."""
    if kind == "marian":
        positions = torch.arange(length, dtype=torch.float64)
        rates = 10_000 ** (-torch.arange(0, width, 2, dtype=torch.float64) / width)
    else:
        # Its last rate is 1/10,000 itself. It works in float32, whose rounding the models were trained with.
        positions = torch.arange(length, dtype=torch.float32) + FAIRSEQ_FIRST_POSITION
        step = math.log(10_000) / max(width // 2 - 1, 1)
        rates = torch.exp(torch.arange(width // 2, dtype=torch.float32) * -step)
    angles = positions[:, None] * rates
    return torch.cat([angles.sin(), angles.cos()], 1).float()
