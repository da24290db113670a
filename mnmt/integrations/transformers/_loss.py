"""CrossConST's loss for one batch of a transformers model."""

import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from typing_extensions import Unpack

from mnmt.integrations.transformers import _batch, _families
from mnmt.losses import crossconst_loss, linear_crossconst_loss
from mnmt.losses._options import PairedLinearOptions
from mnmt.losses._reduction import LossResult


def compute_crossconst_loss(
    model: nn.Module,
    inputs: Mapping[str, Any],
    *,
    alpha: float = 0.25,
    fuse: bool = True,
    language_first: bool | None = None,
    **options: Unpack[PairedLinearOptions],
) -> LossResult:
    """Runs the translation and the copy through `model` as one batch, and returns CE + alpha·KL.

    Args:
        model: mBART, M2M100, NLLB, Marian, T5 or mT5, *with* its wrappers (DDP, Accelerate, PEFT).
        inputs: a batch as `DataCollatorForSeq2Seq` makes it. Marian and T5 also need `copy_input_ids`.
        fuse: never hold the logits. A model that cannot be fused gets the same loss from its logits, and a warning.
        language_first: whether the labels begin with a language token, which gets no KL. None decides by the
            family and by where the labels have their `</s>`.
        options: those of `linear_crossconst_loss`.
    """
    core, family = _families.find_core(model)
    arguments = _batch.both_passes(core, family, inputs)
    labels = inputs["labels"]
    no_kl = None
    if language_first or (language_first is None and family.copies_labels):
        no_kl = torch.zeros_like(labels, dtype=torch.bool)
        no_kl[:, 0] = language_first or _batch.starts_with_language(core, labels)

    def sides(both: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        first, copy = both.chunk(2)
        if no_kl is not None:  # KL(p‖p) is 0, and so is its gradient
            copy = torch.where(no_kl.to(both.device)[..., None], first, copy)
        return first, copy, labels.to(both.device)

    if fuse and (reason := _families.obstacle_to_fusing(model, core, family)):
        message = f"mnmt computes this model's loss from its full logits, because {reason}. fuse=False silences this."
        warnings.warn(message, RuntimeWarning, stacklevel=1)
        fuse = False
    if not fuse:
        logits, copy, target = sides(model(**arguments, use_cache=False, return_dict=True).logits)
        shared: dict[str, Any] = dict(options)
        shared.pop("memory_budget", None)
        return crossconst_loss(
            logits, copy.detach() if shared.pop("detach_paired", False) else copy, target, alpha=alpha, **shared
        )

    results = []

    # The loss is taken from inside the model's own forward, so DDP, autocast and T5's scaling all apply. The output
    # layer is then left no positions to project, and its empty result shows DDP every parameter that the loss uses.
    def intercept(head: nn.Linear, head_inputs: tuple[Tensor]) -> tuple[Tensor]:
        hidden, copy, target = sides(head_inputs[0])
        bias = _bias(core, head)
        results.append(linear_crossconst_loss(hidden, copy, head.weight, target, bias=bias, alpha=alpha, **options))
        return (head_inputs[0][:, :0],)

    with core.lm_head.register_forward_pre_hook(intercept):
        model(**arguments, use_cache=False, return_dict=True)
    (result,) = results
    return result


def _bias(core: Any, head: nn.Linear) -> Tensor | None:
    if not hasattr(core, "final_logits_bias"):
        return head.bias
    bias = core.final_logits_bias[0].to(head.weight.dtype)
    return bias if head.bias is None else bias + head.bias
