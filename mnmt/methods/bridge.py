"""Two passes with one target: p from the true source, and q from the source that back-translation made for it.

The loss is (CE(p) + CE(q)) / 2 + α·(KL(p‖q) + KL(q‖p)) / 2. Unlike plain back-translation, it gives up no true pair.
"""

from collections.abc import Mapping
from typing import cast

from mnmt.data.corpus import DataSettings
from mnmt.losses import linear_consistency_loss
from mnmt.methods.back_translation import BackTranslation
from mnmt.training.examples import Example
from mnmt.training.method import Method
from mnmt.training.passes import OutputLayer, Pass, Result, States


class Bridge(Method):
    """Both passes of a pair that was not rewritten read its true source, and differ in their dropout as in R-Drop."""

    chosen_by = "objective"
    reads = ("alpha",)

    def check(self, data: DataSettings, table: str) -> None:
        made = cast(BackTranslation.Keys, self.stage).back_translation
        if made and made.forward_share:
            raise ValueError(
                f"{table}.back_translation.forward_share makes targets, which objective = 'bridge' cannot "
                "compare with the true ones. Use objective = 'augmented'"
            )

    def passes(self) -> dict[str, Pass]:
        return {"translation": Pass(read=Example.as_drawn), "rewritten": Pass()}

    def loss(self, states: Mapping[str, States], output: OutputLayer) -> Result:
        alpha = 0.25 if self.stage.alpha is None else self.stage.alpha
        loss, stats = linear_consistency_loss(
            states["translation"].decoder,
            states["rewritten"].decoder,
            output.weight,
            states["translation"].target,
            ce_weights=(0.5, 0.5),
            kl_weights=(alpha / 2, alpha / 2),
            **output.options_at(),
        )
        return Result.of(loss, stats)


METHOD = Bridge
