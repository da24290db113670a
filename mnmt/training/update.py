"""One update: each micro-batch's gradient, their sum over the ranks, and the optimizer's step.

Nothing here reads from the device. The same code runs on a CPU, eagerly on a GPU, and under a CUDA graph's capture.
"""

import contextlib
from collections.abc import Callable, Sequence

import torch

from mnmt.model.transformer import Transformer
from mnmt.support.graphs import Graphs
from mnmt.support.world import World
from mnmt.training.batch import Batch
from mnmt.training.forward import forward, output_layer
from mnmt.training.memory import explaining_memory
from mnmt.training.optimizer import Optimizer
from mnmt.training.passes import FIGURES
from mnmt.training.stage import Stage
from mnmt.training.teacher import Teacher
from mnmt.training.weights import Weights

_Around = Callable[[Batch], contextlib.AbstractContextManager[object]]
_WITHOUT_GRAPHS = (
    "warning: updates on {device} run without CUDA graphs, and so more slowly, because {reason}. "
    'Set plain = ["graphs"] to accept that without this warning.'
)


class Updater:
    """Trains a network, whose parameters it takes over, and keeps the sums for the log on the device."""

    def __init__(
        self,
        network: Transformer,
        stage: Stage,
        dtype: torch.dtype,
        teacher: Teacher | None = None,
        figures: Sequence[str] = FIGURES,
    ) -> None:
        self.stage = stage
        self.dtype = dtype
        self.teacher = teacher
        self.weights = Weights(network, dtype, stage.freeze, stacked=stage.optimizer == "muon")
        self.output = output_layer(self.weights.output_weight, self.weights.network.output_bias, stage, teacher)
        self.optimizer = Optimizer(self.weights, stage, dtype)
        self.graphs = Graphs(network.device, warning=_WITHOUT_GRAPHS)

        self._figures = figures
        self._sum_names = ["loss", "tokens", *self._figures]
        # Both are in that order. An update's sums are pending until the optimizer has applied it, or skipped it.
        self._pending = torch.zeros(len(self._sum_names), dtype=torch.float64, device=network.device)
        self._totals = torch.zeros_like(self._pending)

    def update(self, batches: Sequence[Batch], world: World, around: _Around = contextlib.nullcontext) -> None:
        """Queues one update on this rank's micro-batches. One whose gradient is not finite changes no weight."""
        self.accumulate(batches, world, around)
        self.step(world)

    def accumulate(self, batches: Sequence[Batch], world: World, around: _Around = contextlib.nullcontext) -> None:
        """The first half of an update: adds each micro-batch's gradient to `weights.gradient`, within `around` it."""
        # A rank that fails here must stop the others before they wait for its gradient.
        with world.together(), explaining_memory(self.stage):
            for batch in batches:
                with around(batch):
                    self.graphs.run((batch.objective, batch.shape), self._accumulate, batch)

    def step(self, world: World) -> None:
        """The second half: sums that gradient over the ranks, applies it, and clears it."""
        with explaining_memory(self.stage):
            # Outside the graphs, since each rank meets new shapes, and so captures, at its own times.
            world.add_up(self.weights.gradient)
            if self.optimizer.adam.can_replay:
                self.graphs.run("step", self._step, ())
            else:
                self._step(())

    def read_means(self, world: World, updates: int) -> dict[str, float]:
        """Over the `updates` since the last read: the mean loss, each figure's mean per token, and the count of tokens.

        It waits for the device.
        """
        totals = dict(zip(self._sum_names, world.total(self._totals), strict=True))
        self.forget()
        per_token = {name: totals[name] / max(totals["tokens"], 1) for name in self._figures}
        return {"loss": totals["loss"] / updates, **per_token, "tokens": totals["tokens"]}

    def forget(self) -> None:
        """Clears the sums for the log."""
        self._totals.zero_()
        self._pending.zero_()

    def _accumulate(self, batch: Batch) -> None:
        result = forward(self.weights.network, self.output, batch, self.teacher)
        nothing = torch.zeros_like(batch.tokens)  # a monolingual batch lacks the figures of the stage's objective
        values = [result.figures.get(name, nothing) for name in self._figures]
        sums = torch.stack([result.loss * batch.share, batch.tokens, *values]).detach()
        self.weights.add_gradient(result.loss, batch.share * self.optimizer.loss_scale.value)
        self._pending += sums

    def _step(self, no_inputs: tuple[()]) -> None:
        applied = self.optimizer.step()
        self._totals += torch.where(applied, self._pending, 0)
        self._pending.zero_()
