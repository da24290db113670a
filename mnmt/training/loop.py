"""Trains one stage."""

import contextlib
import itertools
import math
import shutil
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from mnmt import storage
from mnmt.data.batching import Position, Selection, training_batches, validation_batches
from mnmt.data.prepared import PreparedData, Stream
from mnmt.errors import MnmtError
from mnmt.model.devices import autocast, choose_dtype
from mnmt.model.folder import Model
from mnmt.terminal import console, progress_bar
from mnmt.training import checkpoint
from mnmt.training.journal import Record, open_journal
from mnmt.training.objective import Batch, Objective, make_batch
from mnmt.training.optimizer import Optimizer, diverged, learning_rate
from mnmt.training.recipe import Recipe
from mnmt.training.world import World


class StageTrainer:
    def __init__(self, recipe: Recipe, folder: Path, model: Model, data: PreparedData, world: World) -> None:
        self.recipe, self.stage, self.folder, self.model, self.world = (
            recipe,
            recipe.stages[folder.name],
            folder,
            model,
            world,
        )
        self.streams, self.valid_streams = data.streams("train"), data.streams("valid")
        self.dtype = choose_dtype(self.stage.precision, world.device)
        self.objective = Objective(model.network.to(world.device), self.stage)
        self.optimizer = Optimizer(model.network, self.stage, self.dtype)
        resuming = (folder / checkpoint.FILE_NAME).exists()
        self.progress = checkpoint.load(folder, model, self.optimizer) if resuming else checkpoint.Progress()

    @property
    def finished(self) -> bool:
        return self.progress.finishes(self.stage)

    def run(self) -> None:
        stage, progress, world = self.stage, self.progress, self.world
        wrapped = (
            DistributedDataParallel(self.objective, gradient_as_bucket_view=True, broadcast_buffers=False)
            if world.size > 1
            else None
        )
        batches = training_batches(
            self.streams, stage.batch_tokens, self.recipe.data.temperature, self.recipe.seed, progress.position
        )
        with contextlib.ExitStack() as stack:
            record: Record = lambda *_: None  # noqa: E731
            with world.together():
                if world.leads:
                    console.print(
                        f"{self.folder.name}: {stage.objective} from update {progress.update}, "
                        f"in {self.dtype} on {world.size} × {world.device.type}"
                    )
                    record = stack.enter_context(open_journal(self.folder, progress.update))
            bar = stack.enter_context(progress_bar(world.leads))
            task = bar.add_task(self.folder.name, total=stage.updates, completed=progress.update)

            sums, updates, seconds = torch.zeros(6, dtype=torch.float64, device=world.device), 0, 0.0
            while not self.finished:
                start = time.perf_counter()
                new_sums = self._accumulate(batches, wrapped)
                norm = self.optimizer.step(progress.update + 1)
                seconds += time.perf_counter() - start
                if norm is None:  # every process sees the same gradients, so all skip together
                    continue
                progress.update += 1
                sums, updates = sums + new_sums, updates + 1
                bar.advance(task)

                if progress.update % stage.log_every == 0 or self.finished:
                    loss, *totals = world.total(sums)
                    record("train", progress.update, {
                        "loss": loss / updates / world.size, **_per_token(totals), "kl": totals[2] / totals[4],
                        "learning_rate": learning_rate(stage, progress.update), "gradient_norm": norm,
                        "loss_scale": self.optimizer.scaler.get_scale(), "tokens_per_second": totals[4] / seconds,
                    })  # fmt: skip
                    sums, updates, seconds = torch.zeros_like(sums), 0, 0.0
                if progress.update % stage.validate_every == 0 or self.finished:
                    self._validate(record)
                if progress.update % stage.save_every == 0 or self.finished:
                    self._save()

    def _accumulate(
        self, batches: Iterator[tuple[Position, Selection]], wrapped: DistributedDataParallel | None
    ) -> Tensor:
        """Leaves one update's gradients in the parameters. Returns this process's loss, then `Objective`'s sums."""
        world = self.world
        # Every process walks the same sequence and takes its share, so all know the token count without asking.
        everyone = list(itertools.islice(batches, self.stage.accumulate * world.size))
        self.progress.position = Position(everyone[-1][0].window, everyone[-1][0].batch + 1)
        normalizer = sum(selection.target_tokens for _, selection in everyone) / world.size  # DDP averages
        self.objective.train()

        def forward(position: Position, selection: Selection) -> Tensor:
            # A batch's dropout does not depend on which process has it, or on a restart.
            torch.manual_seed(int(np.random.SeedSequence((self.recipe.seed, *position)).generate_state(1)[0]))
            with autocast(world.device, self.dtype):
                loss, stats = (wrapped or self.objective)(
                    self._batch(self.streams, selection, self.stage.objective), normalizer
                )
            sums.append(torch.cat([loss.detach()[None], stats]))
            return loss

        sums: list[Tensor] = []
        *early, last = everyone[world.rank :: world.size]
        with world.together(), self._explaining_memory():
            for item in early:
                with wrapped.no_sync() if wrapped else contextlib.nullcontext():
                    self.optimizer.backward(forward(*item))
            loss = forward(*last)
        with self._explaining_memory():  # this one exchanges gradients, so all had to be known to reach it
            self.optimizer.backward(loss)
        return torch.stack(sums).sum(0)

    def _validate(self, record: Record) -> None:
        """Plain CE, whatever the objective. The stage's folder always holds the best model so far."""
        world, progress = self.world, self.progress
        self.objective.eval()
        sums = torch.zeros(5, dtype=torch.float64, device=world.device)
        with world.together(), self._explaining_memory(), torch.no_grad(), autocast(world.device, self.dtype):
            for selection in validation_batches(self.valid_streams, self.stage.batch_tokens)[world.rank :: world.size]:
                sums += self.objective(self._batch(self.valid_streams, selection, "ce"), 1)[1]
        values = _per_token(world.total(sums))
        if not math.isfinite(values["ce"]):
            raise diverged(f"the validation loss is {values['ce']} at update {progress.update}")

        improved = progress.best_loss is None or values["ce"] < progress.best_loss
        progress.stale_validations = 0 if improved else progress.stale_validations + 1
        if improved:
            progress.best_loss, progress.best_update = values["ce"], progress.update
        with world.together():
            record("valid", progress.update, {"loss": values["ce"], **values})
            if world.leads:
                if improved:
                    self.model.save(self.folder)
                self._snapshot()

    def _snapshot(self) -> None:
        folder, keep = self.folder / "snapshots", self.stage.keep_snapshots
        newest = folder / f"{self.progress.update:08}"
        if keep:
            folder.mkdir(exist_ok=True)
            shutil.rmtree(newest, ignore_errors=True)  # from before a restart
            with storage.replacing(newest) as partial:
                self.model.save(partial)
            for old in sorted(path for path in folder.glob("[0-9]*") if path <= newest)[:-keep]:
                shutil.rmtree(old)

    def _save(self) -> None:
        with self.world.together():
            if self.world.leads:
                if not torch.nn.utils.get_total_norm(self.objective.parameters(), math.inf).isfinite():
                    raise diverged(f"the weights are not finite after update {self.progress.update}")
                checkpoint.save(self.folder, self.model, self.optimizer, self.progress)

    def _batch(self, streams: Sequence[Stream], selection: Selection, objective: str) -> Batch:
        chosen = zip(selection.streams.tolist(), selection.pairs.tolist(), strict=True)
        return make_batch(
            [(streams[i].tag, *streams[i].pair(pair)) for i, pair in chosen], objective, self.world.device
        )

    @contextlib.contextmanager
    def _explaining_memory(self) -> Iterator[None]:
        try:
            yield
        except torch.OutOfMemoryError as error:
            raise MnmtError(
                f"out of memory with batch_tokens = {self.stage.batch_tokens}. Halve it, double accumulate, and run "
                f"again with --allow-changes to resume. ({error})"
            ) from None


def _per_token(totals: Sequence[float]) -> dict[str, float]:
    nll, ce, _, correct, tokens = totals
    return {"ce": ce / tokens, "nll": nll / tokens, "accuracy": correct / tokens}
