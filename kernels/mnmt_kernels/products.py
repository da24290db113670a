"""The output layer's matrix products, in the precision that is fast on the device, accumulated in float32."""

import functools

import torch
from torch import Tensor

from mnmt_kernels.matmul import op as matmul

_ALIGN = 8  # tensor cores want every size and leading dimension to be a multiple of this
_MAX_TILE = 4096


def product_dtype(device: torch.device, wanted: torch.dtype) -> torch.dtype:
    """`wanted`, or float32 where the hardware has no such arithmetic and torch's emulation is many times slower."""
    if wanted.itemsize >= 4:
        return wanted
    if device.type == "cuda":  # in these two cases torch refuses to multiply into float32
        if wanted == torch.bfloat16:
            return wanted if torch.cuda.get_device_capability(device) >= (8, 0) else torch.float32
        return torch.float32 if torch.backends.cuda.matmul.allow_fp16_accumulation else wanted
    # Only CUDA multiplies float16 into float32, and float16 is too narrow for a sum of scaled gradients.
    return wanted if wanted == torch.bfloat16 and (device.type != "cpu" or _cpu_has_bfloat16()) else torch.float32


@functools.cache
def _cpu_has_bfloat16() -> bool:
    features = torch.cpu.get_capabilities()
    return any(features.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))


def aligned(size: int) -> int:
    return size // _ALIGN * _ALIGN or size


def padded(size: int) -> int:
    return -(-size // _ALIGN) * _ALIGN


class OutputLayer:
    """logits = hidden·weightᵀ + bias and its gradients, a tile of the vocabulary at a time.

    Tiles bound the temporaries where the weight has to be widened, or a product widened before it is added.
    """

    def __init__(self, weight: Tensor, bias: Tensor | None, dtype: torch.dtype, budget: int) -> None:
        vocab, width = weight.shape
        self.dtype = dtype
        widened = weight.itemsize < dtype.itemsize
        self.weight = weight if widened else weight.to(dtype)  # narrowed once, as autocast would
        self.bias = None if bias is None else bias.to(dtype)
        if widened or (dtype.itemsize < 4 and not weight.is_cuda):
            per_class = width * (4 if widened else 6)
            tile = aligned(max(1, min(_MAX_TILE, vocab, budget // 8 // per_class)))
            self.scratch_bytes = tile * per_class
        else:
            tile, self.scratch_bytes = aligned(vocab) if weight.is_cuda else vocab, 0
        self._tiles = [slice(start, start + tile) for start in range(0, vocab, tile)]
        self._wide = weight.new_empty((tile, width), dtype=dtype) if widened else None

    def forward(self, hidden: Tensor, logits: Tensor) -> None:
        for tile in self._tiles:
            bias = None if self.bias is None else self.bias[tile]
            multiply(hidden, self._weight(tile).T, logits[:, tile], bias)

    def hidden_gradient(self, grad_logits: Tensor, dtype: torch.dtype) -> Tensor:
        total = grad_logits.new_empty((len(grad_logits), self.weight.shape[1]), dtype=dtype)
        for i, tile in enumerate(self._tiles):
            _accumulate(total, grad_logits[:, tile], self._weight(tile), first=i == 0)
        return total

    def add_weight_gradient(self, total: Tensor, grad_logits: Tensor, hidden: Tensor, first: bool) -> None:
        """Adds to `total` [V, D]; the `first` call overwrites it."""
        for tile in self._tiles:
            _accumulate(total[tile], grad_logits[:, tile].T, hidden, first)

    def add_bias_gradient(self, total: Tensor, grad_logits: Tensor, first: bool) -> None:
        """The bias is the weight of an input that is always 1."""
        self.add_weight_gradient(total[:, None], grad_logits, grad_logits.new_ones((len(grad_logits), 1)), first)

    def _weight(self, tile: slice) -> Tensor:
        rows = self.weight[tile]
        return rows if self._wide is None else self._wide[: len(rows)].copy_(rows)


def multiply(left: Tensor, right: Tensor, out: Tensor, bias: Tensor | None = None) -> None:
    """Writes `left @ right + bias` to `out`, by the fastest means."""
    if matmul.is_faster(left, right):
        matmul.kernel().multiply_into(out, left, right, bias=bias)
    elif bias is None:
        torch.mm(left, right, out=out)
    else:
        torch.addmm(bias, left, right, out=out)


def _accumulate(total: Tensor, left: Tensor, right: Tensor, first: bool) -> None:
    if matmul.is_faster(left, right):
        matmul.kernel().multiply_into(total, left, right, add=not first)
    elif total.dtype == left.dtype:
        total.addmm_(left, right, beta=int(not first))
    elif total.is_cuda:
        torch.addmm(total, left, right, total.dtype, beta=int(not first), out=total)
    elif first:
        total.copy_(left @ right)
    else:
        total.add_(left @ right)
