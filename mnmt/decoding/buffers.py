"""Memory that stays where it is, since a CUDA graph freezes every address."""

import itertools
from collections.abc import Callable

from torch import Tensor

from mnmt.support.devices import Nest, map_tensors


class Buffers:
    """One flat buffer for each tensor of a state. States of all shapes share them, so only the latest is valid.

    `on_move` is called when a buffer has to grow, which changes the addresses of every shape.
    """

    def __init__(self, on_move: Callable[[], None]) -> None:
        self._on_move = on_move
        self._buffers: dict[int, Tensor] = {}

    def hold(self, state: Nest) -> Nest:
        """A copy of the nested tuples `state`, none of whose tensors may lie in these buffers already."""
        numbers = itertools.count()

        def copied(tensor: Tensor) -> Tensor:
            number = next(numbers)
            size = tensor.numel()
            if number not in self._buffers or len(self._buffers[number]) < size:
                self._on_move()
                self._buffers.pop(number, None)  # first, so that its memory can be used again
                self._buffers[number] = tensor.new_empty(size + size // 2)  # so that it seldom has to grow again
            return self._buffers[number][:size].view(tensor.shape).copy_(tensor)

        return map_tensors(copied, state)
