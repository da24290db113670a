"""A model's weights for a vocabulary that has gained languages or characters."""

from collections.abc import Mapping

import torch
from torch import Tensor

from mnmt.data.corpus import NewLanguage
from mnmt.data.vocabulary import NO_TAG, Vocabulary
from mnmt.model.folder import Model


def grown_weights(model: Model, vocabulary: Vocabulary, languages: Mapping[str, NewLanguage]) -> dict[str, Tensor]:
    """`vocabulary` is the model's own, followed by new tags and pieces.

    A new piece starts as a copy of `<unk>`. Until it is trained it is then never output, as `<unk>` is not (see
    `Model.never_output`), so the model translates old text as before.
    """
    old = model.vocabulary
    weights = model.network.state_dict()
    if len(vocabulary) == len(old):
        return weights
    for name in {"embedding.weight", "output_bias"} & weights.keys():
        table = weights[name]
        grown = torch.cat([table, table[[old.unk] * (len(vocabulary) - len(old))]])
        for language, settings in languages.items():
            if vocabulary.names(language) and not old.names(language):
                grown[vocabulary.tag(language)] = table[_rows_like(old, settings.like)].mean(0)
        weights[name] = grown
    return weights


def _rows_like(vocabulary: Vocabulary, like: str | None) -> list[int]:
    """A new tag starts as the mean of these: the tag of `like`, or else all tags. A Marian model may have none."""
    tags = vocabulary.codes.values() if like is None else [vocabulary.tag(like)]
    return [tag for tag in tags if tag != NO_TAG] or [vocabulary.unk]
