"""Trains one stage: its updates, and between them the log, the validations and the checkpoints."""

import time
from collections.abc import Callable
from pathlib import Path

import torch

from mnmt.decoding.translator import Translator
from mnmt.devices import choose_dtype
from mnmt.model.folder import Model
from mnmt.terminal import console, progress_bar
from mnmt.training import checkpoint, snapshots, stage_folder, startup
from mnmt.training.feed import Feed, TrainingSet
from mnmt.training.journal import Journal
from mnmt.training.memory import explaining_memory
from mnmt.training.methods.chosen import Methods
from mnmt.training.optimizer import Status
from mnmt.training.stage import Stage
from mnmt.training.stopping import StopSignals
from mnmt.training.teacher import Teacher
from mnmt.training.update import Updater
from mnmt.training.validation import Validator
from mnmt.world import World


class StageTrainer:
    """Trains `model` into `folder`, or goes on from the checkpoint that is there. Every rank makes the same calls."""

    def __init__(
        self,
        stage: Stage,
        folder: Path,
        model: Model,
        world: World,
        *,
        training_set: TrainingSet,
        validator: Validator,
        methods: Methods,
        origin: checkpoint.Origin,
        teacher_folder: Path | None,
    ) -> None:
        self.stage = stage
        self.folder = folder
        self.model = model
        self.world = world
        self.training_set = training_set
        self.validator = validator
        self.origin = origin
        self.dtype = choose_dtype(stage.precision, world.device)
        teacher = None
        if teacher_folder is not None:
            max_length = model.card.max_length
            teacher = Teacher.load(teacher_folder, max_length=max_length, device=world.device, dtype=self.dtype)
        self.updater = Updater(model.network.to(world.device), stage, self.dtype, teacher)
        # On a CPU, float32 decodes faster.
        self.translator = Translator(model, torch.float32 if world.device.type == "cpu" else self.dtype)
        self.methods = methods
        for method in methods.all:
            method.attach(model, self.updater, self.translator)
        self.journal = Journal(folder, world)
        self.signals = StopSignals(world)
        self.stored = checkpoint.read_header(folder)
        self.progress = checkpoint.Progress()
        if self.stored:
            self.progress = self.stored.progress
            self._restore()

    def run(self) -> None:
        """Trains to the stage's end, or until a signal asks it to save and stop."""
        has_new_settings = not self.stored or self.stored.stage != self.stage
        has_finished = self.progress.has_finished(self.stage)
        if not has_finished:
            self.world.lead(lambda: stage_folder.mark_unfinished(self.folder))
        if has_new_settings or not has_finished:
            with self.world.together():
                startup.choose_backends(self.updater)
        if has_new_settings:
            self._begin()
        if not has_finished:
            self._finish()
        self.world.lead(lambda: stage_folder.mark_finished(self.folder))

    def feed(self) -> Feed:
        """This rank's batches, from where the stage stands."""
        return Feed(
            self.training_set,
            self.model,
            self.stage,
            self.world,
            start=self.progress.position,
            longest_unpadded=startup.longest_unpadded(self.updater.weights.network.backends),
            methods=self.methods.all,
        )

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
        best_by = self.stage.validation.best_by
        values = self._measure_saved(self.folder)
        progress.best_loss = values["loss"]
        progress.best_score = values[best_by]

        folder = self.folder / snapshots.BEST
        kept = [update for update in snapshots.updates_in(folder) if update in progress.best_snapshots]
        progress.best_snapshots = {
            update: self._measure_saved(snapshots.path_of(folder, update))[best_by] for update in kept
        }
        with self.world.together():
            self._restore()

    def _measure_saved(self, folder: Path) -> dict[str, float]:
        with self.world.together():
            self.model.set_weights(Model.load(folder).network.state_dict(), folder)
        self.updater.weights.cast()
        return self._measure()

    # The updates

    def _finish(self) -> None:
        """Does what is left of the stage."""
        if self.world.leads:
            console.print(
                f"{self.folder.name}: {self.stage.task} from update {self.progress.update}, "
                f"in {self.dtype} on {self.world.size} × {self.world.device.type}"
            )
        self.journal.resume(self.progress.update)
        try:
            with self.signals:
                if self.progress.update == 0:
                    self._validate_the_start()
                if not self.progress.has_trained(self.stage):
                    self._train()
                if self.progress.has_trained(self.stage):
                    self._validate()
                self._save()
        except (KeyboardInterrupt, SystemExit):
            if self.world.leads and (saved := checkpoint.read_header(self.folder)):
                console.print(f"Stopped. The same command resumes from update {saved.progress.update}.")
            raise

    def _train(self) -> None:
        stage = self.stage
        progress = self.progress
        for method in self.methods.all:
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
                self.updater.update(feed.next_update(), self.world, self.methods.all)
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
        self.journal.record("train", self.progress.update, values)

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
        progress.note_validation(self.stage, score=values[self.stage.validation.best_by], loss=values["loss"])
        self.journal.record("valid", progress.update, values)
        self.world.lead(lambda: stage_folder.save_models(self.folder, self.model, self.stage, progress))

    def _save(self) -> None:
        progress = self.progress
        if progress.validated_update != progress.update:  # ruined weights must not replace good ones
            self.validator.check_finite(self.model, self.updater, self.world, update=progress.update)
        with self.world.together():
            if self.world.leads:
                checkpoint.save(self.folder, self.model, self.updater.optimizer, self.methods, progress, self.origin)
                stage_folder.drop_beaten_snapshots(self.folder, self.stage, progress)

    def _restore(self) -> None:
        checkpoint.restore(self.folder, self.model, self.updater.optimizer, self.methods)
