"""Where a model is told its languages.

| scheme  | source          | the decoder starts from |
|---------|-----------------|-------------------------|
| target  | `<to> x </s>`   | `</s>`                  |
| mbart25 | `x </s> <from>` | `<to>`                  |
| mbart50 | `<from> x </s>` | `</s> <to>`             |
| marian  | `<to> x </s>`   | `<pad>`                 |

NLLB and M2M100 have mBART-50's scheme. A Marian model of one target language has no tag for it.
"""

from typing import Any, Literal

import numpy as np

from mnmt.data.prepared import Integers
from mnmt.data.vocabulary import EOS, NO_TAG, PAD

Scheme = Literal["target", "mbart25", "mbart50", "marian"]
#: The most tokens that any scheme adds to a sentence's pieces: a tag and `</s>`.
ADDED_TOKENS = 2


def tags_source(scheme: Scheme) -> bool:
    """Whether the model must be told the source's language."""
    return scheme in ("mbart25", "mbart50")


def tagged_source(scheme: Scheme, pieces: Any, source_tag: int, target_tag: int) -> Integers:
    """The encoder's input: a sentence's pieces, with `</s>` and the scheme's tag."""
    if not tags_source(scheme):
        parts = [[] if target_tag == NO_TAG else [target_tag], pieces, [EOS]]
    elif scheme == "mbart25":
        parts = [pieces, [EOS, source_tag]]
    else:
        parts = [[source_tag], pieces, [EOS]]
    return np.concatenate(parts, dtype=np.int64, casting="unsafe")  # numpy takes an empty list for floats


def decoder_prefix(scheme: Scheme, target_tag: int) -> list[int]:
    """The tokens that the decoder is given before it predicts any."""
    prefixes = {"target": [EOS], "mbart25": [target_tag], "mbart50": [EOS, target_tag], "marian": [PAD]}
    return prefixes[scheme]
