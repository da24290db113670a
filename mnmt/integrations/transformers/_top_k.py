"""A teacher's best classes as columns of the data: how they are made, and where in a batch they belong."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from mnmt.integrations.transformers import _forward, _head, _models, _padding, _passes
from mnmt.integrations.transformers._collator import IGNORE, TEACHER_COLUMNS, TEACHER_INDICES, TEACHER_LOG_PROBS
from mnmt.integrations.transformers._fusing import find_head
from mnmt.losses import TopK, linear_top_k
from mnmt.losses._top_k import check_k_and_temperature
from mnmt_kernels.loss.top_k import UNUSED


def compute_top_k(
    teacher: nn.Module, inputs: Mapping[str, Any], k: int, *, temperature: float = 1.0, fuse: bool = True
) -> list[dict[str, Tensor]]:
    """For each example of a batch, the columns that stand in for `teacher` in distillation at this `temperature`.

    `teacher_indices` and `teacher_log_probs` are [the tokens that the example trains, k], on the CPU. The teacher runs
    with no dropout or gradient. The other arguments are those of `compute_distillation_loss`.
    """
    core = _models.find_core(teacher)
    passes = _passes.one_pass(core, _padding.on_the_right(core, inputs).columns)
    arguments = _head.on_device_of(core, passes.arguments)
    counted = (passes.target != IGNORE).cpu()
    with torch.no_grad(), _forward.evaluating(teacher):
        head = find_head(teacher, core, arguments, "the teacher's") if fuse else None
        if head is None:
            logits = _head.call(teacher, arguments).logits[counted]
            check_k_and_temperature(k, logits.shape[1], temperature)
            log_probs, indices = (logits.float() / temperature).log_softmax(1).topk(k)
        else:
            found = _forward.projection_of(teacher, head, arguments)
            options = {"bias": found.bias, "temperature": temperature, **vars(head.transform)}
            indices, log_probs = linear_top_k(found.hidden[counted], found.weight, k, **options)
    tokens = counted.sum(1).tolist()
    examples = zip(indices.cpu().split(tokens), log_probs.cpu().split(tokens), strict=True)
    return [dict(zip(TEACHER_COLUMNS, example, strict=True)) for example in examples]


def at_positions(columns: Mapping[str, Any], counted: Tensor) -> TopK:
    """The padded columns as two [B, T, k], with each example's entries at its `counted` [B, T] positions."""
    if any(name not in columns for name in TEACHER_COLUMNS):
        raise ValueError(
            f"distillation needs a teacher, or the columns {' and '.join(TEACHER_COLUMNS)} that compute_top_k makes, "
            f"and the batch has only {', '.join(columns)}"
        )
    indices = columns[TEACHER_INDICES].to(counted.device)
    log_probs = columns[TEACHER_LOG_PROBS].to(counted.device)
    if indices.dim() != 3 or indices.shape != log_probs.shape or len(indices) != len(counted):
        raise ValueError(
            f"{TEACHER_INDICES} has shape {tuple(indices.shape)} and {TEACHER_LOG_PROBS} {tuple(log_probs.shape)}, but "
            f"both must be ({len(counted)}, tokens, k), as TopKCollator pads them"
        )
    is_given = indices[..., 0] != IGNORE
    for example, (given, trained) in enumerate(zip(is_given.sum(1).tolist(), counted.sum(1).tolist(), strict=True)):
        if given != trained:
            raise ValueError(
                f"example {example} of the batch trains {trained} tokens, but has {TEACHER_INDICES} for {given}. Give "
                "one entry for each label that is not ignored, except a label on a causal LM's very first token"
            )
    shape = (*counted.shape, indices.shape[2])
    top = TopK(indices.new_full(shape, UNUSED), log_probs.new_zeros(shape))
    top.indices[counted] = indices[is_given]
    top.log_probs[counted] = log_probs[is_given]
    return top
