"""What every Triton launch needs to know of the card, or of the interpreter that stands in for one."""

import contextlib
import functools

import torch
import triton
from torch import Tensor

#: TRITON_INTERPRET=1 was set when the kernels were defined, so they run on CPU tensors.
INTERPRETED = bool(triton.knobs.runtime.interpret)


@functools.cache
def processors(device: torch.device) -> int:
    """How many multiprocessors the card has. The interpreter counts as one."""
    if device.type != "cuda":
        return 1
    return torch.cuda.get_device_properties(device).multi_processor_count


def is_before_ampere() -> bool:
    """Of the card that Triton is about to compile for."""
    return not INTERPRETED and triton.runtime.driver.active.get_current_target().arch < 80


def launching_on(tensor: Tensor) -> contextlib.AbstractContextManager[object]:
    """Triton launches on the current device. Its interpreter is numpy, which would warn of every infinity."""
    if not INTERPRETED:
        return torch.cuda.device(tensor.get_device())
    import numpy as np  # a card needs only torch and Triton

    return np.errstate(all="ignore")
