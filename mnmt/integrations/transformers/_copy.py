"""CrossConST's two passes as one batch: the translations, then the copies, which read the target as their source."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mnmt.integrations.transformers import _passes
from mnmt.integrations.transformers._collator import COPY_PROMPT, COPY_SOURCE, IGNORE
from mnmt.integrations.transformers._models import is_causal
from mnmt.integrations.transformers._passes import Passes

# The encoder-decoders whose labels hold a language token, and so are a valid source as they are.
_LABELS_ARE_A_SOURCE = ("mbart", "m2m_100")


def translation_and_copy(core: Any, inputs: Mapping[str, Any], language_first: bool | None) -> Passes:
    """Both passes, of a batch that is padded on the right. `language_first` is that of `compute_crossconst_loss`."""
    given = _passes.given_columns(inputs)
    if not is_causal(core):
        return _encoder_decoder_passes(core, given, language_first)
    if language_first:
        raise ValueError("language_first is for encoder-decoders. A causal LM's prompt names the language: omit it")
    return _causal_passes(core, given)


def _encoder_decoder_passes(core: Any, given: dict[str, Tensor], language_first: bool | None) -> Passes:
    _passes.check_columns(given, _passes.ENCODER_DECODER_COLUMNS)
    labels_are_a_source = core.config.model_type in _LABELS_ARE_A_SOURCE
    if COPY_SOURCE not in given and not labels_are_a_source:
        raise ValueError(
            f"{type(core).__name__} needs {COPY_SOURCE} in the batch: each target, tokenised as a source, after the "
            f"same prefix or >>xx<< tag as its source. Add it beside the labels: "
            f'{COPY_SOURCE} = tokenizer(prefix + target)["input_ids"].'
        )
    labels = given["labels"]
    pad = core.config.pad_token_id
    copy = given.get(COPY_SOURCE, labels)
    _check_rows(COPY_SOURCE, copy, given["input_ids"])
    copy = copy.masked_fill(copy == IGNORE, pad)
    copy = copy.gather(1, _passes.real_first(copy != pad))

    decoder_arguments = _passes.same_pass_twice(core, given).arguments
    arguments = decoder_arguments | _stack(given, copy=copy, copy_mask=copy != pad, pad=pad)

    no_kl = None
    if language_first or (language_first is None and labels_are_a_source):
        no_kl = torch.zeros_like(labels, dtype=torch.bool)
        no_kl[:, 0] = True if language_first else _starts_with_language(core, labels)
    return Passes(arguments=arguments, target=labels, no_kl=no_kl)


def _starts_with_language(core: Any, labels: Tensor) -> Tensor:
    """For each row, whether it is `lang y </s>` (mBART-50, M2M100, NLLB) and not `y </s> lang` (mBART-25)."""
    real = (labels != IGNORE) & (labels != core.config.pad_token_id)
    positions = torch.arange(labels.shape[1], device=labels.device)
    last = torch.where(real, positions, 0).amax(1, keepdim=True)
    before_last = labels.gather(1, (last - 1).clamp(min=0)).squeeze(1)
    return before_last != core.config.eos_token_id


def _causal_passes(core: Any, given: dict[str, Tensor]) -> Passes:
    """A row is `prompt completion`, and its copy is `copy_prompt completion`, padded on the right.

    The completion runs from the row's first label to its end.
    """
    _passes.check_columns(given, _passes.CAUSAL_COLUMNS)
    if COPY_PROMPT not in given:
        raise ValueError(
            f"{type(core).__name__} needs {COPY_PROMPT} in the batch: each prompt with the target in place of the "
            "source, and without the completion. Add it beside the labels: "
            f'{COPY_PROMPT} = tokenizer(prompt_for(target))["input_ids"].'
        )
    tokens = given["input_ids"]
    copy_prompt = given[COPY_PROMPT]
    _check_rows(COPY_PROMPT, copy_prompt, tokens)

    real = given.get("attention_mask", torch.ones_like(tokens)).bool()
    labelled = given["labels"] != IGNORE
    from_first_label = labelled.cumsum(1) > 0
    in_completion = from_first_label & real
    in_copy_prompt = copy_prompt != IGNORE
    if (labelled & ~real).any() or not (real & ~from_first_label).any(1).all():
        raise ValueError("CrossConST compares the completions alone: set the labels to -100 on the prompt and padding")
    if not in_copy_prompt.any(1).all():
        raise ValueError(f"a row's {COPY_PROMPT} is empty, so nothing would predict its completion's first token")

    # Side by side, the two are the copy with holes in it. The holes move to the right.
    holed = torch.cat([copy_prompt.to(tokens.dtype), tokens], dim=1)
    kept = torch.cat([in_copy_prompt, in_completion], dim=1)
    length = int(kept.sum(1).max())
    order = _passes.real_first(kept)[:, :length]
    copy_mask = kept.gather(1, order)
    pad = _padding_token(core)
    copy = holed.gather(1, order).masked_fill(~copy_mask, pad)

    # Position t predicts token t + 1. In the copy, that is predicted by the last token kept up to t.
    second_positions = kept.cumsum(1)[:, copy_prompt.shape[1] :] - 1
    return Passes(
        arguments=_stack(given, copy=copy, copy_mask=copy_mask, pad=pad),
        target=_passes.target_of(core, given),
        second_positions=second_positions,
    )


def _padding_token(core: Any) -> int:
    """Many causal LMs name none. Any token will do, since it is masked and follows all that are read."""
    pad = getattr(core.config.get_text_config(), "pad_token_id", None)
    return 0 if pad is None or pad < 0 else pad


def _check_rows(name: str, copy: Tensor, source: Tensor) -> None:
    if copy.dim() != 2 or len(copy) != len(source):
        raise ValueError(f"{name} has shape {tuple(copy.shape)}, but input_ids has {tuple(source.shape)}")


def _stack(given: dict[str, Tensor], *, copy: Tensor, copy_mask: Tensor, pad: int) -> dict[str, Tensor]:
    """`input_ids` and `attention_mask` with the copies' rows below, both padded on the right to one length."""
    source = given["input_ids"]
    mask = given.get("attention_mask", torch.ones_like(source))
    length = max(source.shape[1], copy.shape[1])

    def padded(rows: Tensor, fill: int) -> Tensor:
        return F.pad(rows, (0, length - rows.shape[1]), value=fill)

    return {
        "input_ids": torch.cat([padded(source, pad), padded(copy.to(source.dtype), pad)]),
        "attention_mask": torch.cat([padded(mask, 0), padded(copy_mask.to(mask.dtype), 0)]),
    }
