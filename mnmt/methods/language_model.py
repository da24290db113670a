"""LM pretraining (Gu et al., 2019): the decoder learns the target text, with no source sentence."""

from mnmt.training.examples import Example
from mnmt.training.objectives import CrossEntropy
from mnmt.training.passes import Pass


def _without_source(example: Example) -> Example:
    return example._replace(source_tag=example.target_tag, x=example.x[:0])


class LanguageModel(CrossEntropy):
    """The encoder reads only the tag and `</s>`, which is how the decoder is told its language."""

    is_for_zero_shot = True

    def passes(self) -> dict[str, Pass]:
        return {"translation": Pass(read=_without_source)}


METHOD = LanguageModel
