"""Adam with its schedule, clipping and loss scale."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from mnmt.errors import MnmtError
from mnmt.training.recipe import Stage

_MOMENTS = ("exp_avg", "exp_avg_sq")
_LEAST_SCALE = 2.0**-14


def learning_rate(stage: Stage, update: int) -> float:
    """For the `update`-th update, counted from 1."""
    if update <= stage.warmup:
        return stage.learning_rate * update / stage.warmup
    if stage.schedule == "inverse_sqrt":
        return stage.learning_rate * math.sqrt(max(stage.warmup, 1) / update)
    return stage.learning_rate * ((stage.updates - update + 1) / (stage.updates - stage.warmup + 1)) ** stage.power


class Optimizer:
    def __init__(self, network: nn.Module, stage: Stage, dtype: torch.dtype) -> None:
        self.stage, self.parameters = stage, dict(network.named_parameters())
        device = next(network.parameters()).device
        settings: dict[str, Any] = {
            "lr": 0.0,
            "betas": stage.betas,
            "eps": stage.epsilon,
            "weight_decay": stage.weight_decay,
        }
        if stage.optimizer == "apex":
            self.adam = _apex_adam(list(network.parameters()), settings)
        else:
            self.adam = torch.optim.AdamW(network.parameters(), fused=True, **settings)
        self.scaler = torch.amp.GradScaler(device.type, enabled=dtype == torch.float16)

    def backward(self, loss: Tensor) -> None:
        self.scaler.scale(loss).backward()

    def step(self, update: int) -> float | None:
        """Applies the gradients and returns their norm; or returns None, where they overflowed the loss scale."""
        self.scaler.unscale_(self.adam)
        total = nn.utils.get_total_norm([p.grad for p in self.parameters.values() if p.grad is not None])
        norm, scale = total.item(), self.scaler.get_scale()
        if math.isfinite(norm):
            if self.stage.clip:
                nn.utils.clip_grads_with_norm_(self.parameters.values(), self.stage.clip, total)
            self.adam.param_groups[0]["lr"] = learning_rate(self.stage, update)
            self.scaler.step(self.adam)
        elif not self.scaler.is_enabled():
            raise diverged(f"the loss or its gradient is {norm} at update {update}")
        elif scale <= _LEAST_SCALE:
            raise diverged(
                f"the fp16 loss scale collapsed to {scale:.1e} at update {update}", ", or precision bf16 or fp32"
            )
        self.scaler.update(None if math.isfinite(norm) else scale / 2)  # the norm may overflow where no element does
        self.adam.zero_grad()
        return norm if math.isfinite(norm) else None

    def moments(self) -> dict[str, Tensor]:
        return {
            f"{kind}.{name}": self.adam.state[p][kind] if self.adam.state.get(p) else torch.zeros_like(p, device="cpu")
            for name, p in self.parameters.items()
            for kind in _MOMENTS
        }

    def restore(self, moments: dict[str, Tensor], updates: int, scaler: dict[str, Any]) -> None:
        """The state is the same for torch's Adam and apex's, so a run may change between them."""
        for name, parameter in self.parameters.items():
            state = {kind: moments[f"{kind}.{name}"].to(parameter.device, copy=True) for kind in _MOMENTS}
            self.adam.state[parameter] = state | {"step": torch.tensor(float(updates), device=parameter.device)}
        if self.stage.optimizer == "apex":
            self.adam.param_groups[0]["step"] = updates  # where apex counts
        if scaler:
            self.scaler.load_state_dict(scaler)


def diverged(what: str, also: str = "") -> MnmtError:
    return MnmtError(
        f"{what}. The last checkpoint is kept. Run again with --allow-changes and a lower learning_rate, "
        f'a longer warmup or clip = 1{also}. In a new run, model.norm = "pre" is the steadier choice.'
    )


def check_apex(device: torch.device) -> None:
    _apex_adam([nn.Parameter(torch.zeros(1, device=device))], {})


def _apex_adam(parameters: list[nn.Parameter], settings: dict[str, Any]) -> Any:
    try:
        from apex.optimizers import FusedAdam

        if not parameters[0].is_cuda:
            raise RuntimeError("it runs on CUDA only")
        with torch.cuda.device(parameters[0].device):  # it puts a buffer on the current one
            return FusedAdam(parameters, adam_w_mode=True, **settings)
    except Exception as error:  # the other apex may raise anything as it is imported
        raise MnmtError(
            f'optimizer = "apex" cannot be used: {error}. Build github.com/NVIDIA/apex with its CUDA extensions '
            '(the "apex" that pip finds is another project), or use optimizer = "torch".'
        ) from None
