"""Every use of torch's private interface, for which it has no public equal.

Each name is in torch 2.11 to 2.16, with the same signature. tests/kernels/test_torch_private.py checks a newer torch.
"""

import contextlib

import torch
from torch import Tensor


def is_intercepted() -> bool:
    """Whether `torch.jit.trace`, a `TorchDispatchMode` or a `torch.func` transform is watching the operators."""
    if torch._C._get_tracing_state():
        return True
    if torch._C._len_torch_dispatch_stack() > 0:
        return True
    return torch._C._are_functorch_transforms_active()


def is_batched_gradient(tensor: Tensor) -> bool:
    """Whether this is an upstream gradient of `autograd.grad(is_grads_batched=True)`, which has no address."""
    return torch._C._functorch.is_legacy_batchedtensor(tensor)


def assert_on_device(holds: Tensor, message: str) -> None:
    """Of one boolean. On CUDA the host does not wait for it, and a failure is a device-side assertion."""
    torch._assert_async(holds, message)


def stop_allocating_to_pool(device_index: int, pool: tuple[int, int]) -> None:
    """Ends the CUDA allocator's recording into a graph's pool, if a failed capture has left it on."""
    # RuntimeError: it was not recording. AttributeError: this torch is built without CUDA.
    with contextlib.suppress(RuntimeError, AttributeError):
        torch._C._cuda_endAllocateToPool(device_index, pool)


def free_cublas_workspaces() -> None:
    """Each stream gets new ones at its next product. `torch.compile` does the same around its own captures."""
    torch._C._cuda_clearCublasWorkspaces()


def onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None, activation: str) -> Tensor:
    """`F.linear` and then "none", "relu", "gelu" or "swish", by the oneDNN operator that `torch.compile` uses."""
    approximation = "none" if activation == "gelu" else ""  # the exact GELU
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, activation, [], approximation)
