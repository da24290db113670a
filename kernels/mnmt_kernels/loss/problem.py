"""One call of the loss from hidden states: its inputs, and the gradients that it returns."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mnmt_kernels.loss.terms import Terms, loss_dtype


class Problem(NamedTuple):
    """The logits of side a are a·weightᵀ + bias. So are those of b, unless it is a teacher with a layer of its own."""

    a: Tensor  # [..., D]
    b: Tensor | None
    weight: Tensor  # [V, D]
    bias: Tensor | None
    teacher_weight: Tensor | None  # [V, b's width]
    teacher_bias: Tensor | None
    teacher_indices: Tensor | None  # [..., k]. With them, b is the teacher's log-probabilities of those classes
    target: Tensor  # [...]
    class_weight: Tensor | None
    terms: Terms
    ignore_index: int | None
    drop_ignored: bool  # ignored rows reach no product, at the price of one host synchronisation
    detach_b: bool  # no gradient passes through b's logits, not to the weight either
    dtype: torch.dtype  # the precision asked of the products
    teacher_dtype: torch.dtype | None
    dense: bool  # no product is taken in bytes
    budget: int | None  # bytes
    backend: str
    group: str | None  # the ranks that share the vocabulary, by `shards.name_of`

    def as_arguments(self) -> tuple[Any, ...]:
        """The fields as an operator takes them."""
        return tuple(self._replace(terms=list(self.terms)))  # type: ignore[arg-type]

    @classmethod
    def from_arguments(cls, arguments: Sequence[Any]) -> "Problem":
        """The inverse of `as_arguments`."""
        problem = cls(*arguments)
        return problem._replace(terms=Terms(*problem.terms))


#: `Problem`'s fields, as an operator's schema.
SCHEMA = (
    "Tensor a, Tensor? b, Tensor weight, Tensor? bias, Tensor? teacher_weight, Tensor? teacher_bias, "
    "Tensor? teacher_indices, Tensor target, Tensor? class_weight, float[] terms, SymInt? ignore_index, "
    "bool drop_ignored, bool detach_b, ScalarType dtype, ScalarType? teacher_dtype, bool dense, "
    "SymInt? budget, str backend, str? group"
)
TENSORS = SCHEMA.count("Tensor")  # which come first


class Needs(NamedTuple):
    """Which gradients to compute."""

    a: bool = False
    b: bool = False
    weight: bool = False
    bias: bool = False


class Gradients(NamedTuple):
    """In float32 or float64, shaped like the inputs. One that is not needed is empty."""

    a: Tensor
    b: Tensor
    weight: Tensor
    bias: Tensor


def empty_gradients(problem: Problem, needs: Needs) -> Gradients:
    """Room for the gradients."""

    def room(like: Tensor | None, is_needed: bool) -> Tensor:
        shape = like.shape if is_needed and like is not None else (0,)
        return problem.a.new_empty(shape, dtype=loss_dtype(problem.dtype))

    return Gradients(
        a=room(problem.a, needs.a),
        b=room(problem.b, needs.b),
        weight=room(problem.weight, needs.weight),
        bias=room(problem.bias, needs.bias),
    )
