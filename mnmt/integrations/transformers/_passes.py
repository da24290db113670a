"""From a collator's batch to the model's arguments, for one pass over it or for the same pass twice."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mnmt.integrations.transformers._collator import IGNORE, LOSS_COLUMNS, for_the_model
from mnmt.integrations.transformers._models import is_causal

_REQUIRED = ("input_ids", "labels")
CAUSAL_COLUMNS = (*_REQUIRED, "attention_mask")
ENCODER_DECODER_COLUMNS = (*CAUSAL_COLUMNS, "decoder_input_ids", "decoder_attention_mask")


@dataclasses.dataclass(frozen=True)
class Passes:
    """What the model reads and what it should predict, for a batch of B rows and T positions."""

    #: For the model's forward. With two passes each has 2B rows, and the first pass's come first.
    arguments: dict[str, Any]
    #: [B, T]. The token that each position of the first pass predicts.
    target: Tensor
    #: [B, T]. The position of the second pass that predicts the same token. None if it is the same position.
    second_positions: Tensor | None = None
    #: [B, T]. True where the passes are not to be compared. None if they are compared everywhere.
    no_kl: Tensor | None = None

    def sides(self, states: Tensor) -> tuple[Tensor, Tensor]:
        """Splits two passes' hidden states or logits into two [B, T, ...] that are aligned with `target`."""
        first, second = states.chunk(2)
        if self.second_positions is not None:
            rows = torch.arange(len(second), device=states.device)
            first = first[:, : self.target.shape[1]]
            second = second[rows[:, None], self.second_positions.to(states.device)]
        if self.no_kl is not None:  # KL(p‖p) is 0, and so is its gradient
            second = torch.where(self.no_kl.to(states.device)[..., None], first, second)
        return first, second


def one_pass(core: Any, inputs: Mapping[str, Any]) -> Passes:
    """The batch as the model's own loss would read it. Any column that the model takes is handed on."""
    arguments = for_the_model(given_columns(inputs))
    if "labels" not in arguments:
        raise ValueError(f"the batch needs labels, and has only {', '.join(arguments)}")
    target = target_of(core, arguments)
    labels = arguments.pop("labels")
    arguments.pop("shift_labels", None)
    if not is_causal(core) and "decoder_input_ids" not in arguments:
        arguments["decoder_input_ids"] = decoder_input(core, labels)
    return Passes(arguments=arguments, target=target)


def same_pass_twice(core: Any, inputs: Mapping[str, Any]) -> Passes:
    """R-Drop's two passes, which differ only in the dropout that they draw."""
    columns = (*CAUSAL_COLUMNS, "token_type_ids") if is_causal(core) else ENCODER_DECODER_COLUMNS
    check_columns(inputs, columns)
    once = one_pass(core, inputs)
    arguments = {key: torch.cat([value, value]) for key, value in once.arguments.items()}
    return Passes(arguments=arguments, target=once.target)


def target_of(core: Any, inputs: Mapping[str, Any]) -> Tensor:
    """[B, T]. The token that each position predicts. A causal LM's position t predicts label t + 1."""
    if not is_causal(core):
        return inputs["labels"]
    if inputs.get("shift_labels") is not None:
        return inputs["shift_labels"]
    return F.pad(inputs["labels"][:, 1:], (0, 1), value=IGNORE)


def given_columns(inputs: Mapping[str, Any]) -> dict[str, Any]:
    """The batch without the columns that a collator set to None."""
    return {key: value for key, value in inputs.items() if value is not None}


def check_columns(inputs: Mapping[str, Any], known: Sequence[str]) -> None:
    """Refuses a batch from which no second pass can be made."""
    given = given_columns(inputs)
    missing = [key for key in _REQUIRED if key not in given]
    unknown = [key for key in given if key not in (*known, *LOSS_COLUMNS)]
    if missing or unknown:
        raise ValueError(
            f"a second pass needs {' and '.join(_REQUIRED)}, one example a row as DataCollatorForSeq2Seq pads them, "
            f"and the model's inputs may be only {', '.join(known)}; missing or unknown: {', '.join(missing + unknown)}"
        )


def real_first(real: Tensor) -> Tensor:
    """[B, T]. The order that takes each row's `real` tokens first, as they come, and then the others."""
    return real.to(torch.int8).argsort(dim=1, descending=True, stable=True)


def decoder_input(core: Any, labels: Tensor) -> Tensor:
    """The labels, shifted as this encoder-decoder shifts them."""
    if hasattr(core, "prepare_decoder_input_ids_from_labels"):
        return core.prepare_decoder_input_ids_from_labels(labels)
    shifted = F.pad(labels[:, :-1], (1, 0), value=core.config.decoder_start_token_id)  # M2M100
    return shifted.masked_fill(shifted == IGNORE, core.config.pad_token_id)
