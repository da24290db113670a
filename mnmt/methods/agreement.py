"""The AT of Gu and Feng (2022): reading a mix of a pair, the decoder must predict alike from either's states."""

from collections.abc import Mapping

import numpy as np

from mnmt.losses import linear_consistency_loss
from mnmt.training.examples import Example
from mnmt.training.method import Method
from mnmt.training.passes import OutputLayer, Pass, Result, States

# The paper draws a probability from Beta(6, 3) at each position, and then tosses a coin with it. That is the same as
# one toss with the distribution's mean.
TARGET_SHARE = 6 / (6 + 3)


def mixed(example: Example) -> Example:
    """Each position of the target is the source's piece or the target's. The longer sentence is cut to the shorter."""
    length = min(len(example.x), len(example.y))
    is_target = np.random.default_rng(example.seed).random(length) < TARGET_SHARE
    return example._replace(y=np.where(is_target, example.y[:length], example.x[:length]))


def _mixed_copy(example: Example) -> Example:
    return example.as_copy()._replace(y=mixed(example).y)


class Agreement(Method):
    """Half the KL in both directions, summed over the tokens. The target's encoder states get no gradient."""

    chosen_by = "terms"

    def passes(self) -> dict[str, Pass]:
        return {
            "copy": Pass(read=Example.as_copy, gradient=False, decodes=False),
            "mix_on_source": Pass(read=mixed, memory="translation"),
            "mix_on_target": Pass(read=_mixed_copy, memory="copy", detach_memory=True),
        }

    def loss(self, states: Mapping[str, States], output: OutputLayer) -> Result:
        on_source = states["mix_on_source"]
        loss, _ = linear_consistency_loss(
            on_source.decoder,
            states["mix_on_target"].decoder,
            output.weight,
            on_source.target,
            ce_weights=(0, 0),
            kl_weights=(0.5, 0.5),
            **output.options_at(self.stage.terms["agreement"]),
        )
        return Result(loss)


METHOD = Agreement
