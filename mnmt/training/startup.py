"""Checks each fast part on this machine before a stage relies on it. One that fails is named, and done without.

The loss is not checked here: `backend="auto"` checks itself at its first use on a card.
"""

import importlib
from collections.abc import Callable

import torch
from torch import Tensor

from mnmt import graphs
from mnmt.model.transformer import Backends, ModelSettings
from mnmt.terminal import console
from mnmt.training.batch import Batch
from mnmt.training.stage import Stage
from mnmt.training.update import Updater
from mnmt.world import World
from mnmt_kernels import backends, checks
from mnmt_kernels.add_norm import check as add_norm_check
from mnmt_kernels.attention import check as attention_check
from mnmt_kernels.attention import cpu as cpu_attention

_GPU_ATTENTION = "mnmt_kernels.attention.gpu"  # it needs Triton
SAFE_SCALE = 2.0**7  # an update that overflows is skipped, and would show nothing
_COMPARED = 2**20  # of the weights, evenly spread
# torch's attention sums in no fixed order, and Adam magnifies a gradient that is all rounding. A value that a capture
# froze moves the results by a third or more.
_REPLAY_TOLERANCE = 2**-5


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
        checks.compare("the update", _two_updates(updater, first, second), eager, _REPLAY_TOLERANCE)

    if reason := checks.failure(compare):
        updater.graphs.give_up(f"a replayed update does not match an eager one ({reason})")
    updater.forget()
    rewind()


def _two_updates(updater: Updater, first: Batch, second: Batch) -> list[Tensor]:
    """What they do to the weights and to Adam's first moment, and their loss.

    With graphs, the first is the warm-up and the capture. The second is all replay, and accumulates.
    """
    alone = World(updater.graphs.device)  # each process checks its own card, and may come to its own verdict
    stride = 1 + len(updater.weights.values) // _COMPARED
    before = updater.weights.values[::stride].clone()
    updater.optimizer.loss_scale.value.clamp_(max=SAFE_SCALE)
    updater.update([first], alone)
    updater.update([second, first], alone)
    loss = updater.read_means(alone, updates=2)["loss"]
    change = updater.weights.values[::stride] - before
    moment = updater.optimizer.adam.moments["exp_avg"][::stride].clone()
    return [change.cpu(), moment.cpu(), torch.tensor(loss, device="cpu")]
