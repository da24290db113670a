"""The trained weights and their gradient, each as one float32 vector, and the half-precision copy that computes.

With one vector, the cast and the norm are each one operation, and the ranks can share it out in even parts.
"""

import collections
import copy
import functools
from collections.abc import Collection

import torch
from torch import Tensor, nn

from mnmt.model.transformer import Transformer
from mnmt.training.backward import Added, Leaf, Lookup, add_gradients
from mnmt.training.shapes import round_up
from mnmt.training.stage import Part

ALIGNMENT = 64  # elements: each tensor starts where the widest load can
BLOCK = 1024  # the vector is a whole number of these
_OUTPUT_WEIGHT = "embedding.weight"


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
        self.stack_sizes: collections.Counter[tuple[int, int]] = collections.Counter()  # elements, in their order
        self._starts = {}
        self._cast_size = 0
        end = 0
        for name, shape in self._shapes.items():
            self._starts[name] = end
            if name in matrices:
                self.stack_sizes[matrices[name]] += shape.numel()
                end += shape.numel()
            else:
                end = round_up(end + shape.numel(), ALIGNMENT)
            if name in cast:
                self._cast_size = end
        self.stacked_size = self.stack_sizes.total()

        # The float32 vectors.
        self.values = torch.zeros(round_up(end, BLOCK), dtype=torch.float32, device=network.device)
        for name, view in self.named(self.values).items():
            view.copy_(parameters[name].data)
            parameters[name].data = view
        self.gradient = torch.zeros_like(self.values)

        # The half-precision copy of the vectors' first part. It is empty in float32.
        self.rounded = self.values.new_zeros(self._cast_size, dtype=dtype)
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
        self._sharing = functools.partial(_with_parameters, network, used)
        #: The network to train.
        self.network = self.shared_network()
        totals = self.named(self.gradient)
        #: The sum of the output layer's gradients, unless it is frozen.
        self.output_total = totals.get(_OUTPUT_WEIGHT)
        if self.output_total is not None:
            self.network.add_module("embedding", Lookup(parameters[_OUTPUT_WEIGHT], self.output_total))

        exact = {name: parameters[name] for name in trained if used[name] is parameters[name]}
        self._leaves = [Leaf(name, tensor, totals[name]) for name, tensor in [*exact.items(), *rounded.items()]]
        self.cast()

    def shared_network(self) -> Transformer:
        """A network that computes with these weights, in their precision, and has no memory of its own."""
        return self._sharing()

    def spans(self) -> dict[str, range]:
        """Where each parameter lies in the vectors."""
        return {name: range(start, start + self._shapes[name].numel()) for name, start in self._starts.items()}

    def named(self, vector: Tensor) -> dict[str, Tensor]:
        """Each parameter's part of a vector that is laid out like `values`, or like a first part of it."""
        return {
            name: vector.narrow(0, self._starts[name], shape.numel()).view(shape)
            for name, shape in self._shapes.items()
            if self._starts[name] < len(vector)
        }

    def cast(self) -> None:
        """Renews the half-precision copy. It must be called whenever a weight has changed."""
        for constant, parameter in self._constants:
            constant.copy_(parameter)
        self.cast_trained()

    def cast_trained(self) -> None:
        """`cast`, where only `values` has changed."""
        if self._cast_size:
            self.rounded.copy_(self.values[: self._cast_size])

    def add_gradient(self, loss: Tensor, factor: Tensor, added: Added = lambda names: None) -> None:
        """Adds the gradient of `factor` × `loss` as the backward makes it. So a failure leaves a part of it added."""
        add_gradients(loss, factor, self._leaves, added)


def _with_parameters(network: Transformer, parameters: dict[str, nn.Parameter]) -> Transformer:
    return copy.deepcopy(network, memo={id(own): parameters[name] for name, own in network.named_parameters()})


def _part_of(parameter: str) -> Part:
    """By its name in the network. A stack has its positions and its last norm, and the embedding the output's bias."""
    if parameter.startswith("encoder"):
        return "encoder"
    if parameter.startswith("decoder"):
        return "decoder"
    return "embedding"
