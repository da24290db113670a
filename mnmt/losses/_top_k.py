"""A teacher's best classes, from its hidden states and its output layer."""

from typing import NamedTuple

import torch
from torch import Tensor

from mnmt.losses import _checks, _options, _values
from mnmt.losses._call import gain_and_squash
from mnmt.losses._inputs import Hidden
from mnmt_kernels.loss import top_k_op


class TopK(NamedTuple):
    """Each row's k best classes, best first. Both are [..., k]."""

    indices: Tensor
    """int64."""
    log_probs: Tensor
    """From the softmax over all the classes, in float32, or in float64 for float64 inputs."""


def linear_top_k(
    hidden: Tensor,
    weight: Tensor,
    k: int,
    *,
    bias: Tensor | None = None,
    temperature: float = 1.0,
    logit_scale: float = 1.0,
    softcap: float | None = None,
) -> TopK:
    """What `top_k_distillation_loss` needs of a teacher, at this `temperature`. It has no gradient.

    The arguments are those of `linear_cross_entropy`, and it too holds only a chunk of the logits at a time.
    """
    inputs = Hidden(hidden, weight, bias, target=None)
    if any(map(_checks.is_dtensor, inputs)):
        raise TypeError("linear_top_k takes plain tensors: call full_tensor() on each DTensor")
    inputs.check(second=None, is_slice=False)
    check_k_and_temperature(k, len(weight), temperature)
    _options.check("logit_scale", logit_scale)
    _options.check("softcap", softcap)
    gain, squash = gain_and_squash(logit_scale, softcap)
    with torch.no_grad():
        return TopK(
            *top_k_op.linear_top_k(hidden, weight, bias, int(k), inputs.precision(), gain / temperature, squash)
        )


def check_k_and_temperature(k: int, vocab: int, temperature: float) -> None:
    """Of a request for the best of `vocab` classes."""
    if not (_values.is_integer(k) and 1 <= k <= vocab):
        raise ValueError(f"k must be an integer from 1 to the {vocab} classes, got {k!r}")
    _values.positive("temperature", temperature)
