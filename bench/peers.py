"""What people would use without mnmt."""

import functools
import importlib.util
import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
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


def textbook_distillation(student: Tensor, teacher: Tensor, target: Tensor, temperature: float, beta: float) -> Tensor:
    """Half cross-entropy and half the forward KL, or with a beta the JSD, in float32. No row is ignored."""
    student = student.float()
    log_p = (student / temperature).log_softmax(-1)
    log_q = (teacher.float() / temperature).log_softmax(-1)

    def kl(log_from: Tensor, log_to: Tensor) -> Tensor:
        return F.kl_div(log_to, log_from, reduction="batchmean", log_target=True)

    if beta == 0:
        divergence = kl(log_q, log_p)
    else:
        log_m = torch.logaddexp(log_q + math.log(beta), log_p + math.log1p(-beta))
        divergence = beta * kl(log_q, log_m) + (1 - beta) * kl(log_p, log_m)
    return (F.cross_entropy(student, target) + temperature**2 * divergence) / 2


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


def liger_jsd(temperature: float, beta: float) -> Callable[..., Tensor]:
    """Of (hidden, weight, teacher_hidden, teacher_weight, target). It is the divergence alone, and so less work."""
    from liger_kernel.transformers import LigerFusedLinearJSD

    return LigerFusedLinearJSD(jsd_beta=beta, temperature=temperature)


def _has_quack(vocab: int) -> bool:
    """It is written for Hopper and later cards, and its products take a multiple of 8 classes."""
    return on_gpu_with("quack") and torch.cuda.get_device_capability() >= (9, 0) and vocab % 8 == 0


def fused_cross_entropy(vocab: int) -> dict[str, Callable[[Tensor, Tensor], Tensor]]:
    """The installed libraries that have a plain CE, as functions of (logits, target). Each overwrites the logits."""
    losses = {}
    if on_gpu_with("liger_kernel"):
        from liger_kernel.transformers import LigerCrossEntropyLoss

        losses["Liger"] = LigerCrossEntropyLoss()
    if _has_quack(vocab):
        from quack import cross_entropy

        losses["quack"] = functools.partial(cross_entropy, inplace_backward=True)
    return losses


def fused_linear(vocab: int, tuned: bool = True) -> dict[str, Callable[[Tensor, Tensor, Tensor], Tensor]]:
    """The installed libraries that fuse the projection with a plain CE, as functions of (hidden, weight, target).

    Unless it is `tuned`, quack takes its default products, and does not compile and time all the others first.
    """
    losses = {}
    if hasattr(F, "linear_cross_entropy"):  # from torch 2.13 on. It takes chunks only if it is given options
        options = torch.nn.LinearCrossEntropyOptions()
        losses["F.linear_cross_entropy"] = functools.partial(F.linear_cross_entropy, options=options)
    if on_gpu_with("liger_kernel"):
        from liger_kernel.transformers import LigerFusedLinearCrossEntropyLoss

        module = LigerFusedLinearCrossEntropyLoss(accum_dtype=torch.float32)  # as mnmt accumulates
        losses["Liger"] = lambda hidden, weight, target: module(weight, hidden, target)
    if _has_quack(vocab):
        from quack.linear_cross_entropy import chunked_linear_cross_entropy

        losses["quack"] = functools.partial(chunked_linear_cross_entropy, tuned=tuned)
    if on_gpu_with("cut_cross_entropy"):
        from cut_cross_entropy import linear_cross_entropy

        losses["Cut Cross-Entropy"] = linear_cross_entropy
    return losses
