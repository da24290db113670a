"""What the three trainers share: token counts for accumulation, the logged terms, and plain evaluation."""

import dataclasses
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Seq2SeqTrainer, Seq2SeqTrainingArguments

from mnmt.integrations.transformers import _head, _models, _padding, _passes
from mnmt.integrations.transformers._collator import IGNORE, for_the_model
from mnmt.losses import LossStats, cross_entropy


class FusedTrainer(Seq2SeqTrainer):
    """A `Seq2SeqTrainer`, for causal LMs too, that trains with the loss of `_training_loss`."""

    _loss_columns: tuple[str, ...] = ()  # that this loss reads, and no model

    def __init__(self, model: Any = None, args: Any = None, *others: Any, **kwargs: Any) -> None:
        super().__init__(model, _with_generation_settings(args), *others, **kwargs)
        if self.compute_loss_func is not None:
            raise ValueError(f"{type(self).__name__} computes its own loss, and would not call compute_loss_func")
        parallelism = self.accelerator.parallelism_config
        if parallelism is not None and (parallelism.cp_enabled or parallelism.sp_enabled):
            raise ValueError(f"{type(self).__name__} needs whole sequences, which context parallelism splits")
        self._core()  # raises now what the first step would raise

        self.label_smoother = None  # evaluation is plain CE; the fused loss does its own smoothing
        # Tells the Trainer that a loss given `num_items_in_batch` is already scaled for accumulation.
        self.model_accepts_loss_kwargs = True
        # [3]: the sums of CE, the divergence and the tokens since the last log, each scaled as the loss is.
        self._unlogged: Tensor | None = None

    def _core(self) -> Any:
        assert self.model is not None
        return _models.find_core(self.model)

    def _training_loss(self, model: nn.Module, inputs: dict[str, Any], **options: Any) -> Any:
        """Calls the method's `compute_*_loss` with these options."""
        raise NotImplementedError

    def _set_signature_columns_if_needed(self) -> None:
        """The Trainer drops the columns that the model's forward does not name."""
        super()._set_signature_columns_if_needed()
        columns: Any = self._signature_columns
        columns += [column for column in self._loss_columns if column not in columns]

    def get_batch_samples(self, epoch_iterator: Any, num_batches: int, device: torch.device) -> tuple[list[Any], Any]:
        """The update's batches, and the number to divide their losses by.

        The processes' gradients are averaged, so that number is the mean of their token counts.
        """
        batches, _ = super().get_batch_samples(epoch_iterator, num_batches, device)
        if not batches or "labels" not in batches[0]:
            return batches, None
        core = self._core()
        targets = [_passes.target_of(core, _padding.on_the_right(core, batch).columns) for batch in batches]
        counts = [(target != IGNORE).sum() for target in targets]
        tokens = torch.stack(counts).sum().to(device)
        if self.args.average_tokens_across_devices and self.args.world_size > 1:
            return batches, self.accelerator.gather(tokens).float().mean()
        return batches, tokens

    def compute_loss(
        self,
        model: nn.Module,
        inputs: dict[str, Any],
        return_outputs: bool = False,
        num_items_in_batch: Tensor | int | None = None,
    ) -> Any:
        """The method's loss while training, and plain cross-entropy in evaluation."""
        if not model.training:
            loss, outputs = self._evaluation_loss(model, inputs)
            return (loss, outputs) if return_outputs else loss
        loss, stats = self._training_loss(
            model,
            inputs,
            label_smoothing=self.args.label_smoothing_factor,
            normalizer=num_items_in_batch,
            return_stats=True,
        )
        self._remember(stats, num_items_in_batch)
        return (loss, {"loss": loss}) if return_outputs else loss

    def _evaluation_loss(self, model: nn.Module, inputs: dict[str, Any]) -> tuple[Tensor, dict[str, Any]]:
        """The batch's mean, over the tokens that training would count. A model's own loss may shift them otherwise."""
        core = self._core()
        batch = _padding.on_the_right(core, inputs)
        passes = _passes.one_pass(core, batch.columns)
        passes.arguments.pop("skip_logits", None)  # the Trainer's request to Liger, which would then give none
        outputs = _head.call(model, passes.arguments)
        loss = cross_entropy(outputs.logits, passes.target.to(outputs.logits.device))
        return loss, {**outputs, "loss": loss, "logits": batch.put_back(outputs.logits)}

    def prediction_step(
        self, model: nn.Module, inputs: dict[str, Any], prediction_loss_only: bool, *args: Any, **kwargs: Any
    ) -> Any:
        """Evaluates or generates, without the columns that only the loss reads."""
        inputs = for_the_model(inputs)
        step = super().prediction_step
        settings: Any = self.args  # it has the fields of `Seq2SeqTrainingArguments`
        if prediction_loss_only or not settings.predict_with_generate:
            return step(model, inputs, prediction_loss_only, *args, **kwargs)

        # Beside generating, `Seq2SeqTrainer` takes the model's own loss, and not that of `compute_loss`.
        core = self._core()
        if not _models.is_causal(core):
            return step(model, _padding.on_the_right(core, inputs).columns, False, *args, **kwargs)
        _, generated, labels = step(model, inputs, False, *args, **kwargs)  # which needs its padding on the left
        loss = step(model, inputs, True)[0] if "labels" in inputs else None
        return loss, generated, labels

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        """Adds `ce` and `kl` to each training loss, averaged over the same updates and processes."""
        if "loss" in logs and self._unlogged is not None:
            ce, kl, tokens = self.accelerator.reduce(self._unlogged.to(self.args.device), "sum").tolist()
            logs["ce"] = ce / tokens if tokens else 0.0
            logs["kl"] = kl / tokens if tokens else 0.0
        if "loss" in logs or "train_loss" in logs:  # the second ends a run
            self._unlogged = None
        super().log(logs, start_time)

    def _remember(self, stats: LossStats, normalizer: Tensor | int | None) -> None:
        """Adds a batch to the next log, without waiting for the device."""
        sums = torch.stack([stats.ce.float(), stats.divergence.float(), stats.tokens.float()])
        divisor = torch.as_tensor(stats.tokens if normalizer is None else normalizer).to(sums)
        scaled = torch.where(divisor == 0, 0, sums / divisor)
        self._unlogged = scaled if self._unlogged is None else self._unlogged + scaled


def _with_generation_settings(args: Any) -> Any:
    """Gives plain `TrainingArguments`, as causal LMs use them, the defaults that `Seq2SeqTrainer` reads."""
    if args is None:
        return Seq2SeqTrainingArguments("tmp_trainer")  # the Trainer's own default folder
    for field in dataclasses.fields(Seq2SeqTrainingArguments):
        if not hasattr(args, field.name):
            setattr(args, field.name, field.default)
    return args
