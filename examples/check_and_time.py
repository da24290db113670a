"""Checks the fused CrossConST loss against plain torch in float64, then times it beside plain torch."""

import statistics
import time
from collections.abc import Callable

import torch
from torch import Tensor

from mnmt.losses import crossconst_loss
from textbook import textbook_crossconst_loss

ROWS, VOCAB = 1024, 32_000
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def step(loss_function: Callable[..., Tensor], a: Tensor, b: Tensor, target: Tensor) -> tuple[Tensor, ...]:
    pair = [a.detach().requires_grad_(), b.detach().requires_grad_()]
    loss = loss_function(*pair, target, alpha=0.25, label_smoothing=0.1)
    return loss.detach(), *torch.autograd.grad(loss, pair)


def main() -> None:
    torch.manual_seed(0)
    a = 3 * torch.randn(ROWS, VOCAB, device=DEVICE)
    b = a + torch.randn_like(a)
    target = torch.randint(VOCAB, (ROWS,), device=DEVICE)
    print(f"CrossConST loss on two float32 [{ROWS}, {VOCAB}] logits, on {DEVICE}\n\nRelative error against float64")

    fused = step(crossconst_loss, a[:128], b[:128], target[:128])
    exact = step(textbook_crossconst_loss, a[:128].double(), b[:128].double(), target[:128])
    for name, value, right in zip(("loss", "gradient", "paired gradient"), fused, exact, strict=True):
        error = ((value - right).norm() / right.norm()).item()
        print(f"  {name:<16}{error:9.1e}")
        if not error < 1e-5:
            raise SystemExit(f"The {name} is wrong. Please report this, with your hardware and torch version.")

    times: dict[Callable[..., Tensor], list[float]] = {textbook_crossconst_loss: [], crossconst_loss: []}
    for _ in range(5):
        for function, seconds in times.items():
            start = time.perf_counter()
            step(function, a, b, target)[-1][0, 0].item()  # waits for a GPU
            seconds.append(time.perf_counter() - start)
    plain, ours = map(statistics.median, times.values())
    print(f"\nForward and backward\n  {'plain torch':<16}{plain * 1e3:9.1f} ms")
    print(f"  {'mnmt':<16}{ours * 1e3:9.1f} ms, {plain / ours:.1f} times as fast")


if __name__ == "__main__":
    main()
