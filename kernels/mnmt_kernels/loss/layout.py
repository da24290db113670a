"""Shapes and strides: the form in which backends take logits, and when a gradient may overwrite them."""

import math

from torch import Tensor


def as_rows(logits: Tensor) -> Tensor:
    """[..., V] as [inner, V] or [outer, inner, V]. No copy, unless three or more row axes do not merge."""
    if logits.ndim in (2, 3):
        return logits
    *leading, vocab = logits.shape
    return logits.reshape(math.prod(leading[:-1]), leading[-1] if leading else 1, vocab)


def strides(rows: Tensor) -> tuple[int, ...]:
    """Along the outer rows, the inner rows and the columns. An axis that is not there has a stride of 0."""
    found = rows.stride()
    return found if len(found) == 3 else (0, *found)


def can_overwrite(a: Tensor, b: Tensor | None, write_a: bool, write_b: bool) -> bool:
    """Whether a backend can write gradients over these logits without spoiling any that it has yet to read."""
    written = [logits for logits, write in ((a, write_a), (b, write_b)) if write and logits is not None]
    if not all(logits.stride(-1) == 1 and _elements_are_distinct(logits) for logits in written):
        return False
    return b is None or _end(a) <= b.data_ptr() or _end(b) <= a.data_ptr()


def _elements_are_distinct(tensor: Tensor) -> bool:
    reach = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride < reach:
            return False
        reach += (size - 1) * stride
    return True


def _end(tensor: Tensor) -> int:
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr() + (last + 1) * tensor.element_size()
