"""Each kernel against float64, on a small input. A check gives the kernel's name, or raises."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from mnmt import losses
from mnmt_kernels.add_norm import check as add_norm_check
from mnmt_kernels.attention import check as attention_check
from mnmt_kernels.checks import TOLERANCE, compare


def check_losses(device: torch.device, backend: str, dtypes: Sequence[torch.dtype]) -> str:
    rows, width, vocab = 12, 32, 5003  # unaligned rows, of more than one block
    target = torch.randint(vocab, (rows,)).index_fill(0, torch.tensor(3), -100)

    def run(loss: Any, inputs: list[Tensor], backend: str) -> list[Tensor]:
        leaves = [x.detach().requires_grad_() for x in inputs]
        value = loss(*leaves, target.to(leaves[0].device), label_smoothing=0.1, backend=backend)
        return [value, *torch.autograd.grad(value * 1024, leaves)]

    for dtype in dtypes:
        logits = [(3 * torch.randn(rows, vocab)).to(dtype) for _ in range(2)]
        hidden = [x.to(dtype) for x in (*torch.randn(2, rows, width), torch.randn(vocab, width) / 4)]
        # The linear loss also rounds its logits and their gradient.
        for loss, inputs, slack in ((losses.crossconst_loss, logits, 1), (losses.linear_crossconst_loss, hidden, 2)):
            ours, right = (
                run(loss, [x.to(device) for x in inputs], backend),
                run(loss, [x.double() for x in inputs], "torch"),
            )
            compare(f"{loss.__name__} in {dtype}", ours, right, slack * TOLERANCE[dtype])
    return "losses"


def check_mining(device: torch.device) -> str:
    """Few rows take float32 tiles, and many the rounded ones."""
    from mnmt.mining import two_way_top_k

    for rows in (70, 3000):
        x, y = torch.randn(rows, 48) + 0.3, torch.randn(rows + 5, 48) + 0.3
        cosines = torch.nn.functional.normalize(x.double()) @ torch.nn.functional.normalize(y.double()).T
        for found, table in zip(two_way_top_k(x, y, device=device, progress=False), (cosines, cosines.T), strict=True):
            compare("mining", [found.cosine, table.gather(1, found.index)], [table.topk(4).values] * 2, 1e-6)
    return "mining"


def check_attention(device: torch.device, backend: str, dtypes: Sequence[torch.dtype]) -> str:
    for dtype in dtypes:
        attention_check.check_attention(backend, device, dtype, heads=2, width=128)
    return "attention"


def check_add_norm(device: torch.device, backend: str, dtypes: Sequence[torch.dtype]) -> str:
    for dtype in dtypes:
        add_norm_check.check_add_norm(backend, device, dtype, width=512, post_norm=dtype != torch.bfloat16)
    return "add_norm"


def check_products() -> str:
    from mnmt_kernels.matmul.op import product

    for left, right in ((torch.randn(70, 300), torch.randn(50, 300).T), (torch.randn(300, 70).T, torch.randn(300, 50))):
        compare("a product", [product(left, right, None, False)], [left.double() @ right.double()], 1e-6)
    return "products"


def check_beam() -> str:
    from mnmt_kernels.best.op import best_of_rows

    logits = 3 * torch.randn(6, 1001)
    (values, columns, apart), log_p = best_of_rows(logits, 5, 0), logits.double().log_softmax(1)
    best = log_p[:, 1:].topk(5).values
    compare("beam search's top k", [values, log_p.gather(1, columns), apart], [best, best, log_p[:, 0]], 1e-6)
    return "beam"
