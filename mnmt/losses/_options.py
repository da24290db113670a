"""The options and weights of the losses, and the checks on their values."""

import dataclasses
import difflib
import math
import numbers
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypedDict

from torch import Tensor

from mnmt_kernels.loss import backends
from mnmt_kernels.loss.terms import Terms


class CommonOptions(TypedDict, total=False):
    label_smoothing: float
    smoothing: Literal["torch", "fairseq"]
    ignore_index: int | None
    reduction: Literal["mean", "sum", "none"]
    normalizer: float | Tensor | None
    return_stats: bool
    backend: Literal["auto", "triton", "cpu", "torch"]


class LogitsOptions(CommonOptions, total=False):
    inplace: bool


class LinearOptions(CommonOptions, total=False):
    memory_budget: int | None
    drop_ignored: bool


class PairedLinearOptions(LinearOptions, total=False):
    detach_paired: bool


LOGITS_OPTIONS = tuple(LogitsOptions.__annotations__)
LINEAR_OPTIONS = tuple(LinearOptions.__annotations__)
PAIRED_LINEAR_OPTIONS = tuple(PairedLinearOptions.__annotations__)


class Weights(NamedTuple):
    """Of CE(p), CE(q), KL(p‖q) and KL(q‖p)."""

    w0: float
    w1: float
    k0: float
    k1: float


CE_WEIGHTS = Weights(1.0, 0.0, 0.0, 0.0)


def crossconst_weights(alpha: float) -> Weights:
    return Weights(1.0, 0.0, _number("alpha", alpha), 0.0)


def rdrop_weights(alpha: float) -> Weights:
    half = _number("alpha", alpha) / 2
    return Weights(1.0, 1.0, half, half)


def consistency_weights(ce_weights: Sequence[float], kl_weights: Sequence[float]) -> Weights:
    return Weights(*_pair("ce_weights", ce_weights), *_pair("kl_weights", kl_weights))


@dataclasses.dataclass(frozen=True)
class Options:
    """Every option with its default. `parse` checks them."""

    label_smoothing: float = 0.0
    smoothing: str = "torch"
    ignore_index: int | None = -100
    reduction: str = "mean"
    normalizer: float | Tensor | None = None
    return_stats: bool = False
    backend: str = "auto"
    inplace: bool = False
    memory_budget: int | None = None
    drop_ignored: bool = True
    detach_paired: bool = False

    def terms(self, weights: Weights, vocab: int) -> Terms:
        smoothing = float(self.label_smoothing)
        if smoothing and self.smoothing == "fairseq":
            if vocab == 1:
                raise ValueError('smoothing="fairseq" needs at least 2 classes, and the vocabulary has 1')
            smoothing *= int(vocab) / (int(vocab) - 1)
        return Terms(*weights, smoothing)


def parse(given: Mapping[str, Any], known: Sequence[str]) -> Options:
    for name in given:
        if name not in known:
            close = difflib.get_close_matches(name, known, n=1)
            advice = f"did you mean {close[0]}?" if close else f"the options are {', '.join(known)}"
            raise TypeError(f"this loss has no option {name}={given[name]!r}; {advice}")
    options = Options(**given)
    if _number("label_smoothing", options.label_smoothing) > 1:
        raise ValueError(f"label_smoothing must be at most 1, got {options.label_smoothing}")
    _choice("smoothing", options.smoothing, ("torch", "fairseq"))
    _choice("reduction", options.reduction, ("mean", "sum", "none"))
    _choice("backend", options.backend, backends.NAMES)
    for name in ("return_stats", "inplace", "drop_ignored", "detach_paired"):
        if not isinstance(flag := getattr(options, name), bool):
            raise TypeError(f"{name} must be True or False, got {flag!r}")
    if options.ignore_index is not None and not _is_number(options.ignore_index, numbers.Integral):
        raise TypeError(f"ignore_index must be an integer or None, got {options.ignore_index!r}")
    budget = options.memory_budget
    if budget is not None and not (_is_number(budget, numbers.Integral) and budget > 0):
        raise ValueError(f"memory_budget must be a positive integer number of bytes, or None, got {budget!r}")
    if options.normalizer is not None:
        _check_normalizer(options.normalizer, options.reduction)
    return options


def _check_normalizer(normalizer: float | Tensor, reduction: str) -> None:
    if reduction != "mean":
        raise ValueError(f'normalizer={normalizer} needs reduction="mean", got reduction={reduction!r}')
    if not isinstance(normalizer, Tensor):
        _check_number("normalizer", normalizer)
    elif normalizer.numel() != 1:
        raise ValueError(f"normalizer must hold one number, got a tensor of shape {tuple(normalizer.shape)}")


def _is_number(value: object, kind: type) -> bool:
    return isinstance(value, kind) and not isinstance(value, bool)


def _check_number(name: str, value: float) -> None:
    if not _is_number(value, numbers.Real):
        raise TypeError(f"{name} must be a Python number, got {value!r}")
    if not 0 <= value < math.inf:
        raise ValueError(f"{name} must be finite and not negative, got {value}")


def _number(name: str, value: float) -> float:
    _check_number(name, value)
    return float(value)


def _pair(name: str, values: Sequence[float]) -> tuple[float, float]:
    if not isinstance(values, Sequence) or len(values) != 2:
        raise TypeError(f"{name} must be two numbers, one for each side, got {values!r}")
    return _number(f"{name}[0]", values[0]), _number(f"{name}[1]", values[1])


def _choice(name: str, value: str, choices: Sequence[str]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}")
