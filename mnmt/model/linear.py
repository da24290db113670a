"""Linear layers, with float32 products on a CPU kept from MKL where something else is faster.

Inference on AVX-512 goes to oneDNN, by the operator that `torch.compile` uses, since MKL takes over twice as long on
AMD's Zen 5. The rest goes to mnmt's own kernel on AMD's chips.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mnmt_kernels import torch_private
from mnmt_kernels.matmul import op as matmul

_HAS_ONEDNN_AVX512 = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
_MIN_MULTIPLIES = 1 << 22  # below this, the call costs as much as it saves
_ACTIVATIONS = {"none": lambda x: x, "relu": torch.relu_, "gelu": F.gelu, "swish": F.silu}


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, activation: str = "none") -> Tensor:
    """`F.linear` of [rows, inputs], and then "relu", "gelu" or "swish"."""
    if _suits_onednn(x, weight):
        return _onednn_linear(x, weight, bias, activation)
    if matmul.is_faster(x, weight.T) and not torch.is_autocast_enabled("cpu"):
        fuses_relu = activation == "relu"
        y = matmul.product(x, weight.T, bias, fuses_relu)
        return y if fuses_relu else _ACTIVATIONS[activation](y)
    return _ACTIVATIONS[activation](F.linear(x, weight, bias))


def _suits_onednn(x: Tensor, weight: Tensor) -> bool:
    """Whether this is float32 inference on AVX-512, and large enough to gain."""
    return (
        _HAS_ONEDNN_AVX512
        and x.is_cpu
        and x.dtype == torch.float32
        and not torch.is_grad_enabled()
        and not torch.is_autocast_enabled("cpu")
        and len(x) * weight.numel() >= _MIN_MULTIPLIES
    )


def _onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None, activation: str) -> Tensor:
    # oneDNN takes milliseconds to compile each shape, and a batch shrinks as its sentences end. So the rows are
    # rounded up to one of eight sizes between powers of two.
    rows = len(x)
    power_below = 2 ** (rows.bit_length() - 1)  # there is at least one row
    multiple = max(1, power_below // 8)
    spare = -rows % multiple
    if spare > 0:
        x = F.pad(x, (0, 0, 0, spare))
    return torch_private.onednn_linear(x, weight, bias, activation)[:rows]


class Linear(nn.Linear):
    """`nn.Linear` through `linear`, so that the activation can be fused with the product."""

    def forward(self, input: Tensor, activation: str = "none") -> Tensor:
        """[rows, inputs] → [rows, outputs]."""
        return linear(input, self.weight, self.bias, activation)
