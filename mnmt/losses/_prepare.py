"""The way in for every loss: from its arguments to local tensors and a checked `Call`."""

from collections.abc import Mapping
from typing import Any

from mnmt.losses import _call, _checks
from mnmt.losses._call import Call, Weigh
from mnmt.losses._inputs import Inputs


def prepare(inputs: Inputs, weigh: Weigh, given: Mapping[str, Any]) -> tuple[Inputs, Call]:
    """`given` is the options."""
    has_dtensor = any(map(_checks.is_dtensor, (*inputs, given.get("class_weight"))))
    if given.get("vocab_group") is None and not has_dtensor:
        return inputs, _call.check(inputs, weigh, given)

    from mnmt.losses import _ranks  # it imports torch's DTensor and compiler, which take a second

    return _ranks.prepare(inputs, weigh, given)
