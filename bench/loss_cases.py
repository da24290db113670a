"""The inputs and the steps that the losses' benchmarks share. Like `measure` and `peers`, it needs only torch."""

import torch

from measure import DEVICE, Contender


def pair_of_logits(rows, vocab, dtype):
    """Two that are alike, and a target."""
    a = torch.randn(rows, vocab, device=DEVICE).mul_(3).to(dtype)
    return (a, a + torch.randn_like(a)), torch.randint(vocab, (rows,), device=DEVICE)


def states_and_weight(rows, width, vocab, dtype, sides):
    """Each side's hidden states and then the weight, and a target."""
    hidden = [torch.randn(rows, width, device=DEVICE, dtype=dtype) for _ in range(sides)]
    weight = torch.randn(vocab, width, device=DEVICE).mul_(2 / width**0.5).to(dtype)
    return [*hidden, weight], torch.randint(vocab, (rows,), device=DEVICE)


def gradients(loss, tensors, target):
    leaves = [x.detach().requires_grad_() for x in tensors]
    return torch.autograd.grad(loss(*leaves, target), leaves)


def training(loss, tensors, target):
    """The forward and the backward."""
    return Contender(lambda: gradients(loss, tensors, target))


def overwriting(loss, tensors, target):
    """`training`, for a loss that spoils its inputs."""
    scratch = [x.clone() for x in tensors]

    def restore():
        for copy, original in zip(scratch, tensors, strict=True):
            copy.copy_(original)

    return Contender(training(loss, scratch, target).run, prepare=restore)


def described(*sizes, dtype):
    return f"{' × '.join(map(str, sizes[:-1]))} × {sizes[-1]:,}, {str(dtype).removeprefix('torch.')}"
