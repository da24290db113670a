"""All that the checks read of a call. One that has the signature of an earlier call needs no checks of its own."""

from collections.abc import Hashable, Mapping
from typing import Any

import torch

from mnmt.losses._call import Weigh
from mnmt.losses._inputs import Logits
from mnmt_kernels.dispatch import PLAIN_TYPES, is_traced

_SIMPLE = frozenset([type(None), bool, int, float, str])


def signature_of(inputs: Logits, weigh: Weigh, given: Mapping[str, Any]) -> Hashable | None:
    """None unless the tensors are dense and `is_plain_eager`, and each option is a number or a word.

    It does not show a forward-mode tangent, which autograd itself refuses in such a call.
    """
    if is_traced():
        return None
    parts: list[object] = []
    for name, value in given.items():
        if type(value) not in _SIMPLE:
            return None
        parts += (name, type(value), value)  # 1 equals True, and only one of them is a flag
    for tensor in inputs:
        if tensor is None:
            parts.append(None)
            continue
        is_dense = type(tensor) in PLAIN_TYPES and tensor.layout is torch.strided and not tensor.is_nested
        if not is_dense or tensor.is_neg():
            return None
        parts += (tensor.dtype, tensor.shape, tensor.device)
    return weigh(), *parts
