"""Where a model is told its languages.

| scheme  | source          | the decoder starts from |
|---------|-----------------|-------------------------|
| target  | `<to> x </s>`   | `</s>`                  |
| mbart25 | `x </s> <from>` | `<to>`                  |
| mbart50 | `<from> x </s>` | `</s> <to>`             |
"""

from typing import Any, Literal

import numpy as np

from mnmt.data.prepared import Integers
from mnmt.data.vocabulary import EOS

Scheme = Literal["target", "mbart25", "mbart50"]


def tagged_source(scheme: Scheme, pieces: Any, source_tag: int, target_tag: int) -> Integers:
    """The encoder's input: a sentence's pieces, with `</s>` and the scheme's tag."""
    if scheme == "mbart25":
        return np.concatenate((pieces, [EOS, source_tag]), dtype=np.int64, casting="unsafe")
    tag = target_tag if scheme == "target" else source_tag
    return np.concatenate(([tag], pieces, [EOS]), dtype=np.int64, casting="unsafe")  # an empty list is floats


def decoder_prefix(scheme: Scheme, target_tag: int) -> list[int]:
    """The tokens that the decoder is given before it predicts any."""
    return {"target": [EOS], "mbart25": [target_tag], "mbart50": [EOS, target_tag]}[scheme]
