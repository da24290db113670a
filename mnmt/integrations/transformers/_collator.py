"""The columns that hold CrossConST's copy or a teacher's best classes, and the collators that pad them."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from mnmt_kernels.loss.top_k import UNUSED

#: transformers' label for a position that is not trained. It also pads the columns below.
IGNORE = -100
#: For an encoder-decoder: the target, tokenised as a source.
COPY_SOURCE = "copy_input_ids"
#: For a causal LM: the prompt, with the target in place of the source and without the completion.
COPY_PROMPT = "copy_prompt_ids"
COPY_COLUMNS = (COPY_SOURCE, COPY_PROMPT)
#: A list of classes for each token that an example trains, and their log-probabilities under a teacher.
TEACHER_INDICES = "teacher_indices"
TEACHER_LOG_PROBS = "teacher_log_probs"
TEACHER_COLUMNS = (TEACHER_INDICES, TEACHER_LOG_PROBS)
#: No model takes these.
LOSS_COLUMNS = (*COPY_COLUMNS, *TEACHER_COLUMNS)


@dataclasses.dataclass(frozen=True)
class _Collator:
    collator: Callable[[list[Any]], Any]
    _columns: ClassVar[tuple[str, ...]]

    @property
    def tokenizer(self) -> Any:
        """The Trainer saves its collator's tokenizer with the model."""
        return getattr(self.collator, "tokenizer", None)

    def __call__(self, features: list[Any]) -> Any:
        if not isinstance(features[0], Mapping):
            return self.collator(features)
        columns = [column for column in self._columns if column in features[0]]
        if not columns:
            return self.collator(features)
        batch = self.collator([{key: value for key, value in row.items() if key not in columns} for row in features])
        for column in columns:
            batch[column] = self._padded(column, [row[column] for row in features])
        return batch

    def _padded(self, column: str, examples: list[Any]) -> Tensor:
        raise NotImplementedError


class CopyCollator(_Collator):
    """Wraps a collator, such as `DataCollatorForSeq2Seq`, and pads `copy_input_ids` or `copy_prompt_ids` for it."""

    _columns = COPY_COLUMNS

    def _padded(self, column: str, examples: list[Any]) -> Tensor:
        copies = [torch.as_tensor(example, dtype=torch.int64) for example in examples]
        return pad_sequence(copies, batch_first=True, padding_value=IGNORE)


class TopKCollator(_Collator):
    """Wraps a collator, and pads `teacher_indices` and `teacher_log_probs` for it to [B, tokens, k].

    Tokens may have different numbers of classes.
    """

    _columns = TEACHER_COLUMNS

    def _padded(self, column: str, examples: list[Any]) -> Tensor:
        dtype = torch.int64 if column == TEACHER_INDICES else torch.float32
        tokens = [torch.as_tensor(token, dtype=dtype) for example in examples for token in example]
        if any(token.dim() != 1 for token in tokens):
            raise ValueError(f"an example's {column} must hold a list of classes for each token that it trains")
        at_least_one_slot = torch.zeros(1, dtype=dtype)
        slots = pad_sequence([at_least_one_slot, *tokens], batch_first=True, padding_value=UNUSED)[1:]
        return pad_sequence(
            list(slots.split([len(example) for example in examples])), batch_first=True, padding_value=IGNORE
        )


def for_the_model(inputs: Mapping[str, Any]) -> dict[str, Any]:
    """A batch without the columns that only a loss reads."""
    return {key: value for key, value in inputs.items() if key not in LOSS_COLUMNS}
