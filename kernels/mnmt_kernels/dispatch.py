"""`torch.library` operators that skip the dispatcher where nothing traces or intercepts them.

Going through the dispatcher costs a small call as much as its kernel does.
"""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor, nn


def is_plain_eager(*arguments: object) -> bool:
    """Whether a kernel may be called on these arguments with no operator between."""
    if torch.compiler.is_compiling() or torch._C._get_tracing_state():
        return False
    if torch._C._len_torch_dispatch_stack() or torch._C._are_functorch_transforms_active():
        return False
    for x in arguments:
        if isinstance(x, Tensor) and (type(x) not in (Tensor, nn.Parameter) or x.is_meta or x.is_neg()):
            return False
    return True


def refuse_second_derivative(*_: Any) -> NoReturn:
    raise NotImplementedError(
        "mnmt's fused kernels have no second derivative; write this in plain torch, such as log_softmax, to get one"
    )


class Operator:
    """Registers `function` as `name`. `fake`, `setup_context` and `backward` are as `torch.library` defines them."""

    def __init__(
        self,
        name: str,
        function: Callable[..., Any],
        *,
        fake: Callable[..., Any],
        setup_context: Callable[..., None] = lambda ctx, inputs, output: None,
        backward: Callable[..., Any] = refuse_second_derivative,
    ) -> None:
        def forward(ctx: Any, *inputs: Any) -> Any:
            output = function(*inputs)
            setup_context(ctx, inputs, output)
            return output

        self.registered = torch.library.custom_op(name, function, mutates_args=())
        self.registered.register_fake(fake)
        self.registered.register_autograd(backward, setup_context=setup_context)
        self._function = function
        rules = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
        self._with_autograd: Any = type(name.replace("::", "_"), (torch.autograd.Function,), rules)

    def __call__(self, *arguments: Any) -> Any:
        if not is_plain_eager(*arguments):
            return self.registered(*arguments)
        if torch.is_grad_enabled():
            return self._with_autograd.apply(*arguments)
        return self._function(*arguments)
