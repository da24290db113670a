"""`torch.library` operators that skip the dispatcher where nothing traces or intercepts them.

Going through the dispatcher costs a small call as much as its kernel does.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from mnmt_kernels.torch_private import is_intercepted

PLAIN_TYPES = (Tensor, nn.Parameter)
_NOT_TENSORS = frozenset([type(None), bool, int, float, str, list])  # `isinstance` is slow to refuse these


def is_traced() -> bool:
    """Whether the compiler or anything else is watching the operators."""
    return torch.compiler.is_compiling() or is_intercepted()


def is_plain_eager(*arguments: object) -> bool:
    """Whether a kernel may be called on these arguments with no operator between."""
    if is_traced():
        return False
    for argument in arguments:
        kind = type(argument)
        if kind in _NOT_TENSORS:
            continue
        # A subclass or a meta tensor may have no memory, and that of a lazy negation holds the opposite values.
        if isinstance(argument, Tensor) and (kind not in PLAIN_TYPES or argument.is_meta or argument.is_neg()):
            return False
    return True


def refuse_second_derivative(*_: Any) -> NoReturn:
    """The autograd rule of an operator that is itself a backward."""
    raise NotImplementedError(
        "mnmt's fused kernels have no second derivative; write this in plain torch, such as log_softmax, to get one"
    )


def contiguous(tensor: Tensor | None) -> Tensor | None:
    """Of an argument that may be left out."""
    return None if tensor is None else tensor.contiguous()


def only_needed(ctx: Any, gradients: Sequence[Tensor | None]) -> tuple[Tensor | None, ...]:
    """What an autograd rule returns, given the first arguments' gradients: None for each argument that needs none."""
    pairs = itertools.zip_longest(gradients, ctx.needs_input_grad)
    return tuple(gradient if is_needed else None for gradient, is_needed in pairs)


def _save_nothing(ctx: Any, inputs: Any, output: Any) -> None:
    pass


class Operator:
    """Registers `function` as `name`. The keyword arguments are as `torch.library` defines them.

    Call it with positional arguments. `registered` is the operator itself, which always takes the dispatcher.
    """

    def __init__(
        self,
        name: str,
        function: Callable[..., Any],
        *,
        fake: Callable[..., Any],
        schema: str | None = None,
        setup_context: Callable[..., None] = _save_nothing,
        backward: Callable[..., Any] = refuse_second_derivative,
    ) -> None:
        self.registered = torch.library.custom_op(name, function, mutates_args=(), schema=schema)
        self.registered.register_fake(fake)
        self.registered.register_autograd(backward, setup_context=setup_context)
        self._function = function

        def forward(ctx: Any, *inputs: Any) -> Any:
            output = function(*inputs)
            setup_context(ctx, inputs, output)
            return output

        # The same rules as an `autograd.Function`. It is made with `type`, so that profiles show the operator's name.
        class_name = name.replace("::", "_")
        rules = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
        self._with_autograd: Any = type(class_name, (torch.autograd.Function,), rules)

    def __call__(self, *arguments: Any) -> Any:
        if not is_plain_eager(*arguments):
            return self.registered(*arguments)
        if torch.is_grad_enabled():
            return self._with_autograd.apply(*arguments)
        return self._function(*arguments)
