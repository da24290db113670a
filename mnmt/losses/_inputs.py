"""The tensors of one call, by the names of its arguments, and the checks that they fit together.

Until `check` has passed, a field holds whatever the caller gave. `second` is `Weights.second`. With `is_slice` the
classes are one rank's part of the vocabulary, which may be none.
"""

import math
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.nn import functional as F

from mnmt.losses import _checks, _options


class Logits(NamedTuple):
    """Of a loss over logits."""

    logits: Tensor  # [..., V]
    target: Tensor | None  # [...]
    paired_logits: Tensor | None = None
    teacher_logits: Tensor | None = None
    teacher_indices: Tensor | None = None  # [..., k]
    teacher_log_probs: Tensor | None = None

    def known_options(self) -> _options.Known:
        """The options that go with these inputs."""
        return _options.LOGITS_OPTIONS

    def rows(self) -> tuple[str, Tensor]:
        """The argument that has one vector for each target, and its name."""
        return "logits", self.logits

    def classes(self) -> int:
        """How many this process holds."""
        return self.logits.shape[-1]

    def check(self, second: str | None, is_slice: bool) -> None:
        """Of all but the target."""
        _checks.floats("logits", self.logits, may_be_empty=is_slice)
        if second == "paired":
            paired = _checks.floats("paired_logits", self.paired_logits, may_be_empty=is_slice)
            _checks.check_pair("logits", self.logits, paired)
            _checks.check_dtype("paired_logits", paired, "logits", self.logits)
        if second == "teacher":
            teacher = _checks.floats("teacher_logits", self.teacher_logits, may_be_empty=is_slice)
            _checks.check_teacher("logits", self.logits, teacher)
            _checks.check_same_vocabulary("logits", self.classes(), teacher.shape[-1])
        if second == "top_k":
            _checks.check_top_k(self.teacher_indices, self.teacher_log_probs, *self.rows())

    def with_masked_class(self) -> "Logits":
        """With one more class, at −inf. The kernels need a column, and this one changes no result."""

        def padded(logits: Tensor | None) -> Tensor | None:
            return None if logits is None else F.pad(logits, (0, 1), value=-math.inf)

        return self._replace(
            logits=F.pad(self.logits, (0, 1), value=-math.inf),
            paired_logits=padded(self.paired_logits),
            teacher_logits=padded(self.teacher_logits),
        )


class Hidden(NamedTuple):
    """Of a loss over hidden states."""

    hidden: Tensor  # [..., D]
    weight: Tensor  # [V, D]
    bias: Tensor | None  # [V]
    target: Tensor | None  # [...]
    paired_hidden: Tensor | None = None
    teacher_hidden: Tensor | None = None
    teacher_weight: Tensor | None = None
    teacher_bias: Tensor | None = None
    teacher_indices: Tensor | None = None  # [..., k]
    teacher_log_probs: Tensor | None = None

    def known_options(self) -> _options.Known:
        """The options that go with these inputs."""
        return _options.LINEAR_OPTIONS

    def rows(self) -> tuple[str, Tensor]:
        """The argument that has one vector for each target, and its name."""
        return "hidden", self.hidden

    def classes(self) -> int:
        """How many this process holds."""
        return self.weight.shape[0]

    def check(self, second: str | None, is_slice: bool) -> None:
        """Of all but the target."""
        _checks.floats("hidden", self.hidden)
        if second == "paired":
            _checks.check_pair("hidden", self.hidden, _checks.floats("paired_hidden", self.paired_hidden))
        _checks.output_layer("", self.hidden, self.weight, self.bias, is_slice)
        self.precision()
        if second == "teacher":
            teacher = _checks.floats("teacher_hidden", self.teacher_hidden)
            _checks.check_teacher("hidden", self.hidden, teacher)
            weight = _checks.output_layer("teacher_", teacher, self.teacher_weight, self.teacher_bias, is_slice)
            _checks.check_same_vocabulary("weight", self.classes(), weight.shape[0])
            self.teacher_precision()
        if second == "top_k":
            _checks.check_top_k(self.teacher_indices, self.teacher_log_probs, *self.rows())

    def precision(self) -> torch.dtype:
        """That of the products with `weight`."""
        others = {"paired_hidden": self.paired_hidden, "weight": self.weight, "bias": self.bias}
        return _precision("hidden", self.hidden, others)

    def teacher_precision(self) -> torch.dtype | None:
        """That of the product with `teacher_weight`."""
        if self.teacher_hidden is None:
            return None
        others = {"teacher_weight": self.teacher_weight, "teacher_bias": self.teacher_bias}
        return _precision("teacher_hidden", self.teacher_hidden, others)

    def with_masked_class(self) -> "Hidden":
        """With one more class, at −inf. The kernels need a column, and this one changes no result."""
        weight, bias = _with_masked_class(self.weight, self.bias)
        padded = self._replace(weight=weight, bias=bias)
        if self.teacher_weight is None:
            return padded
        weight, bias = _with_masked_class(self.teacher_weight, self.teacher_bias)
        return padded._replace(teacher_weight=weight, teacher_bias=bias)


Inputs = TypeVar("Inputs", Logits, Hidden)


def teacher_dtype(teacher: torch.dtype, student: torch.dtype) -> torch.dtype:
    """The kernels read a teacher in its own dtype, except that float64 goes only with float64."""
    if student == torch.float64:
        return student
    return torch.float32 if teacher == torch.float64 else teacher


def savable(tensor: Tensor | None) -> Tensor | None:
    """A copy of a tensor that was made under `torch.inference_mode`, which autograd refuses to keep for a backward."""
    if tensor is None or torch.compiler.is_compiling() or not torch.is_grad_enabled():
        return tensor
    return tensor.clone() if tensor.is_inference() else tensor


def _precision(name: str, hidden: Tensor, others: dict[str, Tensor | None]) -> torch.dtype:
    """As for `F.linear`: autocast's, which leaves float64 alone, or else the one dtype of all the inputs."""
    given = {other: tensor for other, tensor in others.items() if tensor is not None}
    device = hidden.device.type
    has_doubles = any(tensor.dtype == torch.float64 for tensor in (hidden, *given.values()))
    if device != "meta" and torch.is_autocast_enabled(device) and not has_doubles:
        return torch.get_autocast_dtype(device)
    for other, tensor in given.items():
        _checks.check_dtype(other, tensor, name, hidden)
    return hidden.dtype


def _with_masked_class(weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor]:
    if bias is None:
        bias = weight.new_zeros(len(weight))
    return F.pad(weight, (0, 0, 0, 1)), F.pad(bias, (0, 1), value=-math.inf)
