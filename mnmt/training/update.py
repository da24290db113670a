"""One update: each micro-batch's gradient, their sum over the ranks, and the optimizer's step.

Nothing here reads from the device. The same code runs on a CPU, eagerly on a GPU, and under a CUDA graph's capture.
"""

import contextlib
from collections.abc import Sequence

import torch

from mnmt.graphs import Graphs
from mnmt.model.transformer import Transformer
from mnmt.training import objectives, terms
from mnmt.training.batch import Batch
from mnmt.training.forward import forward, output_layer
from mnmt.training.memory import explaining_memory
from mnmt.training.methods._base import Method
from mnmt.training.optimizer import Optimizer
from mnmt.training.stage import Stage
from mnmt.training.teacher import Teacher
from mnmt.training.weights import Weights
from mnmt.world import World

_WITHOUT_GRAPHS = (
    "warning: updates on {device} run without CUDA graphs, and so more slowly, because {reason}. "
    'Set plain = ["graphs"] to accept that without this warning.'
)


class Updater:
    """Trains a network, whose parameters it takes over, and keeps the sums for the log on the device."""

    def __init__(self, network: Transformer, stage: Stage, dtype: torch.dtype, teacher: Teacher | None = None) -> None:
        self.stage = stage
        self.dtype = dtype
        self.teacher = teacher
        self.weights = Weights(network, dtype, stage.freeze)
        self.output = output_layer(self.weights.output_weight, self.weights.network.output_bias, stage, teacher)
        self.optimizer = Optimizer(self.weights, stage, dtype)
        self.graphs = Graphs(network.device, warning=_WITHOUT_GRAPHS)

        own_terms = terms.objective_with_terms(stage.objective, stage).terms
        self._terms = list(dict.fromkeys((*objectives.named(objectives.DEFAULT).terms, *own_terms)))
        self._sum_names = ["loss", "tokens", *self._terms]
        # Both are in that order. An update's sums are pending until the optimizer has applied it, or skipped it.
        self._pending = torch.zeros(len(self._sum_names), dtype=torch.float64, device=network.device)
        self._totals = torch.zeros_like(self._pending)

    def update(self, batches: Sequence[Batch], world: World, methods: Sequence[Method] = ()) -> None:
        """Queues one update on this rank's micro-batches. One whose gradient is not finite changes no weight."""
        self.accumulate(batches, world, methods)
        self.step(world)

    def accumulate(self, batches: Sequence[Batch], world: World, methods: Sequence[Method] = ()) -> None:
        """The first half of an update: adds each micro-batch's gradient to `weights.gradient`."""
        # A rank that fails here must stop the others before they wait for its gradient.
        with world.together(), explaining_memory(self.stage):
            for batch in batches:
                with contextlib.ExitStack() as around:
                    for method in methods:
                        around.enter_context(method.around_backward(batch))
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
        """Over the `updates` since the last read: the mean loss, each term's mean per token, and the count of tokens.

        It waits for the device.
        """
        totals = dict(zip(self._sum_names, world.total(self._totals), strict=True))
        self.forget()
        per_token = {name: totals[name] / max(totals["tokens"], 1) for name in self._terms}
        return {"loss": totals["loss"] / updates, **per_token, "tokens": totals["tokens"]}

    def forget(self) -> None:
        """Clears the sums for the log."""
        self._totals.zero_()
        self._pending.zero_()

    def _accumulate(self, batch: Batch) -> None:
        result = forward(self.weights.network, self.output, batch, self.teacher)
        if set(result.terms) != set(batch.objective.terms):
            name = type(batch.objective).__name__
            raise TypeError(f"{name} declares the terms {batch.objective.terms}, but returned {tuple(result.terms)}")
        nothing = torch.zeros_like(batch.tokens)  # a monolingual batch lacks the terms of the stage's objective
        values = [result.terms.get(name, nothing) for name in self._terms]
        sums = torch.stack([result.loss * batch.share, batch.tokens, *values]).detach()
        self.weights.add_gradient(result.loss, batch.share * self.optimizer.loss_scale.value)
        self._pending += sums

    def _step(self, no_inputs: tuple[()]) -> None:
        applied = self.optimizer.step()
        self._totals += torch.where(applied, self._pending, 0)
        self._pending.zero_()
