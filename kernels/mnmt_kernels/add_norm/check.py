"""The kernels against the reference, on the device that is about to use them."""

import torch
from torch import Tensor

from mnmt_kernels.add_norm.op import add_norm
from mnmt_kernels.add_norm.reference import Dropout, Inputs
from mnmt_kernels.checks import CPU, TOLERANCE, Draws, compare, with_gradients


def check_add_norm(backend: str, device: torch.device, dtype: torch.dtype, width: int, post_norm: bool) -> None:
    draw = Draws(dtype)
    rows = 70
    floats = [draw(rows, width), draw(width), draw(rows, width), draw(width), draw(width)]
    upstream = [draw(rows, width), draw(rows, width)]

    def run(backend: str, device: torch.device, dtype: torch.dtype) -> list[Tensor]:
        wide = torch.promote_types(dtype, torch.float32)
        leaves = [x.to(device, wide if i else dtype, copy=True).requires_grad_() for i, x in enumerate(floats)]
        inputs = Inputs._make([*leaves, torch.arange(rows, device=device)])
        outputs = add_norm(inputs, Dropout.of(0.1, site=3), dtype, wants_wide=post_norm, backend=backend)
        return with_gradients([outputs.normed, outputs.wide if post_norm else outputs.total], leaves, upstream)

    compare("add_norm", run(backend, device, dtype), run("torch", CPU, torch.float64), TOLERANCE[dtype])
