"""`Seq2SeqTrainer` with CrossConST as its training loss."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import Seq2SeqTrainer

from mnmt.integrations.transformers import _families
from mnmt.integrations.transformers._batch import COPY, IGNORE, CopyCollator
from mnmt.integrations.transformers._loss import compute_crossconst_loss
from mnmt.losses import LinearCrossConSTLoss


class CrossConSTTrainer(Seq2SeqTrainer):
    """Takes `Seq2SeqTrainer`'s arguments, and these of `compute_crossconst_loss`. Evaluation is plain CE.

    Label smoothing comes from `args.label_smoothing_factor`.
    """

    def __init__(
        self,
        *args: Any,
        alpha: float = 0.25,
        detach_paired: bool = False,
        fuse: bool = True,
        language_first: bool | None = None,
        memory_budget: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        if self.compute_loss_func is not None:
            raise ValueError("CrossConSTTrainer computes its own loss, and would not call compute_loss_func")
        # Both raise now what the first step would raise.
        assert self.model is not None
        _families.find_core(self.model)
        LinearCrossConSTLoss(alpha=alpha, detach_paired=detach_paired, memory_budget=memory_budget)

        self.alpha = alpha
        self._loss_options: dict[str, Any] = {
            "detach_paired": detach_paired,
            "fuse": fuse,
            "language_first": language_first,
            "memory_budget": memory_budget,
        }
        self.label_smoother = None  # evaluation is plain CE; the fused loss does its own smoothing
        self.data_collator = CopyCollator(self.data_collator)
        # Tells the Trainer that a loss given `num_items_in_batch` is already scaled for accumulation.
        self.model_accepts_loss_kwargs = True

    def get_batch_samples(self, epoch_iterator: Any, num_batches: int, device: torch.device) -> tuple[list[Any], Any]:
        """The update's batches, and the number to divide their losses by.

        The processes' gradients are averaged, so that number is the mean of their token counts.
        """
        batches, _ = super().get_batch_samples(epoch_iterator, num_batches, device)
        if not batches or "labels" not in batches[0]:
            return batches, None
        tokens = torch.stack([(batch["labels"] != IGNORE).sum() for batch in batches]).sum().to(device)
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
        if model.training:
            loss = compute_crossconst_loss(
                model,
                inputs,
                alpha=self.alpha,
                label_smoothing=self.args.label_smoothing_factor,
                normalizer=num_items_in_batch,
                **self._loss_options,
            )
            return (loss, {"loss": loss}) if return_outputs else loss
        # These models' own losses are means that ignore the item count, so the Trainer must not rescale them for it.
        return super().compute_loss(model, _without_copy(inputs), return_outputs, num_items_in_batch=None)

    def prediction_step(self, model: nn.Module, inputs: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        return super().prediction_step(model, _without_copy(inputs), *args, **kwargs)

    def _set_signature_columns_if_needed(self) -> None:
        """The Trainer drops the columns that the model's forward does not name."""
        super()._set_signature_columns_if_needed()
        columns: Any = self._signature_columns
        if COPY not in columns:
            columns.append(COPY)


def _without_copy(inputs: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in inputs.items() if key != COPY}
