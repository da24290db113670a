"""The model families that the drop-in knows, and whether a given model's output layer can be fused."""

import dataclasses
from typing import Any

import transformers
from torch import nn
from torch.nn.parallel import DistributedDataParallel


@dataclasses.dataclass(frozen=True)
class Family:
    class_name: str
    #: The labels hold a language token and are a valid source as they are. Otherwise the batch must bring the copy.
    copies_labels: bool


# Other families are refused: one may add a router's loss, or need a copy that cannot be guessed.
FAMILIES = {
    "mbart": Family("MBartForConditionalGeneration", copies_labels=True),
    "m2m_100": Family("M2M100ForConditionalGeneration", copies_labels=True),
    "marian": Family("MarianMTModel", copies_labels=False),
    "t5": Family("T5ForConditionalGeneration", copies_labels=False),
    "mt5": Family("MT5ForConditionalGeneration", copies_labels=False),
}


def find_core(model: nn.Module) -> tuple[Any, Family]:
    """The transformers model inside any wrappers, and its family."""
    modules = list(model.modules())
    core: Any = next((module for module in modules if isinstance(module, transformers.PreTrainedModel)), model)
    family = FAMILIES.get(getattr(getattr(core, "config", None), "model_type", ""))
    if family is None or not isinstance(core, getattr(transformers, family.class_name)):
        raise TypeError(
            f"mnmt cannot build CrossConST's second pass for {type(core).__name__}. It knows "
            f"{', '.join(known.class_name for known in FAMILIES.values())}. For another model, run both passes "
            "yourself and call mnmt.losses.crossconst_loss."
        )
    if any(config.is_prompt_learning for config in _peft_configs(modules)):
        raise TypeError("mnmt does not handle PEFT's prompt learning, which changes the model's inputs; LoRA works")
    return core, family


def obstacle_to_fusing(model: nn.Module, core: Any, family: Family) -> str | None:
    """Why the logits cannot be taken to be `lm_head`'s plain product, computed here and now; or None."""
    head = core.lm_head
    forward = getattr(core, "_original_forward", core.forward)  # Accelerate wraps it for autocast
    if getattr(forward, "__func__", None) is not getattr(transformers, family.class_name).forward:
        return f"{type(core).__name__} has a forward of its own"
    if type(head) is not nn.Linear:
        return f"its lm_head is a {type(head).__module__}.{type(head).__name__}, not a plain Linear"
    if head._forward_hooks or head._forward_pre_hooks or "forward" in vars(head) or core._forward_hooks:
        return "a hook may change its logits"
    if type(head.weight) is not nn.Parameter or hasattr(head.weight, "ds_id"):
        return "its lm_head's weight is sharded or quantised"
    for wrapper in model.modules():  # outermost first
        if wrapper._compiled_call_impl is not None or hasattr(wrapper, "_orig_mod"):
            return "it is compiled"
        if wrapper is core:
            break
        plain_ddp = type(wrapper) is DistributedDataParallel and not wrapper.static_graph
        if not plain_ddp and not type(wrapper).__module__.startswith("peft."):
            return f"it is wrapped in {type(wrapper).__name__}"
    return None


def _peft_configs(modules: list[nn.Module]) -> list[Any]:
    return [config for module in modules[:4] for config in getattr(module, "peft_config", {}).values()]
