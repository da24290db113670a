"""Adam on parts of the weights' vector: torch's fused kernel, or apex's."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from mnmt.support.errors import MnmtError
from mnmt.training.stage import Stage

MOMENTS = ("exp_avg", "exp_avg_sq")


class TorchAdam:
    """All that changes between steps is a tensor on the device, so a CUDA graph can replay a step."""

    can_replay = True

    def __init__(self, weights: Sequence[Tensor], gradients: Sequence[Tensor], stage: Stage) -> None:
        self._rate = weights[0].new_zeros(())
        self._steps = weights[0].new_zeros(len(weights))
        self._adam: Any = torch.optim.AdamW(weights, lr=self._rate, fused=True, **_settings(stage))
        self.moments = _start(self._adam, weights, gradients)
        for part, steps in zip(weights, self._steps, strict=True):
            self._adam.state[part]["step"] = steps

    def step(self, update: Tensor, rate: Tensor, divisor: Tensor, skip: Tensor) -> None:
        """Takes step number `update`, counted from 1, on the gradient divided by `divisor`. All four are scalars."""
        self._rate.copy_(rate)
        self._steps.copy_(update - 1)
        # These two attributes are how torch's GradScaler speaks to a fused optimizer.
        self._adam.grad_scale = divisor
        self._adam.found_inf = skip.float()
        # The fused kernel does not read this flag. torch demands it during a capture, and warns of it at other times.
        self._adam.param_groups[0]["capturable"] = rate.is_cuda and torch.cuda.is_current_stream_capturing()
        self._adam.step()


class ApexAdam:
    """It takes its settings as Python numbers, so the host waits for the device at every step."""

    can_replay = False

    def __init__(self, weights: Sequence[Tensor], gradients: Sequence[Tensor], stage: Stage) -> None:
        self._gradients = list(gradients)
        self._adam = _fused_adam(weights, _settings(stage))
        self.moments = _start(self._adam, weights, gradients)

    def step(self, update: Tensor, rate: Tensor, divisor: Tensor, skip: Tensor) -> None:
        """As `TorchAdam.step`."""
        if not skip:
            torch._foreach_div_(self._gradients, divisor)
            self._adam.param_groups[0].update(lr=rate.item(), step=int(update) - 1)
            self._adam.step()


def check_apex(device: torch.device) -> None:
    """Raises, with advice, unless apex's Adam can run on the device."""
    _fused_adam([nn.Parameter(torch.zeros(1, device=device))], {})


def _start(adam: Any, weights: Sequence[Tensor], gradients: Sequence[Tensor]) -> dict[str, list[Tensor]]:
    """Gives each part its gradient and its moments, and returns those by their kind."""
    for part, gradient in zip(weights, gradients, strict=True):
        part.grad = gradient
        adam.state[part] = {kind: torch.zeros_like(part) for kind in MOMENTS}
    return {kind: [adam.state[part][kind] for part in weights] for kind in MOMENTS}


def _settings(stage: Stage) -> dict[str, Any]:
    return {"betas": stage.betas, "eps": stage.epsilon, "weight_decay": stage.weight_decay}


def _fused_adam(weights: Sequence[Tensor], settings: dict[str, Any]) -> Any:
    try:
        from apex.optimizers import FusedAdam

        if not weights[0].is_cuda:
            raise RuntimeError("it runs on CUDA only")
        with torch.cuda.device(weights[0].device):  # it puts a buffer on the current one
            return FusedAdam(weights, adam_w_mode=True, **settings)
    except Exception as error:  # the other apex may raise anything as it is imported
        raise MnmtError(
            f'optimizer = "apex" cannot be used: {error}. Build github.com/NVIDIA/apex with its CUDA extensions '
            '(the "apex" that pip finds is another project), or use optimizer = "torch".'
        ) from None
