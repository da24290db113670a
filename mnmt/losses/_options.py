"""The options of the losses, and the checks on their values."""

import difflib
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypedDict

import torch.distributed as dist
from torch import Tensor

from mnmt.losses import _checks, _values
from mnmt_kernels.loss import backends


class CommonOptions(TypedDict, total=False):
    """Those of every loss. `cross_entropy` describes them."""

    label_smoothing: float
    smoothing: Literal["torch", "fairseq"]
    ignore_index: int | None
    reduction: Literal["mean", "sum", "none"]
    normalizer: float | Tensor | None
    return_stats: bool | Literal["tokens"]
    backend: Literal["auto", "triton", "cpu", "torch"]
    logit_scale: float
    softcap: float | None
    z_loss: float
    class_weight: Tensor | None
    vocab_group: "dist.ProcessGroup | None"


class LogitsOptions(CommonOptions, total=False):
    """Those of the losses over logits."""

    inplace: bool


class LinearOptions(CommonOptions, total=False):
    """Those of the losses over hidden states."""

    memory_budget: int | None
    drop_ignored: bool
    dense: bool
    sharding: Literal["data", "vocab"] | None


class PairedLinearOptions(LinearOptions, total=False):
    """Those of the losses over two passes' hidden states."""

    detach_paired: bool


class TeacherOptions(TypedDict, total=False):
    """What distillation adds."""

    teacher_logit_scale: float
    teacher_softcap: float | None


class DistillationOptions(LogitsOptions, TeacherOptions, total=False):
    """Those of `distillation_loss`."""


class LinearDistillationOptions(LinearOptions, TeacherOptions, total=False):
    """Those of `linear_distillation_loss`."""


#: The options' names, by what the second distribution is (`Weights.second`).
Known = Mapping[str | None, Sequence[str]]
LOGITS_OPTIONS: Known = {
    None: tuple(LogitsOptions.__annotations__),
    "paired": tuple(LogitsOptions.__annotations__),
    "top_k": tuple(LogitsOptions.__annotations__),
    "teacher": tuple(DistillationOptions.__annotations__),
}
LINEAR_OPTIONS: Known = {
    None: tuple(LinearOptions.__annotations__),
    "paired": tuple(PairedLinearOptions.__annotations__),
    "top_k": tuple(LinearOptions.__annotations__),
    "teacher": tuple(LinearDistillationOptions.__annotations__),
}


class Options(NamedTuple):
    """Every option with its default. `parse` checks them."""

    label_smoothing: float = 0.0
    smoothing: str = "torch"
    ignore_index: int | None = -100
    reduction: str = "mean"
    normalizer: float | Tensor | None = None
    return_stats: bool | str = False
    backend: str = "auto"
    logit_scale: float = 1.0
    softcap: float | None = None
    z_loss: float = 0.0
    class_weight: Tensor | None = None
    vocab_group: "dist.ProcessGroup | None" = None
    inplace: bool = False
    memory_budget: int | None = None
    drop_ignored: bool = True
    dense: bool = False
    sharding: str | None = None
    detach_paired: bool = False
    teacher_logit_scale: float = 1.0
    teacher_softcap: float | None = None


_DEFAULTS = Options()
_CHOICES = {
    "smoothing": ("torch", "fairseq"),
    "reduction": ("mean", "sum", "none"),
    "backend": backends.NAMES,
    "sharding": ("data", "vocab"),
}
_OPTIONAL = (
    "ignore_index",
    "normalizer",
    "softcap",
    "class_weight",
    "vocab_group",
    "memory_budget",
    "sharding",
    "teacher_softcap",
)


def parse(given: Mapping[str, Any], known: Sequence[str]) -> Options:
    """The options of a loss that takes the `known` ones."""
    if not given:
        return _DEFAULTS
    for name, value in given.items():
        if name not in known:
            close = difflib.get_close_matches(name, known, n=1)
            advice = f"did you mean {close[0]}?" if close else f"the options are {', '.join(known)}"
            raise TypeError(f"this loss has no option {name}={value!r}; {advice}")
        check(name, value)
    options = Options(**given)
    if options.normalizer is not None and options.reduction != "mean":
        raise ValueError(f'normalizer={options.normalizer} needs reduction="mean", got reduction={options.reduction!r}')
    return options


def check(name: str, value: Any) -> None:
    """Refuses a value that this option cannot take, whatever the others are."""
    if value is None and name in _OPTIONAL:
        return
    if name in _CHOICES:
        _values.check_choice(name, value, _CHOICES[name])
    elif name == "label_smoothing":
        _values.share(name, value)
    elif name == "z_loss":
        _values.number(name, value)
    elif name in ("logit_scale", "softcap", "teacher_logit_scale", "teacher_softcap"):
        _values.positive(name, value)
    elif name in ("inplace", "drop_ignored", "dense", "detach_paired"):
        _values.check_flag(name, value)
    else:
        _OWN_CHECKS[name](value)


def _check_ignore_index(value: Any) -> None:
    if not _values.is_integer(value):
        raise TypeError(f"ignore_index must be an integer or None, got {value!r}")


def _check_normalizer(value: Any) -> None:
    if not isinstance(value, Tensor):
        _values.number("normalizer", value)
    elif value.numel() != 1:
        raise ValueError(f"normalizer must hold one number, got a tensor of shape {tuple(value.shape)}")


def _check_return_stats(value: Any) -> None:
    if not isinstance(value, bool) and not (isinstance(value, str) and value == "tokens"):
        raise TypeError(f'return_stats must be True or False, or "tokens", got {value!r}')


def _check_memory_budget(value: Any) -> None:
    if not (_values.is_integer(value) and value > 0):
        raise ValueError(f"memory_budget must be a positive integer number of bytes, or None, got {value!r}")


def _check_vocab_group(value: Any) -> None:
    if not isinstance(value, dist.ProcessGroup):
        raise TypeError(
            f"vocab_group must be a process group that this rank is in, got {value!r}. "
            "For all ranks it is torch.distributed.group.WORLD, and for a device mesh it is mesh.get_group()"
        )


_OWN_CHECKS = {
    "ignore_index": _check_ignore_index,
    "normalizer": _check_normalizer,
    "return_stats": _check_return_stats,
    "class_weight": _checks.check_class_weight,
    "memory_budget": _check_memory_budget,
    "vocab_group": _check_vocab_group,
}
