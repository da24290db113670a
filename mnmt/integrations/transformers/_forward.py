"""Runs a model and takes a loss from it: from inside its output layer if that is fused, and else from its logits."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from mnmt.integrations.transformers import _head
from mnmt.integrations.transformers._collator import IGNORE
from mnmt.integrations.transformers._head import Head
from mnmt.integrations.transformers._passes import Passes
from mnmt.losses import LossStats


@dataclasses.dataclass(frozen=True)
class Result:
    """A loss, with its statistics if they were asked for."""

    loss: Tensor
    stats: LossStats | None

    @classmethod
    def of(cls, returned: Any) -> "Result":
        """From what a function of `mnmt.losses` returns."""
        if isinstance(returned, Tensor):
            return cls(loss=returned, stats=None)
        loss, stats = returned
        return cls(loss=loss, stats=stats)


@dataclasses.dataclass(frozen=True)
class Projection:
    """The operands of a head's product, which stay valid after the model's forward."""

    hidden: Tensor
    weight: Tensor
    bias: Tensor | None


def run(
    model: nn.Module,
    core: Any,
    head: Head | None,
    passes: Passes,
    *,
    loss_of: Callable[[Tensor], Any],
    options: Mapping[str, Any],
) -> Any:
    """Returns what `loss_of` returns, plus any router's loss.

    `loss_of` is given the output layer's input if there is a `head`, and otherwise the logits.
    """
    if head is None:
        output = _head.call(model, passes.arguments)
        result = Result.of(loss_of(output.logits))
        loss = result.loss
    else:
        output, result = _run_fused(model, head, passes.arguments, loss_of)
        # The sum of no logits is 0. It puts the model's output between the loss and the rest of the backward pass, so
        # that the hooks there run first: DDP finds the parameters in use, and FSDP2 gathers them again.
        loss = result.loss + output.logits.sum().to(result.loss)

    if getattr(core.config, "output_router_logits", False):
        loss = loss + _router_loss(core, output, passes.target, options).to(loss)
    return loss if result.stats is None else (loss, result.stats)


def _run_fused(
    model: nn.Module, head: Head, arguments: Mapping[str, Any], loss_of: Callable[[Tensor], Any]
) -> tuple[Any, Result]:
    """Takes the loss in place of the output layer's product, where autocast applies and FSDP2's weight is whole."""
    results = []

    def take_loss(hidden: Tensor) -> Tensor:
        result = Result.of(loss_of(hidden))
        results.append(result)
        return _head.no_logits(hidden, head.layer) + result.loss.sum()  # still empty, and now a function of the loss

    with _head.replacing_forward(head.layer, take_loss):
        output = _head.call(model, arguments)
    (result,) = results
    return output, result


def _router_loss(core: Any, output: Any, target: Tensor, options: Mapping[str, Any]) -> Tensor:
    """A mixture of experts' balancing loss. It is a mean over the batch, so each token is charged it once."""
    coefficient = getattr(core, "router_aux_loss_coef", None)
    balance = getattr(output, "aux_loss", None)
    if coefficient is None or balance is None:
        raise ValueError(
            f"mnmt cannot add {type(core).__name__}'s router losses. To train without them, set "
            "config.output_router_logits = False."
        )
    each_token = coefficient * balance
    counted = target.to(balance.device) != options.get("ignore_index", IGNORE)
    reduction = options.get("reduction", "mean")
    if reduction == "none":
        return torch.where(counted, each_token, 0)
    total = each_token * counted.sum()
    if reduction == "sum":
        return total
    normalizer = options.get("normalizer")
    divisor = counted.sum() if normalizer is None else torch.as_tensor(normalizer).reshape(())
    return total / torch.where(divisor == 0, 1, divisor)


@contextlib.contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Turns the model's dropout off for a while."""
    training = [module for module in model.modules() if module.training]
    for module in training:
        module.training = False
    try:
        yield
    finally:
        for module in training:
            module.training = True


@torch.no_grad()
def projection_of(model: nn.Module, head: Head, arguments: Mapping[str, Any]) -> Projection:
    """Runs a teacher up to its output layer."""
    is_sharded = any(isinstance(module, FSDPModule) for module in model.modules())
    projections = []

    def keep(tensor: Tensor) -> Tensor:
        return tensor.clone() if is_sharded else tensor.detach()  # FSDP2 frees its gathered parameters

    def keep_operands(hidden: Tensor) -> Tensor:
        bias = head.bias()
        weight = keep(head.layer.weight)
        projections.append(Projection(hidden=hidden, weight=weight, bias=None if bias is None else keep(bias)))
        return _head.no_logits(hidden, head.layer)

    with _head.replacing_forward(head.layer, keep_operands):
        _head.call(model, arguments)
    (projection,) = projections
    return projection
