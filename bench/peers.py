"""What people would use without mnmt."""

import importlib.util
from collections.abc import Callable

import torch
from torch import Tensor

from measure import DEVICE

ALPHA, SMOOTHING, IGNORE = 0.25, 0.1, -100


def textbook(a: Tensor, b: Tensor, target: Tensor) -> Tensor:
    """CrossConST written with care: in float32, one log-softmax a side, and no indexing that would break a graph."""
    log_p, log_q = a.log_softmax(-1, dtype=torch.float32), b.log_softmax(-1, dtype=torch.float32)
    counted = target != IGNORE
    nll = -log_p.gather(-1, target.where(counted, 0)[:, None]).squeeze(-1)
    kl = (log_p.exp() * (log_p - log_q)).sum(-1)
    rows = (1 - SMOOTHING) * nll - SMOOTHING * log_p.mean(-1) + ALPHA * kl
    return rows.where(counted, 0).sum() / counted.sum()


def on_gpu_with(package: str) -> bool:
    return DEVICE == "cuda" and importlib.util.find_spec(package) is not None


def liger() -> Callable[[Tensor, Tensor, Tensor], Tensor]:
    """Liger's CE and KL. Its KL passes no gradient to p, so this does less work than the others."""
    from liger_kernel.transformers import LigerCrossEntropyLoss, LigerKLDIVLoss

    ce, kl = LigerCrossEntropyLoss(label_smoothing=SMOOTHING), LigerKLDIVLoss(reduction="batchmean", log_target=True)

    def loss(a: Tensor, b: Tensor, target: Tensor) -> Tensor:
        divergence = kl(b.log_softmax(-1), a.detach().log_softmax(-1))  # first, since the CE overwrites a
        return ce(a, target) + ALPHA * divergence

    return loss


def fused_linear() -> dict[str, Callable[[Tensor, Tensor, Tensor], Tensor]]:
    """The installed libraries that fuse the projection with a plain CE, as functions of (hidden, weight, target)."""
    losses = {}
    if on_gpu_with("liger_kernel"):
        from liger_kernel.transformers import LigerFusedLinearCrossEntropyLoss

        module = LigerFusedLinearCrossEntropyLoss(accum_dtype=torch.float32)  # as mnmt accumulates
        losses["Liger"] = lambda hidden, weight, target: module(weight, hidden, target)
    if on_gpu_with("cut_cross_entropy"):
        from cut_cross_entropy import linear_cross_entropy

        losses["Cut Cross-Entropy"] = linear_cross_entropy
    return losses
