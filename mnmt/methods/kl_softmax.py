"""KL-Softmax (Pham et al., 2019): CE(p) + α·KL(p‖q) as in CrossConST, but the KL trains the encoder alone."""

from collections.abc import Mapping

from mnmt.losses import linear_consistency_loss
from mnmt.training.examples import Example
from mnmt.training.method import Method
from mnmt.training.objectives import CrossEntropy
from mnmt.training.passes import OutputLayer, Pass, Result, States


class KLSoftmax(Method):
    """The KL has two decoder passes of its own, in which the decoder and the output layer are constants."""

    chosen_by = "objective"
    reads = ("alpha",)

    def passes(self) -> dict[str, Pass]:
        return {
            "translation": Pass(),
            "copy": Pass(read=Example.as_copy, decodes=False),
            "fixed_translation": Pass(memory="translation", trains_decoder=False),
            "fixed_copy": Pass(read=Example.as_copy, memory="copy", trains_decoder=False),
        }

    def loss(self, states: Mapping[str, States], output: OutputLayer) -> Result:
        translation = states["translation"]
        ce = CrossEntropy(self.stage).loss(states, output)
        fixed = output.detached()
        kl, _ = linear_consistency_loss(
            states["fixed_translation"].decoder,
            states["fixed_copy"].decoder,
            fixed.weight,
            translation.target,
            ce_weights=(0, 0),
            kl_weights=(1, 0),
            **fixed.options,
        )
        alpha = 0.25 if self.stage.alpha is None else self.stage.alpha
        return Result(ce.loss + alpha * kl, {**ce.figures, "kl": kl})


METHOD = KLSoftmax
