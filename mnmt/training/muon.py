"""Muon (Jordan et al., 2024) for the layers' matrices: their momentum, with every singular value brought near 1.

A step is scaled to the size of Adam's (Liu et al., 2025), so one learning rate serves both.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from mnmt.training.stage import Stage

_ADAMS_SIZE = 0.2  # the root mean square of its step, over the rate
# Each (a, b, c) takes a singular value s to a·s + b·s³ + c·s⁵. It is the quintic that comes closest to 1 over the range
# that the one before leaves (Amsel et al., 2025), with 2% to spare for rounding. All take 0.004…1 into 0.84…1.15.
_QUINTICS = ((8.177, -23.179, 16.505), (3.906, -2.8, 0.512), (3.292, -2.379, 0.468), (2.308, -1.63, 0.391))


def orthogonalised(matrices: Tensor, dtype: torch.dtype, epsilon: float) -> Tensor:
    """[count, rows, columns] in float32 → in `dtype`, with the same singular vectors, and singular values near 1."""
    is_tall = matrices.shape[1] > matrices.shape[2]
    # Before the cast, since float16 could not hold a small gradient. From here on, no value is far above 1.
    norms = torch.linalg.vector_norm(matrices, dim=(1, 2), keepdim=True)
    x = (matrices / (norms + epsilon)).to(dtype)
    for a, b, c in _QUINTICS:
        gram = x.mT @ x if is_tall else x @ x.mT  # the smaller of the two
        factor = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        x = torch.baddbmm(x, x, factor, beta=a) if is_tall else torch.baddbmm(x, factor, x, beta=a)
    return x


class Muon:
    """All that changes between steps is a tensor on the device, so a CUDA graph can replay a step."""

    def __init__(
        self, weights: Sequence[Tensor], gradients: Sequence[Tensor], stage: Stage, dtype: torch.dtype
    ) -> None:
        """Each of the weights and of their gradients is a batch of matrices, [count, rows, columns]."""
        self.stage = stage
        self.dtype = dtype
        self.momenta = [torch.zeros_like(batch) for batch in weights]
        self._batches = list(zip(weights, gradients, self.momenta, strict=True))

    def step(self, rate: Tensor, divisor: Tensor, skip: Tensor) -> None:
        """Steps on the gradient divided by `divisor`, and leaves that gradient spoilt. All three are scalars."""
        beta = self.stage.betas[0]
        rate = rate.float().masked_fill(skip, 0)
        renewed = torch.full_like(rate, 1 - beta).masked_fill(skip, 0)
        for values, gradient, momentum in self._batches:
            gradient.div_(divisor).masked_fill_(skip, 0)
            momentum.lerp_(gradient, renewed)
            ahead = gradient.lerp_(momentum, beta)  # Nesterov's
            direction = ahead.copy_(orthogonalised(ahead, self.dtype, self.stage.epsilon))
            if self.stage.weight_decay:
                values.mul_(1 - rate * self.stage.weight_decay)
            values.addcmul_(direction, rate, value=-_ADAMS_SIZE * math.sqrt(max(values.shape[1:])))
