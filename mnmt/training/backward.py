"""A backward that adds each weight's gradient to a sum as it makes it, and so holds no second copy of them.

autograd would keep a gradient until every use of its weight has given one, and then until its caller takes them all.
"""

import collections
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node

_HELD = 2**22  # elements of new gradients that wait to be added in one operation
#: It is told the names of the weights whose sums have become whole.
Added = Callable[[Iterable[str]], None]


class Leaf(NamedTuple):
    """A tensor that autograd differentiates by. Two may stand for one weight."""

    name: str
    tensor: Tensor
    total: Tensor  # where its gradient goes


def add_gradients(loss: Tensor, factor: Tensor, leaves: Sequence[Leaf], added: Added) -> None:
    """Of `factor` × `loss`. Each node that gives a leaf a gradient has it taken away, and autograd gets none."""
    uses = dict(_uses(loss, {id(leaf.tensor): leaf for leaf in leaves}))
    adder = _Adder(collections.Counter(leaf.name for own in uses.values() for leaf in own.values()), added)
    for node, own in uses.items():
        node.register_prehook(functools.partial(adder.catch_up, own))
        node.register_hook(functools.partial(adder.take, own))
    torch.autograd.grad(loss, [leaf.tensor for leaf in leaves], factor, allow_unused=True)
    adder.add_held()


def _uses(loss: Tensor, leaves: dict[int, Leaf]) -> Iterator[tuple[Node, dict[int, Leaf]]]:
    """Each node of the backward that reads leaves, with those by their places among its inputs."""
    waiting = [loss.grad_fn]
    seen = {None, loss.grad_fn}
    while waiting:
        node = waiting.pop()
        assert node is not None
        own = {}
        for place, (earlier, _) in enumerate(node.next_functions):
            if leaf := leaves.get(id(getattr(earlier, "variable", None))):
                own[place] = leaf
            elif earlier not in seen:
                seen.add(earlier)
                waiting.append(earlier)
        if own:
            yield node, own


class _Adder:
    def __init__(self, uses_left: collections.Counter[str], added: Added) -> None:
        self._uses_left = uses_left
        self._added = added
        self._held: dict[str, tuple[Tensor, Tensor]] = {}  # by the weight's name: its sum, and a gradient for that
        self._elements = 0
        self._whole: list[str] = []

    def catch_up(self, own: dict[int, Leaf], _: Any) -> None:
        """A node may add to a sum by itself, and the order of the additions decides how they round."""
        if any(leaf.name in self._held for leaf in own.values()):
            self.add_held()

    def take(self, own: dict[int, Leaf], gradients: Sequence[Tensor | None], _: Any) -> tuple[Tensor | None, ...]:
        for place, leaf in own.items():
            if (gradient := gradients[place]) is not None:
                if leaf.name in self._held:  # on a GPU, two additions to one sum in one operation would race
                    self.add_held()
                self._held[leaf.name] = leaf.total, gradient
                self._elements += gradient.numel()
            self._uses_left[leaf.name] -= 1
            if self._uses_left[leaf.name] == 0:
                self._whole.append(leaf.name)
        if self._elements >= _HELD:
            self.add_held()
        return tuple(None if place in own else gradient for place, gradient in enumerate(gradients))

    def add_held(self) -> None:
        pairs = self._held.values()
        for dtype in dict.fromkeys(gradient.dtype for _, gradient in pairs):  # a mixture is added one by one
            torch._foreach_add_(*zip(*(pair for pair in pairs if pair[1].dtype == dtype), strict=True))
        self._added(self._whole)
        self._held, self._elements, self._whole = {}, 0, []


class Lookup(nn.Module):
    """Stands in for `nn.Embedding`, whose backward makes a whole table. This one adds to its rows of `total`."""

    def __init__(self, weight: nn.Parameter, total: Tensor) -> None:
        super().__init__()
        self.weight = weight
        self.total = total

    def forward(self, tokens: Tensor) -> Tensor:
        """[T] → [T, width]."""
        return _Rows.apply(self, self.weight, tokens)


class _Rows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, lookup: Lookup, weight: Tensor, tokens: Tensor) -> Tensor:
        ctx.total = lookup.total
        ctx.save_for_backward(tokens)
        return weight.index_select(0, tokens)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[None, None, None]:
        (tokens,) = ctx.saved_tensors
        # A GPU's `index_add_` has no fixed order. So each token's rows are first summed into one, and the rest are 0.
        ordered = tokens.sort().values
        places = torch.searchsorted(ordered, tokens)
        sums = torch.ops.aten.embedding_dense_backward(upstream, places, len(tokens), -1, False)
        ctx.total.index_add_(0, ordered, sums)
        return None, None, None
