"""Matrix products, in the precision that is fast on the device, accumulated in float32."""

import functools

import torch
from torch import Tensor

from mnmt_kernels.matmul import op as matmul

_ALIGN = 8  # tensor cores want every size and leading dimension to be a multiple of this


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


def multiply(left: Tensor, right: Tensor, out: Tensor, bias: Tensor | None = None) -> None:
    """Writes `left @ right + bias` to `out`, by the fastest means."""
    if matmul.is_faster(left, right):
        matmul.kernel().multiply_into(out, left, right, bias=bias)
    elif bias is None:
        torch.mm(left, right, out=out)
    else:
        torch.addmm(bias, left, right, out=out)


def accumulate(total: Tensor, left: Tensor, right: Tensor, first: bool) -> None:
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
