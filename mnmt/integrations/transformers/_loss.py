"""CrossConST, R-Drop and distillation, for one batch of a transformers model."""

import warnings
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from typing_extensions import Unpack

from mnmt import losses
from mnmt.integrations.transformers import _copy, _forward, _head, _models, _padding, _passes, _top_k
from mnmt.integrations.transformers._collator import IGNORE
from mnmt.integrations.transformers._fusing import find_head
from mnmt.integrations.transformers._head import Head
from mnmt.integrations.transformers._passes import Passes
from mnmt.losses._options import LinearDistillationOptions, PairedLinearOptions
from mnmt.losses._reduction import LossResult

_MEASURED_OPTIONS = ("logit_scale", "softcap", "teacher_logit_scale", "teacher_softcap")
_LINEAR_OPTIONS = ("memory_budget", "drop_ignored", "dense", "detach_paired", "sharding")

_checked_for_dropout: weakref.WeakSet[nn.Module] = weakref.WeakSet()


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
        model: a causal LM or an encoder-decoder, *with* its wrappers (DDP, FSDP2, Accelerate, PEFT).
        inputs: a batch as `DataCollatorForSeq2Seq` makes it. A causal LM also needs `copy_prompt_ids`, and an
            encoder-decoder other than mBART, M2M100 and NLLB needs `copy_input_ids`.
        fuse: never hold the logits. A model that cannot be fused gets the same loss from its logits, and a warning.
        language_first: whether an encoder-decoder's labels begin with a language token, which gets no KL. None
            decides by the family and by where the labels have their `</s>`.
        options: those of `linear_crossconst_loss`.
    """
    core = _models.find_core(model)
    _check_options(core, options)
    batch = _padding.on_the_right(core, inputs, options.get("ignore_index", IGNORE))
    passes = _copy.translation_and_copy(core, batch.columns, language_first)
    head = find_head(model, core, passes.arguments) if fuse else None
    loss = losses.crossconst_loss if head is None else losses.linear_crossconst_loss

    def loss_of(states: Tensor) -> Any:
        translation, copy = passes.sides(states)
        return _paired_loss(loss, head, translation, copy, passes.target, alpha=alpha, **options)

    return batch.put_back(_forward.run(model, core, head, passes, loss_of=loss_of, options=options))


def compute_rdrop_loss(
    model: nn.Module,
    inputs: Mapping[str, Any],
    *,
    alpha: float = 5.0,
    fuse: bool = True,
    **options: Unpack[PairedLinearOptions],
) -> LossResult:
    """Runs the batch through `model` twice over, and returns both CEs plus alpha times the mean of both KLs.

    The arguments are those of `compute_crossconst_loss`, and `options` those of `linear_rdrop_loss`. It warns if the
    model draws no dropout.
    """
    core = _models.find_core(model)
    _check_options(core, options)
    batch = _padding.on_the_right(core, inputs, options.get("ignore_index", IGNORE))
    passes = _passes.same_pass_twice(core, batch.columns)
    head = find_head(model, core, passes.arguments) if fuse else None
    loss = losses.rdrop_loss if head is None else losses.linear_rdrop_loss

    def loss_of(states: Tensor) -> Any:
        first, second = passes.sides(states)
        _warn_without_dropout(core, first, second)
        return _paired_loss(loss, head, first, second, passes.target, alpha=alpha, **options)

    return batch.put_back(_forward.run(model, core, head, passes, loss_of=loss_of, options=options))


def compute_distillation_loss(
    model: nn.Module,
    inputs: Mapping[str, Any],
    *,
    teacher: nn.Module | None = None,
    alpha: float = 0.5,
    temperature: float = 1.0,
    beta: float = 0.0,
    fuse: bool = True,
    **options: Unpack[LinearDistillationOptions],
) -> LossResult:
    """Runs the batch through `teacher` and `model`, and returns (1 − alpha)·CE + alpha·temperature²·divergence.

    Args:
        model: the student, as for `compute_crossconst_loss`.
        inputs: a batch with `labels`. Both terms cover the labelled positions. Both models get its other columns.
        teacher: a model of the same kind and vocabulary, of any width and dtype. It runs with no dropout or gradient.
            With None, `inputs` has `teacher_indices` and `teacher_log_probs`, as `TopKCollator` pads them.
        beta: 0 is KL(teacher‖student), 1 is KL(student‖teacher), and between them is the Jensen-Shannon divergence.
        fuse: never hold either model's logits. If either cannot be fused, both are held, with a warning.
        options: those of `linear_distillation_loss`.
    """
    core = _models.find_core(model)
    if teacher is not None:
        _models.check_teacher(core, _models.find_core(teacher))
    _check_options(core, options)
    settings = {"alpha": alpha, "temperature": temperature, "beta": beta, **options}
    batch = _padding.on_the_right(core, inputs, options.get("ignore_index", IGNORE))
    passes = _passes.one_pass(core, batch.columns)
    head = find_head(model, core, passes.arguments) if fuse else None
    if teacher is None:
        loss_of = _distil_top_k(head, batch.columns, passes, settings)
    else:
        head, loss_of = _distil_teacher(head, teacher, batch.columns, passes, settings)
    return batch.put_back(_forward.run(model, core, head, passes, loss_of=loss_of, options=options))


def _distil_top_k(
    head: Head | None, columns: Mapping[str, Any], passes: Passes, options: Mapping[str, Any]
) -> Callable[[Tensor], Any]:
    top = _top_k.at_positions(columns, passes.target != options.get("ignore_index", IGNORE))

    def loss_of(states: Tensor) -> Any:
        indices, log_probs, target = (tensor.to(states.device) for tensor in (*top, passes.target))
        if head is None:
            return losses.top_k_distillation_loss(states, indices, log_probs, target, **_for_logits(options))
        of_head: dict[str, Any] = {"bias": head.bias(), **vars(head.transform)}
        return losses.linear_top_k_distillation_loss(
            states, head.layer.weight, indices, log_probs, target, **of_head, **options
        )

    return loss_of


def _distil_teacher(
    head: Head | None, teacher: nn.Module, columns: Mapping[str, Any], passes: Passes, options: Mapping[str, Any]
) -> tuple[Head | None, Callable[[Tensor], Any]]:
    """Runs the teacher. The student keeps its `head` only if the teacher has one too."""
    core = _models.find_core(teacher)
    arguments = _head.on_device_of(core, _passes.one_pass(core, columns).arguments)
    with _forward.evaluating(teacher):
        teacher_head = None if head is None else find_head(teacher, core, arguments, "the teacher's")
        if head is None or teacher_head is None:
            return None, _distil_logits(teacher, arguments, passes, options)
        projection = _forward.projection_of(teacher, teacher_head, arguments)
        return head, _distil_hidden(head, teacher_head, projection, passes, options)


def _distil_logits(
    teacher: nn.Module, arguments: Mapping[str, Any], passes: Passes, options: Mapping[str, Any]
) -> Callable[[Tensor], Any]:
    with torch.no_grad():
        teacher_logits = _head.call(teacher, arguments).logits

    def loss_of(logits: Tensor) -> Any:
        target = passes.target.to(logits.device)
        return losses.distillation_loss(logits, teacher_logits.to(logits.device), target, **_for_logits(options))

    return loss_of


def _distil_hidden(
    head: Head, teacher_head: Head, teacher: _forward.Projection, passes: Passes, options: Mapping[str, Any]
) -> Callable[[Tensor], Any]:
    def loss_of(hidden: Tensor) -> Any:
        device = hidden.device
        return losses.linear_distillation_loss(
            hidden,
            head.layer.weight,
            teacher.hidden.to(device),
            teacher.weight.to(device),
            passes.target.to(device),
            bias=head.bias(),
            logit_scale=head.transform.logit_scale,
            softcap=head.transform.softcap,
            teacher_bias=None if teacher.bias is None else teacher.bias.to(device),
            teacher_logit_scale=teacher_head.transform.logit_scale,
            teacher_softcap=teacher_head.transform.softcap,
            **options,
        )

    return loss_of


def _paired_loss(
    loss: Callable[..., Any], head: Head | None, first: Tensor, second: Tensor, target: Tensor, **options: Any
) -> Any:
    """Calls a `linear_` loss on two hidden states if there is a `head`, and otherwise a loss on two logits."""
    target = target.to(first.device)
    if head is None:
        if options.get("detach_paired", False):
            second = second.detach()
        return loss(first, second, target, **_for_logits(options))
    return loss(
        first,
        second,
        head.layer.weight,
        target,
        bias=head.bias(),
        logit_scale=head.transform.logit_scale,
        softcap=head.transform.softcap,
        **options,
    )


def _for_logits(options: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if name not in _LINEAR_OPTIONS}


def _check_options(core: Any, options: Mapping[str, Any]) -> None:
    for name in _MEASURED_OPTIONS:
        if name in options:
            raise TypeError(f"mnmt measures {name} from the model's own logits: omit it")
    if _models.is_causal(core) and options.get("ignore_index", IGNORE) != IGNORE:
        raise ValueError("a causal LM's labels are -100 where they are not trained: set them so, and omit ignore_index")


def _warn_without_dropout(core: Any, first: Tensor, second: Tensor) -> None:
    """Looks at a model's first batch. Most dropout is a function call, which only the passes' results can show."""
    if core in _checked_for_dropout:
        return
    _checked_for_dropout.add(core)
    # LoRA's dropout shows only later, because an adapter starts at 0.
    has_layer = any(isinstance(each, nn.Dropout) and each.training and each.p > 0 for each in core.modules())
    if has_layer or not torch.allclose(first, second, rtol=1e-4, atol=1e-5, equal_nan=True):
        return
    message = (
        "mnmt found no dropout in this model, so R-Drop costs twice as much for a KL of 0. Load it with dropout, as in "
        "from_pretrained(..., attention_dropout=0.1), or set lora_dropout. In your own loop, call model.train()."
    )
    warnings.warn(message, RuntimeWarning, stacklevel=1)
