"""Dropout that is cheap on a CPU too."""

import torch
import torch.nn.functional as F
from torch import Tensor


def dropout(x: Tensor, rate: float) -> Tensor:
    """On a CPU, torch's own takes a random number for each element, on one thread, which is a tenth of a small
    model's update. Here each 64-bit number serves four elements, so the rate is rounded to a multiple of 2⁻¹⁶."""
    if not rate or x.device.type != "cpu":
        return F.dropout(x, rate, training=rate > 0)
    dropped = min(round(rate * 2**16), 2**16 - 1)
    bits = torch.empty(-(-x.numel() // 4), dtype=torch.int64).random_(-(2**63), None)
    noise = bits.view(torch.int16)[: x.numel()].view(x.shape).float().ge_(dropped - 2**15)
    return x * noise.mul_(2**16 / (2**16 - dropped))
