"""One batch that holds both passes: the sources, then their targets' copies."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from mnmt.integrations.transformers._families import Family

IGNORE = -100
COPY = "copy_input_ids"
_REQUIRED = ("input_ids", "labels")
_KNOWN = (*_REQUIRED, "attention_mask", "decoder_input_ids", "decoder_attention_mask", COPY)


@dataclasses.dataclass(frozen=True)
class CopyCollator:
    """Wraps a collator, such as `DataCollatorForSeq2Seq`, and pads the `copy_input_ids` that it would not."""

    collator: Callable[[list[Any]], Any]

    @property
    def tokenizer(self) -> Any:
        """The Trainer saves its collator's tokenizer with the model."""
        return getattr(self.collator, "tokenizer", None)

    def __call__(self, features: list[Any]) -> Any:
        if not isinstance(features[0], Mapping) or COPY not in features[0]:
            return self.collator(features)
        batch = self.collator([{key: value for key, value in row.items() if key != COPY} for row in features])
        copies = [torch.as_tensor(row[COPY], dtype=torch.int64) for row in features]
        batch[COPY] = pad_sequence(copies, batch_first=True, padding_value=IGNORE)
        return batch


def both_passes(core: Any, family: Family, inputs: Mapping[str, Any]) -> dict[str, Tensor]:
    """The model's arguments, with twice the batch's rows."""
    given = {key: value for key, value in inputs.items() if value is not None}
    if wrong := [key for key in _REQUIRED if key not in given] + [key for key in given if key not in _KNOWN]:
        raise ValueError(
            f"the batch needs {' and '.join(_REQUIRED)}, and may hold only {', '.join(_KNOWN)}; "
            f"missing or unknown: {', '.join(wrong)}"
        )
    if COPY not in given and not family.copies_labels:
        raise ValueError(
            f"{type(core).__name__} needs {COPY} in the batch: each target, tokenised as a source, after the same "
            f"prefix or >>xx<< tag as its source. Add it beside the labels: "
            f'{COPY} = tokenizer(prefix + target)["input_ids"].'
        )
    source, labels, pad = given["input_ids"], given["labels"], core.config.pad_token_id
    copy = given.get(COPY, labels)
    if copy.dim() != 2 or len(copy) != len(source):
        raise ValueError(f"{COPY} has shape {tuple(copy.shape)}, but input_ids has {tuple(source.shape)}")
    copy = copy.masked_fill(copy == IGNORE, pad)
    mask = given.get("attention_mask", torch.ones_like(source))
    decoder_input = given["decoder_input_ids"] if "decoder_input_ids" in given else _decoder_input(core, labels)

    length = max(source.shape[1], copy.shape[1])

    def stack(first: Tensor, second: Tensor, fill: int) -> Tensor:
        return torch.cat([F.pad(x.to(first.dtype), (0, length - x.shape[1]), value=fill) for x in (first, second)])

    both = {
        "input_ids": stack(source, copy, pad),
        "attention_mask": stack(mask, copy != pad, 0),
        "decoder_input_ids": decoder_input.repeat(2, 1),
    }
    if "decoder_attention_mask" in given:
        both["decoder_attention_mask"] = given["decoder_attention_mask"].repeat(2, 1)
    return both


def starts_with_language(core: Any, labels: Tensor) -> Tensor:
    """For each row, whether it is `lang y </s>` (mBART-50, M2M100, NLLB) and not `y </s> lang` (mBART-25)."""
    real = (labels != IGNORE) & (labels != core.config.pad_token_id)
    last = (real * torch.arange(labels.shape[1], device=labels.device)).argmax(1, keepdim=True)
    before_last = labels.gather(1, (last - 1).clamp(min=0)).squeeze(1)
    return before_last != core.config.eos_token_id


def _decoder_input(core: Any, labels: Tensor) -> Tensor:
    if hasattr(core, "prepare_decoder_input_ids_from_labels"):
        return core.prepare_decoder_input_ids_from_labels(labels)
    shifted = F.pad(labels[:, :-1], (1, 0), value=core.config.decoder_start_token_id)  # M2M100
    return shifted.masked_fill(shifted == IGNORE, core.config.pad_token_id)
