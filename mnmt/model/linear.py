"""Linear layers that infer through oneDNN on AVX-512 CPUs.

torch gives float32 products to MKL, which takes over twice as long as oneDNN on AMD's Zen 5. The operator is the one
that `torch.compile` uses, and it applies the activation while the result is in the cache.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_HAS_FAST_PATH = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
_MIN_MULTIPLIES = 1 << 22  # below this, the call costs as much as it saves
_ACTIVATIONS = {"none": lambda x: x, "relu": torch.relu_, "gelu": F.gelu}


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, activation: str = "none") -> Tensor:
    """`F.linear` of [rows, inputs], and then "relu" or "gelu"."""
    if (
        _HAS_FAST_PATH
        and x.is_cpu
        and x.dtype == torch.float32
        and not (torch.is_grad_enabled() or torch.is_autocast_enabled("cpu"))
        and len(x) * weight.numel() >= _MIN_MULTIPLIES
    ):
        # oneDNN takes milliseconds to compile each shape, and a batch shrinks as its sentences end. So the rows are
        # rounded up to one of eight sizes between powers of two.
        spare = -len(x) % (1 << max(0, len(x).bit_length() - 4))
        rows, form = F.pad(x, (0, 0, 0, spare)) if spare else x, "none" if activation == "gelu" else ""  # the exact one
        return torch.ops.mkldnn._linear_pointwise(rows, weight, bias, activation, [], form)[: len(x)]
    return _ACTIVATIONS[activation](F.linear(x, weight, bias))


class Linear(nn.Linear):
    def forward(self, input: Tensor, activation: str = "none") -> Tensor:
        return linear(input, self.weight, self.bias, activation)
