"""Embeddings on disk: NumPy's .npy, or LASER's raw little-endian floats."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mnmt.mining.vectors.limits import MAX_DIM, check_count
from mnmt.mining.vectors.rows import Rows
from mnmt.support import storage
from mnmt.support.errors import MnmtError

_COMPRESSED = (".gz", ".bz2", ".xz", ".zst", ".zip", ".npz")
_CONTAINERS = (".pt", ".pth", ".pkl", ".safetensors", ".h5", ".hdf5", ".parquet")


class PartialRowError(MnmtError):
    """A raw file's size is no whole number of rows."""


def open_embeddings(path: str | os.PathLike[str], *, dim: int | None = None, fp16: bool = False) -> NDArray[Any]:
    """A file's [rows, dim] matrix, memory-mapped and read-only.

    A file in NumPy's format knows its own shape and type. Any other is raw floats, which need `dim` and `fp16`.
    """
    path = Path(path).expanduser()
    if path.suffix.lower() in _COMPRESSED + _CONTAINERS:
        raise MnmtError(f"{path} cannot be memory-mapped; unpack it, or save it, as .npy or raw floats")
    if is_npy(path):
        try:
            matrix = np.load(path, mmap_mode="r", allow_pickle=False)
        except (ValueError, EOFError) as error:
            raise MnmtError(f"{path} is damaged, or holds no floats: {error}") from None
        Rows.of(matrix, str(path))  # checks the shape and type
        return matrix
    if dim is None:
        raise MnmtError(f"{path} is not in NumPy's format, so it is raw floats and needs dim")
    check_count("dim", dim, MAX_DIM)
    dtype = np.dtype("<f2" if fp16 else "<f4")
    rows, rest = divmod(path.stat().st_size, dim * dtype.itemsize)
    if rest:
        raise PartialRowError(f"{path} has {rows:,} rows of {dim} {dtype.name} and {rest:,} bytes over")
    if rows == 0:  # an empty file cannot be mapped
        return np.empty((0, dim), dtype)
    return np.memmap(path, dtype, mode="r", shape=(rows, dim))


def is_npy(path: Path) -> bool:
    """Whether the file begins as NumPy's format does, whatever its name."""
    if path.exists() and not path.is_file():
        raise MnmtError(f"{path} is not a regular file, so it cannot be memory-mapped")
    with storage.reading(path), path.open("rb") as file:
        return file.read(len(np.lib.format.MAGIC_PREFIX)) == np.lib.format.MAGIC_PREFIX


def write_embeddings(path: Path, blocks: Iterable[NDArray[Any]], shape: tuple[int, int], fp16: bool) -> None:
    """In NumPy's format if the name ends in .npy, and otherwise raw."""
    if path.suffix.lower() in _COMPRESSED + _CONTAINERS:
        raise MnmtError(f"embeddings are not written as {path.suffix}; name the file .npy, or .bin for raw floats")
    dtype = "<f2" if fp16 else "<f4"
    with storage.replacing(path) as partial, partial.open("wb") as file:
        if path.suffix.lower() == ".npy":
            np.lib.format.write_array_header_1_0(file, {"descr": dtype, "fortran_order": False, "shape": shape})
        for block in blocks:
            file.write(block.astype(dtype).tobytes())
