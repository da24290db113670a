"""Dropout that is cheap on a CPU too.

There, torch's own takes a random number for each element, on one thread, which is a tenth of a small model's update.
Here each 64-bit number of a quicker generator serves four elements, so the rate is rounded to a multiple of 2⁻¹⁶.
"""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor


def dropout(x: Tensor, rate: float, plus: Tensor | None = None) -> Tensor:
    """Of x, to which `plus` is then added."""
    if not rate or not x.is_cpu:
        x = F.dropout(x, rate) if rate else x
        return x if plus is None else plus + x
    dropped = min(round(rate * 2**16), 2**16 - 1)
    bits = np.random.SFC64(int(torch.randint(2**62, ()))).random_raw(-(-x.numel() // 4))  # so torch's seed decides
    kept = torch.from_numpy((bits.view(np.uint16)[: x.numel()] >= dropped).view(np.uint8))
    x, scale = x * kept.view(x.shape).to(x.dtype), 2**16 / (2**16 - dropped)
    return x * scale if plus is None else torch.add(plus, x, alpha=scale)
