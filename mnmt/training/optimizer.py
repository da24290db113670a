"""The schedule, the clipping, the loss scale and the skipping of an overflow, all worked out on the device.

The host learns what happened only when it calls `Optimizer.read`.
"""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from mnmt.support.errors import MnmtError
from mnmt.support.world import World
from mnmt.training.adam import MOMENTS, ApexAdam, TorchAdam
from mnmt.training.muon import Muon
from mnmt.training.shares import Bucket
from mnmt.training.stage import Stage
from mnmt.training.weights import BLOCK, Weights

_MOMENTUM = "momentum"
_FIRST_SCALE = 2.0**16
_LEAST_SCALE = 2.0**-14
_GROWTH_INTERVAL = 2000  # updates between two doublings of the loss scale


def learning_rate(stage: Stage, update: Tensor) -> Tensor:
    """The rate of update number `update`, counted from 1. It rises in a straight line over the warm-up."""
    warmup = max(stage.rise, 1)
    if stage.schedule == "inverse_sqrt":
        falling = (warmup / update).sqrt()
    elif stage.schedule == "constant":
        falling = torch.ones_like(update)
    else:
        share_left = (stage.updates + 1 - update) / (stage.updates - stage.rise + 1)
        falling = share_left**stage.power
    return stage.learning_rate * torch.where(update <= stage.rise, update / warmup, falling)


class LossScale:
    """What the loss is multiplied by, to keep float16 gradients from rounding to 0. In other dtypes it stays 1."""

    def __init__(self, is_used: bool, device: torch.device) -> None:
        self.is_used = is_used
        self.value = torch.ones((), dtype=torch.float32, device=device)
        self._since_growth = torch.zeros((), dtype=torch.int64, device=device)
        self.restore({})

    def adapt(self, applied: Tensor) -> Tensor:
        """After an update, or an overflow. Returns whether there was one that no smaller scale can cure."""
        if not self.is_used:
            return ~applied
        is_hopeless = ~applied & (self.value <= _LEAST_SCALE)
        since_growth = torch.where(applied, self._since_growth + 1, self._since_growth)
        grows = since_growth >= _GROWTH_INTERVAL
        self._since_growth.copy_(since_growth.masked_fill(grows, 0))
        scale_if_applied = torch.where(grows, self.value * 2, self.value)
        self.value.copy_(torch.where(applied, scale_if_applied, self.value / 2))
        self.value.clamp_(min=_LEAST_SCALE, max=2.0**127)
        return is_hopeless

    def state(self) -> dict[str, Any]:
        """With the keys of torch's GradScaler."""
        if not self.is_used:
            return {}
        constants = {"growth_factor": 2.0, "backoff_factor": 0.5, "growth_interval": _GROWTH_INTERVAL}
        return {"scale": self.value.item(), **constants, "_growth_tracker": self._since_growth.item()}

    def restore(self, state: dict[str, Any]) -> None:
        """From what `state` returned. An empty one starts afresh."""
        if self.is_used:
            self.value.fill_(state.get("scale", _FIRST_SCALE))
            self._since_growth.fill_(state.get("_growth_tracker", 0))


@dataclasses.dataclass(frozen=True)
class Status:
    """What the host has read of the optimizer."""

    updates: int  # that were applied
    learning_rate: float  # of the last of them
    gradient_norm: float  # of the last one tried
    loss_scale: float


class Optimizer:
    """Turns the gradient in `weights` into an update of this rank's parts, and keeps state for those alone.

    All that state is on the device, so a graph can replay a step.
    """

    def __init__(
        self, weights: Weights, stage: Stage, dtype: torch.dtype, buckets: Sequence[Bucket], rank: int = 0
    ) -> None:
        self.weights = weights
        self.stage = stage
        own = [bucket for bucket in buckets if rank in bucket.owners]
        self._others = [
            weights.gradient[each.part(other)] for each in buckets for other in each.owners if other != rank
        ]

        # Muon has the stacked matrices, if there are any, and Adam all the rest.
        def matrices(vector: Tensor) -> list[Tensor]:
            return [vector[bucket.part(rank)].view(-1, *bucket.matrix) for bucket in own if bucket.matrix]

        def rest(vector: Tensor) -> list[Tensor]:
            return [vector[bucket.part(rank)] for bucket in own if not bucket.matrix] or [vector[:0]]

        self.muon = Muon(matrices(weights.values), matrices(weights.gradient), stage, dtype)
        adam_class = ApexAdam if stage.optimizer == "apex" else TorchAdam
        self.adam = adam_class(rest(weights.values), rest(weights.gradient), stage)
        #: Each kind of state, as pairs of its tensors and their places in the gradient's vector.
        self._state = {
            kind: list(zip(self.adam.moments[kind], rest(weights.gradient), strict=True)) for kind in MOMENTS
        }
        if weights.stacked_size:
            self._state[_MOMENTUM] = list(zip(self.muon.momenta, matrices(weights.gradient), strict=True))

        self.loss_scale = LossScale(dtype == torch.float16, weights.values.device)
        self._updates = weights.values.new_zeros((), dtype=torch.float64)
        self._square = weights.values.new_zeros((), dtype=torch.float64)  # of the summed gradient's norm
        self._norm = weights.values.new_zeros(())
        self._has_diverged = weights.values.new_zeros((), dtype=torch.bool)  # from then on, every update is skipped

    def measure(self, world: World) -> None:
        """Before each step, once every part's owner has the sum of its gradient."""
        if self._others:
            torch._foreach_zero_(self._others)
        # In two steps, since one float32 sum over so many terms would lose digits on a CPU.
        block_norms = self.weights.gradient.view(-1, BLOCK).norm(dim=1)
        torch.square(block_norms.norm(dtype=torch.float64), out=self._square)
        world.add_up(self._square)

    def step(self) -> Tensor:
        """Applies the gradient to `values`, unless it is not finite, and clears it. Returns whether it was applied."""
        norm = self._square.sqrt().float() / self.loss_scale.value
        # After a divergence its norm stays, which is not finite, and so no later update is applied.
        self._norm.copy_(torch.where(self._has_diverged, self._norm, norm))
        applied = self._norm.isfinite()

        divisor = self.loss_scale.value
        if self.stage.clip:
            divisor = divisor * ((norm + 1e-6) / self.stage.clip).clamp(min=1)
        update = self._updates + 1
        rate = learning_rate(self.stage, update)
        self.adam.step(update, rate, divisor, skip=~applied)
        if self.muon.momenta:
            self.muon.step(rate, divisor, skip=~applied)
        self._updates.copy_(torch.where(applied, update, self._updates))
        self._has_diverged |= self.loss_scale.adapt(applied)
        self.weights.gradient.zero_()
        return applied

    def read(self) -> Status:
        """Waits for the device. It raises if training has diverged since the last read."""
        scalars = [self._updates, learning_rate(self.stage, self._updates), self._norm, self.loss_scale.value]
        updates, rate, norm, scale, has_diverged = torch.stack([*scalars, self._has_diverged]).tolist()
        if has_diverged and self.loss_scale.is_used:
            what = f"the fp16 loss scale collapsed to {scale:.1e} at update {updates + 1:.0f}"
            raise diverged(what, also=", or precision bf16 or fp32")
        if has_diverged:
            raise diverged(f"the loss or its gradient is {norm} at update {updates + 1:.0f}")
        return Status(updates=int(updates), learning_rate=rate, gradient_norm=norm, loss_scale=scale)

    # The gradient's vector is not in use between updates. So each kind of state is laid out there in turn, to be saved
    # or restored by parameter, whatever the number of ranks.

    def views(self) -> dict[str, dict[str, Tensor]]:
        """For each kind of state, the views of that vector by their names in a checkpoint."""
        weights = self.weights
        matrices = weights.named(weights.gradient[: weights.stacked_size])
        rest = {name: view for name, view in weights.named(weights.gradient).items() if name not in matrices}
        return {
            kind: {f"{kind}.{name}": view for name, view in (matrices if kind == _MOMENTUM else rest).items()}
            for kind in self._state
        }

    @contextlib.contextmanager
    def laid_out(self, kind: str) -> Iterator[None]:
        """Within it, the gradient's vector holds this rank's parts of that state."""
        try:
            for state, place in self._state[kind]:
                place.copy_(state)
            yield
        finally:
            self.weights.gradient.zero_()

    def restore(self, moments: Mapping[str, Tensor], updates: int, loss_scale: dict[str, Any]) -> None:
        """After the weights were restored. Everything is written in place, where a CUDA graph expects it.

        A parameter that was frozen until now, or had another optimizer, has no moments, and starts from zeros.
        """
        for kind, views in self.views().items():
            self.weights.gradient.zero_()
            for name in views.keys() & moments.keys():
                views[name].copy_(moments[name])
            for state, place in self._state[kind]:
                state.copy_(place)
        self._updates.fill_(updates)
        self._has_diverged.fill_(False)
        self.loss_scale.restore(loss_scale)
        self.weights.gradient.zero_()
        self.weights.cast()


def diverged(what: str, also: str = "") -> MnmtError:
    """The error for a run that has diverged. `also` goes on the end of its list of cures."""
    return MnmtError(
        f"{what}. The last checkpoint is kept. Run again with --allow-changes and a lower learning_rate, "
        f'a longer warmup or clip = 1{also}. In a new run, model.norm = "pre" is the steadier choice.'
    )
