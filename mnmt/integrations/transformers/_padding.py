"""Moves a batch's padding to the right, where no model can tell that it is there.

On the left it shifts the tokens' positions, which a model with absolute ones reads, and it would have to predict a
row's first token. `position_ids` would not do, since many models take none.
"""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from mnmt.integrations.transformers import _passes
from mnmt.integrations.transformers._collator import IGNORE, LOSS_COLUMNS
from mnmt.integrations.transformers._models import is_causal
from mnmt.losses import TokenStats

_LABELS = ("labels", "shift_labels")
_DECODER_COLUMNS = ("labels", "decoder_input_ids", "decoder_inputs_embeds", "decoder_attention_mask")


@dataclasses.dataclass(frozen=True)
class RightPadded:
    """A batch, and the way back to the places that its labels had."""

    columns: dict[str, Any]
    #: [B, T]. Where each of the labels' given places has gone. None if none has moved.
    places: Tensor | None = None

    def put_back(self, result: Any) -> Any:
        """Puts whatever a loss or a model returned for each token where the given batch had that token."""
        if self.places is None:
            return result
        if isinstance(result, tuple):
            return tuple(map(self.put_back, result))
        if isinstance(result, TokenStats):
            return TokenStats(**{name: self.put_back(value) for name, value in vars(result).items()})
        return _reordered(result, self.places) if _is_like(result, self.places) else result


def on_the_right(core: Any, inputs: Mapping[str, Any], ignore_index: int | None = IGNORE) -> RightPadded:
    """A batch that is padded on the right, or that states its own positions, stays as it is."""
    columns = _passes.given_columns(inputs)
    places = None
    tokens = columns.get("input_ids", columns.get("inputs_embeds"))
    mask = columns.get("attention_mask")
    if "position_ids" not in columns and isinstance(mask, Tensor) and _is_like(tokens, mask):
        others = LOSS_COLUMNS if is_causal(core) else (*LOSS_COLUMNS, *_DECODER_COLUMNS)
        places = _move(columns, [name for name in columns if name not in others], mask != 0, IGNORE)
    if not is_causal(core):
        places = _move_in_decoder(core, columns, IGNORE if ignore_index is None else ignore_index)
    return RightPadded(columns, places)


def _move_in_decoder(core: Any, columns: dict[str, Any], ignored: int) -> Tensor | None:
    """A collator gives the decoder no mask. It pads the labels, and shifts them, padding and all, into its input."""
    labels = columns.get("labels")
    if labels is None or (labels[:, :1] != ignored).all():
        return None
    from_first_label = (labels != ignored).cumsum(1) > 0
    given = columns.get("decoder_input_ids", columns.get("decoder_inputs_embeds"))
    if given is None or torch.equal(given, _passes.decoder_input(core, labels)):
        columns.pop("decoder_input_ids", None)  # it is made again from the labels, and then needs no mask
        columns.pop("decoder_attention_mask", None)
        return _move(columns, ["labels"], from_first_label, ignored)
    if "decoder_attention_mask" not in columns:
        return None  # the labels skip a prefix that the decoder does read
    return _move(columns, _DECODER_COLUMNS, from_first_label | (columns["decoder_attention_mask"] != 0), ignored)


def _move(columns: dict[str, Any], names: Iterable[str], real: Tensor, ignored: int) -> Tensor | None:
    """Puts the `real` [B, T] tokens first, in those of these columns that have an entry for each. Returns `places`."""
    if not (real[:, 1:] & ~real[:, :-1]).any():
        return None
    order = _passes.real_first(real)
    is_in_the_way = ~real & (real.cumsum(1) < real.sum(1, keepdim=True))
    for name in names:
        if _is_like(columns.get(name), real):
            column = columns[name].masked_fill(is_in_the_way, ignored) if name in _LABELS else columns[name]
            columns[name] = _reordered(column, order)
    return order.argsort(1)


def _is_like(value: object, tokens: Tensor) -> bool:
    """Whether it has an entry for each of the `tokens` [B, T]."""
    return isinstance(value, Tensor) and tokens.dim() == 2 and value.shape[:2] == tokens.shape


def _reordered(column: Tensor, order: Tensor) -> Tensor:
    rows = torch.arange(len(column), device=column.device)
    return column[rows[:, None], order.to(column.device)]
