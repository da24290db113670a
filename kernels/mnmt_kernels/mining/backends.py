"""Chooses the kernels that mine on a device."""

import functools
import importlib
import warnings
from collections.abc import Iterator
from typing import Protocol

import torch
from torch import Tensor

from mnmt_kernels import _native
from mnmt_kernels.checks import failure
from mnmt_kernels.mining import cpu, reference
from mnmt_kernels.mining.check import check_mining
from mnmt_kernels.mining.keys import Side

_CUDA = "mnmt_kernels.mining.gpu"


class Backend(Protocol):
    """One device's kernels behind `op.py`. All tensors are contiguous and on that device."""

    def bytes_per_row(self, dim: int, k: int) -> int:
        """The memory that a search takes for each row of either side, beside its scratch."""

    def normalize(self, rows: Tensor, unit: Tensor) -> None:
        """Fills `unit` [n, padded_dim] from `rows`, each of which is finite and not zero."""

    def search(self, x: Side, y: Side, scratch: int) -> Iterator[float]:
        """Offers every pair to both its rows, using up to `scratch` more bytes. Yields the share that is done."""

    def cosines(self, x: Tensor, y: Tensor, chosen: Tensor) -> Tensor:
        """Of each row of x with its `chosen` [n, width] rows of y."""

    def proposals(self, margin: str, best: Tensor, means: Tensor, other_means: Tensor) -> Tensor:
        """For each row, the key of its best margin among its `best` neighbours, or NO_KEY."""


def padded_dim(dim: int) -> int:
    """`dim`, rounded up to the alignment that the kernels need of a row."""
    return -(-dim // _native.ROW_ALIGNMENT) * _native.ROW_ALIGNMENT


@functools.cache
def choose(device: torch.device) -> Backend:
    """The fastest kernels that run on `device`. Warns if a CUDA device has to fall back on plain torch."""
    if device.type == "cpu":
        return cpu
    if device.type != "cuda" or torch.version.hip:
        return reference
    if reason := cuda_obstacle(device):
        warnings.warn(f"mnmt is mining with slow plain torch on {device}: {reason}", RuntimeWarning, stacklevel=1)
        return reference
    return importlib.import_module(_CUDA)


def cuda_obstacle(device: torch.device) -> str | None:
    """Why the CUDA kernels cannot be used on `device`, or None if they agree with the reference there."""
    try:  # the extension imports anywhere, and only a launch shows that its toolkit suits this driver and card
        kernels = importlib.import_module(_CUDA)
        row = torch.zeros(1, padded_dim(1), dtype=torch.float32, device=device)
        kernels.cosines(row, row, row[:, :1].int())
    except torch.OutOfMemoryError:
        raise
    except (ImportError, RuntimeError) as error:
        return (
            f"its CUDA extension does not run ({error}). Install mnmt again with nvcc on the PATH, or CUDA_HOME set. "
            "That toolkit must suit the driver, and a V100 needs CUDA 12."
        )
    if reason := failure(lambda: check_mining(kernels, device)):
        return f"its CUDA kernels failed their check ({reason}). Please report this, with the output of `mnmt doctor`."
    return None
