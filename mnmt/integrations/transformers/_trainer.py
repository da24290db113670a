"""transformers' trainer with CrossConST, R-Drop or distillation as its training loss."""

from typing import Any

from torch import nn

from mnmt.integrations.transformers import _models
from mnmt.integrations.transformers._base_trainer import FusedTrainer
from mnmt.integrations.transformers._collator import COPY_COLUMNS, TEACHER_COLUMNS, CopyCollator, TopKCollator
from mnmt.integrations.transformers._loss import compute_crossconst_loss, compute_distillation_loss, compute_rdrop_loss
from mnmt.losses import LinearCrossConSTLoss, LinearDistillationLoss, LinearRDropLoss


class CrossConSTTrainer(FusedTrainer):
    """Takes `Seq2SeqTrainer`'s arguments, and these of `compute_crossconst_loss`. Evaluation is plain CE.

    Label smoothing comes from `args.label_smoothing_factor`.
    """

    _loss_columns = COPY_COLUMNS

    def __init__(
        self,
        *args: Any,
        alpha: float = 0.25,
        detach_paired: bool = False,
        fuse: bool = True,
        language_first: bool | None = None,
        memory_budget: int | None = None,
        dense: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        # The module checks the arguments.
        LinearCrossConSTLoss(alpha=alpha, detach_paired=detach_paired, memory_budget=memory_budget, dense=dense)
        self.alpha = alpha
        self._loss_options: dict[str, Any] = {
            "detach_paired": detach_paired,
            "fuse": fuse,
            "language_first": language_first,
            "memory_budget": memory_budget,
            "dense": dense,
        }
        self.data_collator = CopyCollator(self.data_collator)

    def _training_loss(self, model: nn.Module, inputs: dict[str, Any], **options: Any) -> Any:
        return compute_crossconst_loss(model, inputs, alpha=self.alpha, **self._loss_options, **options)


class RDropTrainer(FusedTrainer):
    """As `CrossConSTTrainer`, with the loss and the arguments of `compute_rdrop_loss`."""

    def __init__(
        self,
        *args: Any,
        alpha: float = 5.0,
        fuse: bool = True,
        memory_budget: int | None = None,
        dense: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        # The module checks the arguments.
        LinearRDropLoss(alpha=alpha, memory_budget=memory_budget, dense=dense)
        self.alpha = alpha
        self._loss_options: dict[str, Any] = {"fuse": fuse, "memory_budget": memory_budget, "dense": dense}

    def _training_loss(self, model: nn.Module, inputs: dict[str, Any], **options: Any) -> Any:
        return compute_rdrop_loss(model, inputs, alpha=self.alpha, **self._loss_options, **options)


class DistillationTrainer(FusedTrainer):
    """As `CrossConSTTrainer`, with the loss and the arguments of `compute_distillation_loss`.

    A teacher that is wholly on the CPU is moved to the student's device. It is never trained or saved. With no
    teacher, the data has the columns `teacher_indices` and `teacher_log_probs`.
    """

    def __init__(
        self,
        *args: Any,
        teacher: nn.Module | None = None,
        alpha: float = 0.5,
        temperature: float = 1.0,
        beta: float = 0.0,
        fuse: bool = True,
        memory_budget: int | None = None,
        dense: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        # The module checks the arguments.
        LinearDistillationLoss(
            alpha=alpha, temperature=temperature, beta=beta, memory_budget=memory_budget, dense=dense
        )
        self.alpha = alpha
        self._loss_options: dict[str, Any] = {
            "temperature": temperature,
            "beta": beta,
            "fuse": fuse,
            "memory_budget": memory_budget,
            "dense": dense,
        }
        self.teacher = teacher
        if teacher is None:
            self._loss_columns = TEACHER_COLUMNS
            self.data_collator = TopKCollator(self.data_collator)
            return
        _models.check_teacher(self._core(), _models.find_core(teacher))
        if self.args.device.type != "cpu" and _is_unplaced(teacher):
            teacher.to(self.args.device)

    def _training_loss(self, model: nn.Module, inputs: dict[str, Any], **options: Any) -> Any:
        with self.accelerator.autocast():  # Accelerate wraps only the student's forward in it
            return compute_distillation_loss(
                model, inputs, teacher=self.teacher, alpha=self.alpha, **self._loss_options, **options
            )


def _is_unplaced(model: nn.Module) -> bool:
    """Whether the model is as `from_pretrained` leaves it: on the CPU, and neither sharded nor quantised."""
    return all(type(weight) is nn.Parameter and weight.device.type == "cpu" for weight in model.parameters())
