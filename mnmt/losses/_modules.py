"""The losses as modules. Each keeps its function's keyword arguments, and checks them when it is built."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

from torch import Tensor, nn
from typing_extensions import Unpack

from mnmt.losses import _logits, _options
from mnmt.losses._options import LogitsOptions
from mnmt.losses._reduction import LossResult


class _Loss(nn.Module):
    _known: ClassVar[Sequence[str]] = _options.LOGITS_OPTIONS

    def __init__(self, options: Mapping[str, Any]) -> None:
        super().__init__()
        _options.parse(options, self._known)
        self._options = dict(options)

    def _weights(self) -> dict[str, Any]:
        return {}

    def _call(
        self, function: Callable[..., LossResult], *tensors: Tensor, normalizer: float | Tensor | None, **more: Any
    ) -> LossResult:
        options = self._options if normalizer is None else {**self._options, "normalizer": normalizer}
        return function(*tensors, **self._weights(), **options, **more)

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value!r}" for name, value in {**self._weights(), **self._options}.items())


class _AlphaLoss(_Loss):
    def __init__(self, alpha: float, options: Mapping[str, Any]) -> None:
        super().__init__(options)
        _options.crossconst_weights(alpha)
        self.alpha = alpha

    def _weights(self) -> dict[str, Any]:
        return {"alpha": self.alpha}


class _WeightedLoss(_Loss):
    def __init__(self, ce_weights: Sequence[float], kl_weights: Sequence[float], options: Mapping[str, Any]) -> None:
        super().__init__(options)
        _options.consistency_weights(ce_weights, kl_weights)
        self.ce_weights, self.kl_weights = tuple(ce_weights), tuple(kl_weights)

    def _weights(self) -> dict[str, Any]:
        return {"ce_weights": self.ce_weights, "kl_weights": self.kl_weights}


class CrossEntropyLoss(_Loss):
    """`cross_entropy` as a module."""

    def __init__(self, **options: Unpack[LogitsOptions]) -> None:
        super().__init__(options)

    def forward(self, logits: Tensor, target: Tensor, *, normalizer: float | Tensor | None = None) -> LossResult:
        return self._call(_logits.cross_entropy, logits, target, normalizer=normalizer)


class CrossConSTLoss(_AlphaLoss):
    """`crossconst_loss` as a module."""

    def __init__(self, *, alpha: float = 0.25, **options: Unpack[LogitsOptions]) -> None:
        super().__init__(alpha, options)

    def forward(
        self, logits: Tensor, paired_logits: Tensor, target: Tensor, *, normalizer: float | Tensor | None = None
    ) -> LossResult:
        return self._call(_logits.crossconst_loss, logits, paired_logits, target, normalizer=normalizer)


class RDropLoss(_AlphaLoss):
    """`rdrop_loss` as a module."""

    def __init__(self, *, alpha: float = 5.0, **options: Unpack[LogitsOptions]) -> None:
        super().__init__(alpha, options)

    def forward(
        self, logits: Tensor, paired_logits: Tensor, target: Tensor, *, normalizer: float | Tensor | None = None
    ) -> LossResult:
        return self._call(_logits.rdrop_loss, logits, paired_logits, target, normalizer=normalizer)


class ConsistencyLoss(_WeightedLoss):
    """`consistency_loss` as a module."""

    def __init__(
        self, *, ce_weights: Sequence[float], kl_weights: Sequence[float], **options: Unpack[LogitsOptions]
    ) -> None:
        super().__init__(ce_weights, kl_weights, options)

    def forward(
        self, logits: Tensor, paired_logits: Tensor, target: Tensor, *, normalizer: float | Tensor | None = None
    ) -> LossResult:
        return self._call(_logits.consistency_loss, logits, paired_logits, target, normalizer=normalizer)
