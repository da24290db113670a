"""Chooses how many warps each loss kernel gets, by timing them on the user's card.

The timing is on scratch logits, since a kernel may overwrite its input, and since the first real batch may be of any
size. So the choice depends on the vocabulary and the dtype, and never on the number of rows. It also decides the
order of the sums, so it is kept in Triton's cache folder: a resumed run must get the same bits.
"""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import filelock
import torch
import triton
import triton.testing

from mnmt_kernels import card
from mnmt_kernels.loss.terms import Rows, Terms, Work

WARPS = (8, 4, 16)  # the first serves where there is no timing
_SCRATCH_ELEMENTS = 2**25  # of each side: more than any card's L2 cache holds
_MOST_ROWS = 4096


class _Key(NamedTuple):
    kernel: str
    device: torch.device
    dtype: torch.dtype
    dtype_b: torch.dtype
    vocab: int
    work: int


_chosen: dict[_Key, int] = {}


def warps(kernel: str, rows: Rows, rehearse: Callable[[Rows, int], Callable[[], None]]) -> int:
    """For the kernel of this name on such rows. `rehearse(scratch, warps)` returns a launch of it, to be timed."""
    dtype_b = rows.a.dtype if rows.b is None else rows.b.dtype
    key = _Key(kernel, rows.a.device, rows.a.dtype, dtype_b, rows.a.shape[-1], rows.work)
    if chosen := _chosen.get(key):
        return chosen
    if not _can_time(key.device):
        return WARPS[0]
    try:
        _chosen[key] = _stored_or_timed(key, rehearse)
    except torch.OutOfMemoryError:
        _chosen[key] = WARPS[0]
    return _chosen[key]


def _can_time(device: torch.device) -> bool:
    return device.type == "cuda" and not torch.cuda.is_current_stream_capturing()


def _stored_or_timed(key: _Key, rehearse: Callable[[Rows, int], Callable[[], None]]) -> int:
    name = torch.cuda.get_device_name(key.device)
    described = repr((name, triton.__version__, key.kernel, key.dtype, key.dtype_b, key.vocab, key.work))
    path = Path(triton.knobs.cache.dir, "mnmt", hashlib.sha256(described.encode()).hexdigest())
    path.parent.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(path.with_suffix(".lock")):  # so that all ranks on a machine take one choice
        if path.exists() and path.read_text() in map(str, WARPS):
            return int(path.read_text())
        scratch = _scratch(key)
        with card.launching_on(scratch.a):
            best = min(WARPS, key=lambda count: triton.testing.do_bench(rehearse(scratch, count), warmup=5, rep=20))
        path.write_text(str(best))
        return best


def _scratch(key: _Key) -> Rows:
    count = max(card.processors(key.device), min(_SCRATCH_ELEMENTS // key.vocab, _MOST_ROWS))
    terms = Terms.needing(key.work)
    a = torch.zeros((count, key.vocab), dtype=key.dtype, device=key.device)
    class_weight = torch.ones(key.vocab, dtype=torch.float32, device=key.device)
    return Rows(
        a=a,
        b=torch.zeros_like(a, dtype=key.dtype_b) if terms.paired else None,
        target=torch.zeros(count, dtype=torch.int64, device=key.device),
        terms=terms,
        work=key.work,
        class_weight=class_weight if key.work & Work.WEIGHTED else None,
    )
