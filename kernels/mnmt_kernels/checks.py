"""What each operation's check.py shares. A check compares a kernel with its reference in float64, on a small input.

A check raises if the kernel is wrong or does not run. It leaves the caller's random numbers alone.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

#: The relative error that rounding a result to each dtype allows.
TOLERANCE = {torch.float32: 1e-5, torch.float16: 2**-10, torch.bfloat16: 2**-7}
CPU = torch.device("cpu")


def failure(check: Callable[[], object]) -> str | None:
    """Why the check failed, in one line; or None. A lack of memory says nothing of a kernel, and is raised."""
    try:
        check()
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # a compiler, a driver or the comparison may raise anything
        return describe(error)
    return None


def describe(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"


def compare(what: str, actual: Sequence[Tensor], wanted: Sequence[Tensor], tolerance: float) -> None:
    """By the relative norm of each tensor's error."""
    for ours, right in zip(actual, wanted, strict=True):
        error = (ours.cpu().to(right.dtype) - right).norm().item()
        size = right.norm().item()
        if not error <= tolerance * size:  # NaN fails too
            raise ArithmeticError(f"{what} is off by {error / (size or 1):.1e}, where {tolerance:.1e} is allowed")


class Draws:
    """Normal numbers in float64 on the CPU, which `dtype` holds exactly."""

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype
        self.generator = torch.Generator(CPU).manual_seed(0)

    def __call__(self, *shape: int, scale: float = 1) -> Tensor:
        values = torch.randn(shape, generator=self.generator, dtype=torch.float32, device=CPU)
        return (scale * values).to(self.dtype).double()


def with_gradients(results: Sequence[Any], leaves: Sequence[Tensor], upstream: Sequence[Tensor]) -> list[Tensor]:
    cast = [gradient.to(result) for gradient, result in zip(upstream, results, strict=True)]
    return [*(result.detach() for result in results), *torch.autograd.grad(results, leaves, cast)]
