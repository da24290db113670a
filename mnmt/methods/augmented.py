"""Cross-entropy on each true pair, plus α times that on the pair that back-translation made of it.

Unlike plain back-translation, it gives up no true pair.
"""

from collections.abc import Mapping

from mnmt.losses import linear_cross_entropy
from mnmt.training.examples import Example
from mnmt.training.method import Method
from mnmt.training.passes import OutputLayer, Pass, Result, States


class Augmented(Method):
    """Both passes read a pair that was not rewritten."""

    chosen_by = "objective"
    reads = ("alpha",)
    figures = (*Method.figures, "rewritten")

    def passes(self) -> dict[str, Pass]:
        return {"translation": Pass(read=Example.as_drawn), "rewritten": Pass()}

    def loss(self, states: Mapping[str, States], output: OutputLayer) -> Result:
        true = states["translation"]
        made = states["rewritten"]
        ce = Result.of(*linear_cross_entropy(true.decoder, output.weight, true.target, **output.options))
        rewritten, _ = linear_cross_entropy(made.decoder, output.weight, made.target, **output.options)
        alpha = 1.0 if self.stage.alpha is None else self.stage.alpha
        return Result(ce.loss + alpha * rewritten, {**ce.figures, "rewritten": rewritten})


METHOD = Augmented
