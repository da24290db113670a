"""Checks each fast part on this machine before a stage relies on it. One that fails is named, and done without.

The loss is not checked here: `backend="auto"` checks itself at its first use on a card.
"""

import importlib
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from mnmt.model.transformer import Backends, ModelSettings
from mnmt.support import graphs
from mnmt.support.terminal import console
from mnmt.support.world import World
from mnmt.training.batch import Batch
from mnmt.training.shares import Bucket
from mnmt.training.stage import Stage
from mnmt.training.update import Updater
from mnmt_kernels import backends, checks
from mnmt_kernels.add_norm import check as add_norm_check
from mnmt_kernels.attention import check as attention_check
from mnmt_kernels.attention import cpu as cpu_attention

_GPU_ATTENTION = "mnmt_kernels.attention.gpu"  # it needs Triton
SAFE_SCALE = 2.0**7  # an update that overflows is skipped, and would show nothing
_COMPARED = 2**20  # of the weights, evenly spread
# torch's attention sums in no fixed order, and one ulp there turns roundings all through a half-precision backward.
# A value that a capture froze moves the gradient by a fifth or more.
_GRADIENT_TOLERANCE = 2**-5
_STEP_TOLERANCE = 2**-12  # from one gradient, the optimizer's kernels give the same bits


def choose_backends(updater: Updater) -> None:
    """For its network and its teacher's. They read batches of one layout, so a kernel serves both or neither."""
    networks = [updater.weights.network]
    if updater.teacher:
        networks.append(updater.teacher.network)
    verdicts = [checked_backends(each.settings, updater.stage, each.device, updater.dtype) for each in networks]
    chosen = Backends._make("torch" if "torch" in names else names[0] for names in zip(*verdicts, strict=True))
    for network in networks:
        network.backends = chosen


def checked_backends(model: ModelSettings, stage: Stage, device: torch.device, dtype: torch.dtype) -> Backends:
    """For each of the layers' kernels, the native backend if it passes its check at this model's sizes, else torch."""
    native = backends.native(device)

    def check_add_norm() -> None:
        add_norm_check.check_add_norm(native, device, dtype, model.width, post_norm=model.norm == "post")

    def check_attention() -> None:
        attention_check.check_attention(native, device, dtype, model.heads, model.width)

    def choose(name: str, check: Callable[[], None]) -> str:
        if native == "torch" or name in stage.plain:
            return "torch"
        if reason := backends.obstacle(native, device, dtype) or checks.failure(check):
            console.print(
                f"warning: training on {device} uses plain torch for {name}, and so is slower, because its {native} "
                f'kernel failed its check ({reason}). Set plain = ["{name}"] to accept that without this warning.'
            )
            return "torch"
        return native

    suited = True
    if native == "triton" and not backends.obstacle(native, device, dtype):
        suited = importlib.import_module(_GPU_ATTENTION).suits(device, dtype, model.width // model.heads)
    return Backends(
        add_norm=choose("add_norm", check_add_norm),
        attention=choose("attention", check_attention) if suited else "torch",
    )


def longest_unpadded(chosen: Backends) -> int:
    """The longest sentence that the chosen attention takes. A batch with a longer one is padded, for torch's."""
    if chosen.attention == "triton":
        return importlib.import_module(_GPU_ATTENTION).MAX_LENGTH
    if chosen.attention == "cpu":
        return cpu_attention.MAX_LENGTH
    return 0


def start_graphs(updater: Updater, batches: Callable[[], tuple[Batch, Batch]], rewind: Callable[[], None]) -> None:
    """Turns CUDA graphs on, if replayed updates match eager ones. `rewind` puts the weights and the optimizer back."""
    device = updater.graphs.device
    recorder = None if "graphs" in updater.stage.plain else graphs.recorder_for(device)
    if recorder is None:
        return
    first, second = batches()
    eager = _two_updates(updater, first, second)
    rewind()
    updater.graphs.recorder = recorder

    def compare() -> None:
        replayed = _two_updates(updater, first, second)
        checks.compare("the optimizer's step", replayed.step, eager.step, _STEP_TOLERANCE)
        checks.compare("the gradient", replayed.gradient, eager.gradient, _GRADIENT_TOLERANCE)

    if reason := checks.failure(compare):
        updater.graphs.give_up(f"a replayed update does not match an eager one ({reason})")
    updater.forget()
    rewind()


class _Effects(NamedTuple):
    step: list[Tensor]  # the change in the weights, the first moments, and the half-precision weights
    gradient: list[Tensor]  # and its loss


def _two_updates(updater: Updater, first: Batch, second: Batch) -> _Effects:
    """With graphs, the first is the warm-up and the capture. Whatever is returned comes from replays.

    Adam's first step is nearly the gradient's sign, which magnifies rounding. So the steps that move the weights are
    given a gradient that is the same in every run, and the true gradient is compared as it is.
    """
    alone = World(updater.graphs.device)  # each process checks its own card, and may come to its own verdict
    weights = updater.weights
    optimizer = updater.optimizer
    stride = 1 + len(weights.values) // _COMPARED

    def sample(vector: Tensor) -> Tensor:
        return vector[::stride].to("cpu", copy=True)

    optimizer.restore({}, updates=0, loss_scale={"scale": SAFE_SCALE})
    updater.accumulate([first], alone)
    weights.gradient.copy_(weights.values)  # which is 0 in the gaps between the parameters, as a gradient must be
    updater.step(alone)

    optimizer.restore({}, updates=updater.stage.updates // 2, loss_scale={"scale": SAFE_SCALE / 2})
    before = sample(weights.values)
    torch.square(weights.values, out=weights.gradient)
    updater.step(alone)
    moments = [sample(each.flatten()) for each in (*optimizer.adam.moments["exp_avg"], *optimizer.muon.momenta)]
    step = [sample(weights.values) - before, torch.cat(moments), sample(weights.rounded).float()]

    updater.forget()
    updater.accumulate([second, first], alone)
    gradient = _as_it_would_be_sent(updater, stride).nan_to_num(0, 0, 0)  # an overflow in both is no replay's fault
    updater.step(alone)
    loss = updater.read_means(alone, updates=1)["loss"]
    return _Effects(step, [gradient, torch.tensor(loss, device="cpu")])


def _as_it_would_be_sent(updater: Updater, stride: int) -> Tensor:
    """A sample of the gradient that has just been queued. A mark that comes too early leaves a part of it out."""
    exchange = updater.exchange
    samples = []

    def take(bucket: Bucket) -> None:
        samples.append(updater.weights.gradient[bucket.whole][::stride].clone())

    if updater.graphs.recorder is not None and exchange.is_needed:
        exchange.at_the_marks(take)
    else:
        for bucket in exchange.buckets:
            take(bucket)
    return torch.cat(samples).cpu()
