"""The trained weights and their gradient, each as one float32 vector, and the half-precision copy that computes.

With one vector, the cast, the norm, the exchange between ranks and Adam are each one operation.
"""

import collections
import copy
from collections.abc import Collection

import torch
from torch import Tensor, nn

from mnmt.model.transformer import Transformer
from mnmt.training.shapes import round_up
from mnmt.training.stage import Part

_ALIGNMENT = 64  # elements: each tensor starts where the widest load can
BLOCK = 1024  # the vector is a whole number of these
_OUTPUT_WEIGHT = "embedding.weight"
_LARGE_TABLE = 2**23  # elements


class Weights:
    """It moves the network's parameters into `values`, of which they are then views.

    Those of the `frozen` parts stay outside it. They get no gradient, so autograd skips what only they would need.
    With `stacked`, the vectors begin with the layers' matrices, and those of one shape lie together with no gap.
    """

    def __init__(
        self, network: Transformer, dtype: torch.dtype, frozen: Collection[Part] = (), stacked: bool = False
    ) -> None:
        parameters = dict(network.named_parameters())
        for name, parameter in parameters.items():
            parameter.requires_grad_(_part_of(name) not in frozen)
        trained = [name for name in parameters if parameters[name].requires_grad]
        factors = [] if dtype == torch.float32 else network.factor_names()
        cast = [name for name in factors if parameters[name].requires_grad]
        matrices = {name: shape for name, shape in network.matrix_shapes().items() if stacked and name in trained}

        # The layout. What is cast comes first, so that one copy does it.
        order = [*sorted(matrices, key=matrices.__getitem__), *cast, *trained]
        self._shapes = {name: parameters[name].shape for name in order}
        self._stack_sizes: collections.Counter[tuple[int, int]] = collections.Counter()
        self._starts = {}
        self._cast_size = 0
        end = 0
        for name, shape in self._shapes.items():
            self._starts[name] = end
            if name in matrices:
                self._stack_sizes[matrices[name]] += shape.numel()
                end += shape.numel()
            else:
                end = round_up(end + shape.numel(), _ALIGNMENT)
            if name in cast:
                self._cast_size = end
        self.stacked_size = self._stack_sizes.total()

        # The float32 vectors.
        self.values = torch.zeros(round_up(end, BLOCK), dtype=torch.float32, device=network.device)
        for name, view in self.named(self.values).items():
            view.copy_(parameters[name].data)
            parameters[name].data = view
        self.gradient = torch.zeros_like(self.values)

        # The half-precision copy of the vectors' first part. It is empty in float32.
        self.rounded = self.values.new_zeros(self._cast_size, dtype=dtype)
        self._rounded_gradient = torch.zeros_like(self.rounded)
        rounded = {name: nn.Parameter(view) for name, view in self.named(self.rounded).items()}
        constants = {
            name: nn.Parameter(torch.empty_like(parameters[name], dtype=dtype), requires_grad=False)
            for name in factors
            if name not in rounded
        }
        self._constants = [(constant, parameters[name]) for name, constant in constants.items()]

        # The embedding is cast for the output layer alone. Its lookups stay in float32, as do their many small sums.
        used = parameters | rounded | constants
        self.output_weight = used[_OUTPUT_WEIGHT]
        used[_OUTPUT_WEIGHT] = parameters[_OUTPUT_WEIGHT]
        #: The network to compute with: a copy that has the parameters in `used`, and so no memory of its own.
        self.network = copy.deepcopy(network, memo={id(parameters[name]): used[name] for name in parameters})
        # A dense gradient of each lookup is a whole table of new pages, which a CPU is slow to get. On a GPU it is
        # cheap, and a sparse one's additions would have no fixed order.
        self.network.embedding.sparse = self.values.is_cpu and self.output_weight.numel() >= _LARGE_TABLE

        # What autograd differentiates by, and where each of those gradients goes.
        exact = [name for name in trained if used[name] is parameters[name]]
        self._exact_leaves = [parameters[name] for name in exact]
        self._exact_sums = list(map(self.named(self.gradient).__getitem__, exact))
        self._rounded_leaves = list(rounded.values())
        self._rounded_slots = list(self.named(self._rounded_gradient).values())
        self.cast()

    def named(self, vector: Tensor, start: int = 0) -> dict[str, Tensor]:
        """The part of each parameter that is in `vector`, which is laid out like `values` from `start` on."""
        return {
            name: vector.narrow(0, self._starts[name] - start, shape.numel()).view(shape)
            for name, shape in self._shapes.items()
            if start <= self._starts[name] < start + len(vector)
        }

    def stacks(self, vector: Tensor) -> list[Tensor]:
        """The stacked matrices of a vector that is laid out like `values`: [count, rows, columns] for each shape."""
        parts = vector[: self.stacked_size].split_with_sizes(list(self._stack_sizes.values()))
        return [part.view(-1, *shape) for part, shape in zip(parts, self._stack_sizes, strict=True)]

    def cast(self) -> None:
        """Renews the half-precision copy. It must be called whenever a weight has changed."""
        for constant, parameter in self._constants:
            constant.copy_(parameter)
        self.cast_trained()

    def cast_trained(self) -> None:
        """`cast`, where only `values` has changed."""
        if self._cast_size:
            self.rounded.copy_(self.values[: self._cast_size])

    def add_gradient(self, loss: Tensor, factor: Tensor) -> None:
        """Adds the gradient of `factor` × `loss`. Nothing is added until the whole backward has succeeded."""
        exact = len(self._exact_leaves)
        found = torch.autograd.grad(loss, self._exact_leaves + self._rounded_leaves, factor, materialize_grads=True)
        torch._foreach_add_(self._exact_sums, found[:exact])
        if self._cast_size:
            torch._foreach_copy_(self._rounded_slots, found[exact:])
            self.gradient[: self._cast_size].add_(self._rounded_gradient)


def _part_of(parameter: str) -> Part:
    """By its name in the network. A stack has its positions and its last norm, and the embedding the output's bias."""
    if parameter.startswith("encoder"):
        return "encoder"
    if parameter.startswith("decoder"):
        return "decoder"
    return "embedding"
