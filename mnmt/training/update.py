"""One update: each micro-batch's gradient, their sum over the ranks, and the optimizer's step.

Nothing here reads from the device. The same code runs on a CPU, eagerly on a GPU, and under a CUDA graph's capture.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from mnmt.model.transformer import Transformer
from mnmt.support.devices import to_device
from mnmt.support.errors import MnmtError
from mnmt.support.graphs import Graphs
from mnmt.support.world import World
from mnmt.training.batch import Batch
from mnmt.training.exchange import Action, Exchange
from mnmt.training.forward import forward, output_layer
from mnmt.training.memory import explaining_memory
from mnmt.training.optimizer import Optimizer
from mnmt.training.passes import FIGURES, OutputLayer
from mnmt.training.stage import Stage
from mnmt.training.teacher import Teacher
from mnmt.training.weights import Weights
from mnmt_kernels.loss.adding_op import WeightSum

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
        world: World | None = None,
    ) -> None:
        """The optimizer's state is shared among the processes of `world`."""
        world = world or World(network.device)
        self.stage = stage
        self.dtype = dtype
        self.teacher = teacher
        self.weights = Weights(network, dtype, stage.freeze, stacked=stage.optimizer == "muon")
        self.output = output_layer(self.weights.output_weight, self.weights.network.output_bias, stage, teacher)
        self.weights.network.recomputes = stage.recompute
        self.exchange = Exchange(self.weights, world.size)
        self.optimizer = Optimizer(self.weights, stage, dtype, self.exchange.buckets, world.rank)
        self.graphs = Graphs(network.device, warning=_WITHOUT_GRAPHS)

        self._figures = figures
        self._sum_names = ["loss", "tokens", *self._figures]
        # Both are in that order. An update's sums are pending until the optimizer has applied it, or skipped it.
        self._pending = torch.zeros(len(self._sum_names), dtype=torch.float64, device=network.device)
        self._totals = torch.zeros_like(self._pending)

    def update(self, batches: Sequence[Batch], world: World, around: _Around | None = None) -> None:
        """Queues one update on this rank's micro-batches. One whose gradient is not finite changes no weight."""
        self.accumulate(batches, world, around)
        self.step(world)

    def accumulate(self, batches: Sequence[Batch], world: World, around: _Around | None = None) -> None:
        """The first half: adds each micro-batch's gradient to `weights.gradient`, and sums that over the ranks.

        What is `around` a micro-batch may still change its gradient, so with it nothing is sent before the end.
        """
        has_graphs = self.graphs.recorder is not None
        within = around or contextlib.nullcontext
        try:
            # A rank that fails here must stop the others before they step.
            with world.together(), explaining_memory(self.stage), self.exchange.summing(world) as send:
                for done, batch in enumerate(batches):
                    may_send = around is None and done + 1 == len(batches)
                    when_complete = self.exchange.mark if has_graphs else send if may_send else None
                    with within(batch):
                        self.graphs.run(
                            (batch.objective, batch.shape),
                            functools.partial(self._accumulate, when_complete=when_complete),
                            batch,
                            rewind=functools.partial(self._start_again, batches[:done], within),
                        )
                if has_graphs and around is None and world.size > 1:
                    self.exchange.at_the_marks(send)
        except MnmtError:
            self._start_again([], within)
            raise

    def step(self, world: World) -> None:
        """The second half: each rank applies its parts of that gradient, clears it, and gets the others' weights."""
        with explaining_memory(self.stage):
            self.optimizer.measure(world)
            if self.optimizer.adam.can_replay:
                self.graphs.run("step", self._step, ())
            else:
                self._step(())
        self.exchange.share(self.weights.values, world)
        self.weights.cast_trained()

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

    def output_adding(self, factor: Tensor) -> OutputLayer:
        """The output layer, for a loss that `weights.add_gradient` will then be given with this factor."""
        total = self.weights.output_total
        return self.output if total is None else dataclasses.replace(self.output, weight_sum=WeightSum(total, factor))

    def _accumulate(self, batch: Batch, when_complete: Action | None = None) -> None:
        factor = batch.share * self.optimizer.loss_scale.value
        result = forward(self.weights.network, self.output_adding(factor), batch, self.teacher)
        nothing = torch.zeros_like(batch.tokens)  # a monolingual batch lacks the figures of the stage's objective
        values = [result.figures.get(name, nothing) for name in self._figures]
        sums = torch.stack([result.loss * batch.share, batch.tokens, *values]).detach()
        with self.exchange.watching(when_complete) as added:
            self.weights.add_gradient(result.loss, factor, added)
        self._pending += sums

    def _start_again(self, batches: Sequence[Batch], within: _Around) -> None:
        """A micro-batch that failed has added a part of its gradient. This leaves that of these earlier ones alone."""
        self.weights.gradient.zero_()
        self._pending.zero_()
        for batch in batches:
            with within(batch):
                self._accumulate(to_device(batch, self.graphs.device))

    def _step(self, no_inputs: tuple[()]) -> None:
        applied = self.optimizer.step()
        self._totals += torch.where(applied, self._pending, 0)
        self._pending.zero_()
