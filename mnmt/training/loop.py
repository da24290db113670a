"""Trains one stage: its updates, and between them the log, the validations and the checkpoints."""

import dataclasses
import datetime
import functools
import time
from collections.abc import Callable
from pathlib import Path

import torch

from mnmt.decoding.translator import Translator
from mnmt.model.folder import Model
from mnmt.support.devices import choose_dtype
from mnmt.support.terminal import console, progress_bar
from mnmt.training import checkpoint, startup
from mnmt.training.chosen import Methods
from mnmt.training.feed import Feed, batches_in_an_epoch
from mnmt.training.journal import Journal
from mnmt.training.memory import explaining_memory
from mnmt.training.method import StageInputs
from mnmt.training.optimizer import Status
from mnmt.training.progress import Header, Origin, Progress
from mnmt.training.stage_folder import StageFolder
from mnmt.training.stopping import StopSignals
from mnmt.training.teacher import Teacher
from mnmt.training.update import Updater
from mnmt.training.validation import Validator


class StageTrainer:
    """Trains `model` into the stage's folder, or goes on from the checkpoint there. Every rank makes the same calls."""

    def __init__(
        self,
        inputs: StageInputs,
        methods: Methods,
        model: Model,
        validator: Validator,
        *,
        origin: Origin,
        teacher_folder: Path | None,
    ) -> None:
        self.inputs = inputs
        self.methods = methods
        self.model = model
        self.validator = validator
        self.origin = origin
        self.stage = methods.stage
        self.world = inputs.world
        self.folder = StageFolder(inputs.folder)

        device = self.world.device
        self.dtype = choose_dtype(self.stage.precision, device)
        teacher = None
        if teacher_folder is not None:
            teacher = Teacher.load(teacher_folder, max_length=model.card.max_length, device=device, dtype=self.dtype)
        self.updater = Updater(model.network.to(device), self.stage, self.dtype, teacher, methods.figures, self.world)
        if device.type == "cpu":  # where float32 decodes faster
            self.translator = Translator(model, torch.float32)
        else:  # with the half-precision weights that there are already
            shared = dataclasses.replace(model, network=self.updater.weights.shared_network())
            self.translator = Translator(shared, self.dtype)
        for method in methods:
            method.attach(model, self.updater, self.translator)

        self.journal = Journal(inputs.folder, self.world)
        self.signals = StopSignals(self.world)
        self.stored = self.folder.header()
        self.progress = Progress()
        if self.stored:
            self.progress = self.stored.progress
            self._restore()

    def run(self) -> None:
        """Trains to the stage's end, or until a signal asks it to save and stop."""
        has_new_settings = not self.stored or self.stored.stage != self.stage
        has_finished = self.progress.has_finished(self.stage)
        if not has_finished:
            self.world.lead(self.folder.mark_unfinished)
        with self.world.together():
            startup.choose_backends(self.updater)
        if has_new_settings:
            self._begin()
        if not has_finished:
            self._finish()

    def feed(self) -> Feed:
        """This rank's batches, from where the stage stands."""
        longest = startup.longest_unpadded(self.updater.weights.network.backends)
        return Feed(self.inputs, self.methods, self.model, start=self.progress.position, longest_unpadded=longest)

    # Before the first update

    def _begin(self) -> None:
        """A checkpoint before the first update, which records the settings and is there to go back to."""
        self.world.share(self.updater.weights.values)  # two kinds of CPU may draw other weights from one seed
        self.updater.weights.cast()
        has_best = self.progress.best_score is not None
        if self.stored and has_best and not self.stage.scores_like(self.stored.stage):
            self._score_the_best_again()
        self._save()

    def _score_the_best_again(self) -> None:
        """After a change of settings, so that later models compare with those that are kept."""
        progress = self.progress
        progress.best_loss, progress.best_score = self._score_saved(self.folder.path, progress.best_update)
        kept = [update for update in self.folder.best.updates() if update in progress.best_snapshots]
        progress.best_snapshots = {update: self._score_saved(self.folder.best.of(update), update)[1] for update in kept}
        with self.world.together():
            self._restore()

    def _score_saved(self, folder: Path, update: int) -> tuple[float, float]:
        """A saved model's loss and score."""
        with self.world.together():
            self.model.set_weights(Model.load(folder).network.state_dict(), folder)
        self.updater.weights.cast()
        values = self._measure()
        return values["loss"], self.validator.score(values, update)

    # The updates

    def _finish(self) -> None:
        """Does what is left of the stage."""
        self.world.lead(self._introduce)
        try:
            with self.signals, self.journal.open(self.progress.update):
                if self.progress.update == 0:
                    self._validate_the_start()
                if not self.progress.has_trained(self.stage):
                    self._train()
                if self.progress.has_trained(self.stage):
                    self._validate()
                self._save()
        except (KeyboardInterrupt, SystemExit):
            if self.world.leads and (saved := self.folder.header()):
                console.print(f"Stopped. The same command resumes from update {saved.progress.update}.")
            raise

    def _introduce(self) -> None:
        stage = self.stage
        parameters = sum(parameter.numel() for parameter in self.model.network.parameters())
        choice = f"The best model is chosen by {stage.validation.best_by}."
        if stage.validation.best_by == "update":
            choice = "It delivers its last model."
        elif stage.patience:
            choice += f" It stops after {stage.patience} validations that find no better one."
        console.print(
            f"{self.folder.name}: {self.methods.described()} from update {self.progress.update}, "
            f"in {self.dtype} on {self.world.size} × {self.world.device.type}\n"
            f"  {parameters:,} parameters and {len(self.model.vocabulary):,} pieces, for {stage.updates:,} updates "
            f"({stage.updates / self._updates_in_an_epoch:,.1f} epochs). {choice}"
        )

    @functools.cached_property
    def _updates_in_an_epoch(self) -> float:
        return batches_in_an_epoch(self.inputs, self.methods) / (self.stage.accumulate * self.world.size)

    def _train(self) -> None:
        stage = self.stage
        progress = self.progress
        for method in self.methods:
            method.start()
        with self.world.together(), explaining_memory(stage):
            feed = self.feed()
            startup.start_graphs(self.updater, feed.two_of_one_shape, rewind=self._restore)
        logged_update = progress.update
        seconds = 0.0  # of training, since the last log line
        with progress_bar(self.world.leads) as bar:
            task = bar.add_task(self.folder.name, total=stage.updates, completed=progress.update)
            while not progress.has_trained(stage) and not self.signals.must_stop:
                goal = self._next_event()
                start = time.perf_counter()
                status = self._train_until(goal, feed, show=lambda done: bar.update(task, completed=done))
                seconds += time.perf_counter() - start
                if progress.update < goal:  # a signal came first
                    break

                if goal % stage.log_every == 0 or goal == stage.updates:
                    self._log(status, updates=goal - logged_update, seconds=seconds)
                    logged_update = goal
                    seconds = 0.0
                if goal % stage.validate_every == 0:
                    self._validate()
                # A new best is saved at once, so that the checkpoint knows the models that are beside it.
                if goal % stage.save_every == 0 or progress.is_among_the_best():
                    self._save()

    def _next_event(self) -> int:
        """The next update after which something is logged, validated or saved."""
        intervals = (self.stage.log_every, self.stage.validate_every, self.stage.save_every)
        next_multiples = [(self.progress.update // interval + 1) * interval for interval in intervals]
        return min(self.stage.updates, *next_multiples)

    def _train_until(self, goal: int, feed: Feed, show: Callable[[int], None]) -> Status:
        """The host queues all the updates, and only then asks how many overflowed and must be made up for."""
        progress = self.progress
        while True:
            for update in range(progress.update + 1, goal + 1):
                self.updater.update(feed.next_update(), self.world, self.methods.around_backward)
                show(update)
                self.signals.poll()
                if self.signals.must_stop:
                    break
            status = self.updater.optimizer.read()  # every rank has the same gradients, so all skip together
            progress.update = status.updates
            progress.position = feed.position
            if progress.update == goal or self.signals.must_stop:
                return status

    # Between the updates

    def _log(self, status: Status, *, updates: int, seconds: float) -> None:
        values = self.updater.read_means(self.world, updates)
        values["learning_rate"] = status.learning_rate
        values["gradient_norm"] = status.gradient_norm
        values["loss_scale"] = status.loss_scale
        values["tokens_per_second"] = values.pop("tokens") / seconds
        values["seconds_per_update"] = seconds / updates
        update = self.progress.update
        left = datetime.timedelta(seconds=round(min((self.stage.updates - update) * seconds / updates, 1e9)))
        self.journal.record("train", update, values, f"epoch {update / self._updates_in_an_epoch:.2f}  {left} left")

    def _measure(self) -> dict[str, float]:
        return self.validator.measure(
            self.model, self.updater, self.translator, self.world, update=self.progress.update
        )

    def _validate_the_start(self) -> None:
        if self.stage.validation.keep_start:
            self.progress.forget_validations()
            self._rank()
            self._save()
        elif self.stage.validation.at_start:
            self.journal.record("valid", 0, self._measure())

    def _validate(self) -> None:
        if self.progress.validated_update != self.progress.update:
            self._rank()

    def _rank(self) -> None:
        """Measures the model, and keeps it if it is among the best or the latest."""
        progress = self.progress
        values = self._measure()
        progress.note_validation(self.stage, score=self.validator.score(values, progress.update), loss=values["loss"])
        self.journal.record("valid", progress.update, values)
        self.world.lead(lambda: self.folder.save_models(self.model, self.stage, progress))

    def _save(self) -> None:
        progress = self.progress
        if progress.validated_update != progress.update:  # ruined weights must not replace good ones
            self.validator.check_finite(self.model, self.updater, self.world, update=progress.update)
        scaler = self.updater.optimizer.loss_scale.state()
        header = Header(stage=self.stage, progress=progress, scaler=scaler, origin=self.origin)
        checkpoint.save(self.folder, header, self.model, self.updater, self.methods, self.world)

    def _restore(self) -> None:
        checkpoint.restore(self.folder, self.model, self.updater, self.methods)
