"""The sizes that a search takes."""

import numbers

from mnmt.support.errors import MnmtError

MAX_K = 256
MAX_DIM = 16_384  # the error bounds are proven up to here
MAX_ROWS = 2**31 - 1
MAX_PROBES = 2048  # faiss-gpu's limit, on an index's candidates too


def check_count(name: str, value: object, most: int) -> None:
    """Raises unless the argument `name` is a whole number from 1 to `most`. A bool is not one."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or not 1 <= int(value) <= most:
        raise MnmtError(f"{name} must be a whole number from 1 to {most:,}, got {value!r}")
