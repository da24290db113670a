"""Trains one stage."""

import contextlib
import itertools
import math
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
from mnmt.devices import autocast, choose_dtype
from mnmt.errors import MnmtError
from mnmt.model.folder import Model
from mnmt.terminal import console, progress_bar
from mnmt.training import checkpoint
from mnmt.training.journal import Record, open_journal
from mnmt.training.objective import Batch, Objective, make_batch, read_examples
from mnmt.training.optimizer import Optimizer, diverged, learning_rate
from mnmt.training.recipe import Recipe, Stage
from mnmt.world import World


class StageTrainer:
    def __init__(self, recipe: Recipe, folder: Path, model: Model, data: PreparedData, world: World) -> None:
        self.recipe, self.stage, self.folder, self.model, self.world = (
            recipe,
            recipe.stages[folder.name],
            folder,
            model,
            world,
        )
        translates, denoises = self.stage.denoising < 1, self.stage.denoising > 0
        self.streams = data.streams("train") * translates + data.text_streams("train") * denoises
        self.valid_streams = data.streams("valid") if translates else data.text_streams("valid")
        self.dtype = choose_dtype(self.stage.precision, world.device)
        self.objective = Objective(model.network.to(world.device), self.stage)
        self.optimizer = Optimizer(model.network, self.stage, self.dtype)
        self.stored = checkpoint.read_header(folder)
        if self.stored:
            checkpoint.restore(folder, self.stored, model, self.optimizer)
        self.progress = self.stored.progress if self.stored else checkpoint.Progress()

    def run(self) -> None:
        stage, progress, world = self.stage, self.progress, self.world
        if not self.stored or self.stored.stage != stage:
            self._begin()
        if progress.has_finished(stage):
            return
        with contextlib.ExitStack() as stack:
            record: Record = lambda *_: None  # noqa: E731
            with world.together():
                if world.leads:
                    console.print(
                        f"{self.folder.name}: {stage.task} from update {progress.update}, "
                        f"in {self.dtype} on {world.size} × {world.device.type}"
                    )
                    record = stack.enter_context(open_journal(self.folder, progress.update))
            try:
                self._train(record)
            except KeyboardInterrupt:
                if world.leads and (saved := checkpoint.read_header(self.folder)):
                    console.print(f"Stopped. The same command resumes from update {saved.progress.update}.")
                raise
            self._validate(record)
            self._save()

    def _begin(self) -> None:
        """A checkpoint before the first update, which records the settings and is there to go back to."""
        stored, stage = self.stored and self.stored.stage, self.stage
        if stored and self.progress.best_loss is not None and _measure(stored) != _measure(stage):
            best = Objective(Model.load(self.folder).network.to(self.world.device), stage)
            self.progress.best_loss = self._validation_losses(best)["ce"]  # so that later ones compare with it
        self._save()

    def _train(self, record: Record) -> None:
        stage, progress, world = self.stage, self.progress, self.world
        temperature, seed = self.recipe.data.temperature, self.recipe.seed
        batches = training_batches(
            self.streams, stage.batch_tokens, temperature, seed, progress.position, stage.denoising
        )
        wrapped = world.data_parallel(self.objective)
        with progress_bar(world.leads) as bar:
            task = bar.add_task(self.folder.name, total=stage.updates, completed=progress.update)
            sums, updates, seconds = torch.zeros(6, dtype=torch.float64, device=world.device), 0, 0.0
            while not progress.has_trained(stage):
                start = time.perf_counter()
                new_sums = self._accumulate(batches, wrapped)
                with self._explaining_memory():
                    norm = self.optimizer.step(progress.update + 1)
                seconds += time.perf_counter() - start
                if norm is None:  # every process sees the same gradients, so all skip together
                    continue
                progress.update += 1
                sums, updates = sums + new_sums, updates + 1
                bar.advance(task)

                if progress.update % stage.log_every == 0 or progress.update == stage.updates:
                    loss, *totals = world.total(sums)
                    with world.together():
                        record("train", progress.update, {
                            "loss": loss / updates / world.size, **_per_token(totals), "kl": totals[2] / totals[4],
                            "learning_rate": learning_rate(stage, progress.update), "gradient_norm": norm,
                            "loss_scale": self.optimizer.scaler.get_scale(), "tokens_per_second": totals[4] / seconds,
                        })  # fmt: skip
                    sums, updates, seconds = torch.zeros_like(sums), 0, 0.0
                if progress.update % stage.validate_every == 0:
                    self._validate(record)
                # A new best is saved at once, so that the checkpoint knows the model that is beside it.
                if progress.update % stage.save_every == 0 or progress.best_update == progress.update:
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
            # A batch's dropout and noise do not depend on which process has it, or on a restart.
            seed = int(np.random.SeedSequence((self.recipe.seed, *position)).generate_state(1)[0])
            torch.manual_seed(seed)
            with autocast(world.device, self.dtype):
                loss, stats = (wrapped or self.objective)(
                    self._batch(self.streams, selection, self.stage.objective, seed), normalizer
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

    def _validation_losses(self, objective: Objective, most_batches: int | None = None) -> dict[str, float]:
        """Plain CE, whatever the stage's objective."""
        world = self.world
        batches = validation_batches(self.valid_streams, self.stage.batch_tokens)[:most_batches]
        sums = torch.zeros(5, dtype=torch.float64, device=world.device)
        objective.eval()
        with world.together(), self._explaining_memory(), torch.no_grad(), autocast(world.device, self.dtype):
            for seed, selection in list(enumerate(batches))[world.rank :: world.size]:
                sums += objective(self._batch(self.valid_streams, selection, "ce", seed), 1)[1]
        values = _per_token(world.total(sums))
        if not math.isfinite(values["ce"]):
            raise diverged(f"the validation loss is {values['ce']} after update {self.progress.update}")
        return values

    def _validate(self, record: Record) -> None:
        """The stage's folder always holds the best model so far."""
        world, progress = self.world, self.progress
        if progress.validated_update == progress.update:
            return
        values, progress.validated_update = self._validation_losses(self.objective), progress.update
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
            storage.remove(newest)  # from before a restart
            with storage.replacing(newest) as partial:
                self.model.save(partial)
            for old in sorted(path for path in folder.glob("[0-9]*") if path <= newest)[:-keep]:
                storage.remove(old)

    def _save(self) -> None:
        if self.progress.validated_update != self.progress.update:
            self._validation_losses(self.objective, most_batches=1)  # ruined weights must not replace good ones
        self.world.lead(lambda: checkpoint.save(self.folder, self.model, self.optimizer, self.progress))

    def _batch(self, streams: Sequence[Stream], selection: Selection, objective: str, seed: int) -> Batch:
        examples, denoises = read_examples(streams, selection, self.model, self.stage.noise, seed)
        return make_batch(examples, "ce" if denoises else objective, self.model.card.model.tags, self.world.device)

    @contextlib.contextmanager
    def _explaining_memory(self) -> Iterator[None]:
        try:
            yield
        except torch.OutOfMemoryError as error:
            raise MnmtError(
                f"out of memory with batch_tokens = {self.stage.batch_tokens}. Halve it, double accumulate, and run "
                f"again with --allow-changes to resume. ({error})"
            ) from None


def _measure(stage: Stage) -> tuple[object, ...]:
    """The settings that the validation loss depends on."""
    return stage.label_smoothing, stage.smoothing, stage.denoising == 1 and (stage.noise, stage.batch_tokens)


def _per_token(totals: Sequence[float]) -> dict[str, float]:
    nll, ce, _, correct, tokens = totals
    return {"ce": ce / tokens, "nll": nll / tokens, "accuracy": correct / tokens}
