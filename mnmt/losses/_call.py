"""One call of a loss, checked and put in the kernels' terms."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mnmt.losses import _checks, _options
from mnmt.losses._inputs import Hidden, Logits
from mnmt.losses._options import Options
from mnmt.losses._weights import Weights
from mnmt_kernels.loss.terms import Terms, Work

#: Checks a loss's own arguments, such as alpha. It is called with the other checks, whose errors reach every rank.
Weigh = Callable[[], Weights]


class Call(NamedTuple):
    """All that a call needs beside its inputs. Under a `group`, classes are this rank's own."""

    has_target: bool  # if not, `target_of` gives zeros, and no term with a weight reads it
    weights: Weights
    options: Options
    vocab: int  # all the ranks' classes
    share: float = 1.0  # this rank's part of them
    group: str | None = None  # the ranks that share the vocabulary, by `shards.name_of`

    def stats(self) -> int:
        """The `Work` flags of the stats that were asked for."""
        if self.options.return_stats == "tokens":
            return Work.STATS | Work.ENTROPY
        return Work.STATS if self.options.return_stats else 0

    def terms(self) -> Terms:
        """The weights and the options, as the kernels take them."""
        weights = self.weights
        options = self.options
        gain_a, squash_a = gain_and_squash(options.logit_scale, options.softcap)
        gain_b, squash_b = gain_a, squash_a
        if weights.second == "teacher":
            gain_b, squash_b = gain_and_squash(options.teacher_logit_scale, options.teacher_softcap)

        # Only the cross-entropy and the stats see the student at a temperature of 1. Without them one softmax serves.
        needs_both = weights.w0 or options.return_stats
        return Terms(
            w0=weights.w0,
            w1=weights.w1,
            k0=weights.trained.k0,
            k1=weights.trained.k1,
            smoothing=self._smoothing(),
            z_loss=float(options.z_loss),
            js=weights.trained.js,
            beta=weights.beta,
            soften=1 / weights.temperature if needs_both else 1.0,
            gain_a=gain_a if needs_both else gain_a / weights.temperature,
            squash_a=squash_a,
            gain_b=gain_b / weights.temperature,
            squash_b=squash_b,
            share=self.share,
        )

    def _smoothing(self) -> float:
        smoothing = float(self.options.label_smoothing)
        if not smoothing or self.options.smoothing == "torch":
            return smoothing
        if self.vocab == 1:
            raise ValueError('smoothing="fairseq" needs at least 2 classes, and the vocabulary has 1')
        return smoothing * (int(self.vocab) / (int(self.vocab) - 1))


def check(inputs: Logits | Hidden, weigh: Weigh, given: Mapping[str, Any], is_slice: bool = False) -> Call:
    """Every check that one process can make alone. The tensors are plain ones."""
    weights = weigh()
    inputs.check(weights.second, is_slice)
    options = _options.parse(given, inputs.known_options()[weights.second])
    name, rows = inputs.rows()

    if inputs.target is None and weights.second in ("teacher", "top_k"):
        options = options._replace(ignore_index=None)
    else:
        _checks.check_target(inputs.target, name, rows)
    _checks.check_size(name, math.prod(rows.shape[:-1]), inputs.classes())

    if options.class_weight is not None:
        _check_class_weight(options.class_weight, weights, inputs, is_slice)
    if options.sharding == "vocab" and not is_slice:
        raise ValueError(
            'sharding="vocab" needs a weight that is a DTensor with Shard(0). '
            "For a plain tensor that holds this rank's classes, pass vocab_group instead"
        )
    return Call(inputs.target is not None, weights, options, vocab=inputs.classes())


def target_of(inputs: Logits | Hidden) -> Tensor:
    """As the kernels take it, in int64."""
    if inputs.target is not None:
        return inputs.target.long()
    _, rows = inputs.rows()
    return rows.new_zeros(rows.shape[:-1], dtype=torch.int64)


def refuse_weighted_divergence(weights: Weights) -> None:
    """For a loss that was given class weights."""
    if any(weights.trained):
        raise ValueError(
            "class_weight has no meaning for a divergence, and this loss has one. "
            'To weigh whole rows, pass reduction="none" and multiply by class_weight[target]'
        )


def _check_class_weight(class_weight: Tensor, weights: Weights, inputs: Logits | Hidden, is_slice: bool) -> None:
    refuse_weighted_divergence(weights)
    _checks.check_device("class_weight", class_weight, *inputs.rows())
    if not is_slice and len(class_weight) != inputs.classes():
        raise ValueError(f"class_weight has {len(class_weight)} weights, but there are {inputs.classes()} classes")


def gain_and_squash(scale: float, cap: float | None) -> tuple[float, float]:
    """cap·tanh(scale·z/cap) is gain·tanh(squash·z). With no cap, a squash of 0 stands for gain·z."""
    if cap is None:
        return float(scale), 0.0
    return float(cap), float(scale) / float(cap)
