"""Linear layers that infer through oneDNN on AVX-512 CPUs.

torch gives float32 products to MKL, which takes over twice as long as oneDNN on AMD's Zen 5.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_HAS_FAST_PATH = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
# Below either, converting to oneDNN's layout and back costs as much as it saves.
_MIN_INPUTS, _MIN_MULTIPLIES = 256, 1 << 23


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear` of [rows, inputs]."""
    if (
        _HAS_FAST_PATH
        and x.is_cpu
        and x.dtype == torch.float32
        and not (torch.is_grad_enabled() or torch.is_autocast_enabled("cpu"))
        and x.shape[1] >= _MIN_INPUTS
        and len(x) * weight.numel() >= _MIN_MULTIPLIES
    ):
        # oneDNN takes milliseconds to compile each shape, and a batch shrinks as its sentences end. So the rows are
        # rounded up to one of four sizes between powers of two.
        spare = -len(x) % (1 << max(0, len(x).bit_length() - 3))
        return F.linear(F.pad(x, (0, 0, 0, spare)).to_mkldnn(), weight, bias).to_dense()[: len(x)]
    return F.linear(x, weight, bias)


class Linear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)
