"""Packs a Transformer's weights for the C++ decoder in csrc/decode/, and calls it.

The C++ objects hold packed copies of the linear layers. They read the embedding, the positions and the norms where
those lie, so a `Packer` keeps such tensors alive.
"""

import torch
from torch import Tensor

from mnmt_kernels import _native, cpu
from mnmt_kernels.decode.problem import Batch, Ended, Found, Rules

Activation = _native.Activation
Linear = _native.PackedLinear
Norm = _native.PackedNorm
Attention = _native.PackedAttention
FeedForward = _native.PackedFeedForward
Layer = _native.PackedLayer
Stack = _native.PackedStack
PackedNetwork = _native.PackedNetwork

_WIDEST_STEP = 32  # a product writes whole steps, of any instruction set


class Packer:
    """Makes the parts of one network, for the instruction set that is in use."""

    def __init__(self, *, int8: bool) -> None:
        self.isa = cpu.ISAS[cpu.isa_name()]
        self._int8 = int8
        self._held: list[Tensor] = []

    def address(self, tensor: Tensor | None) -> int:
        """Of the tensor as contiguous float32, which lives as long as this packer."""
        if tensor is None:
            return 0
        self._held.append(_plain(tensor))
        return self._held[-1].data_ptr()

    def linear(self, weight: Tensor, bias: Tensor | None) -> Linear:
        """Of a weight [outputs, inputs]."""
        weight = _plain(weight)
        outputs, inputs = weight.shape
        return Linear(
            isa=self.isa,
            threads=torch.get_num_threads(),
            weight=weight.data_ptr(),
            bias=self.address(bias),
            outputs=outputs,
            inputs=inputs,
            is_int8=self._int8,
        )

    def norm(self, gain: Tensor | None, shift: Tensor | None) -> Norm:
        """A layer norm; or, of None, the identity."""
        return Norm(gain=self.address(gain), shift=self.address(shift))


class Network:
    """A packed network. Several threads may use it at once. `places` is how many positions each stack has."""

    def __init__(self, packed: PackedNetwork, packer: Packer, *, vocab_size: int, places: int) -> None:
        self._packed = packed
        self._packer = packer
        self._vocab_size = vocab_size
        self._places = places

    def search(self, batch: Batch, rules: Rules, limits: list[int], keys: list[int]) -> list[Found]:
        """Each source's best hypotheses, of 1 to `limits[i]` tokens. With sampling, `keys[i]` decides its draws."""
        assert len(limits) == len(keys) == len(batch.sources)
        assert min(limits) >= 1
        assert len(batch.prefix) + max(limits) <= self._places
        assert 1 <= rules.keep <= rules.beam
        self._check([rules.end])
        sampling = None if rules.sampling is None else _native.SearchSampling(**rules.sampling._asdict())
        native_rules = _native.SearchRules(
            end=rules.end,
            beam=rules.beam,
            keep=rules.keep,
            length_penalty=rules.length_penalty,
            no_repeat=rules.no_repeat,
            sampling=sampling,
        )
        return [
            Found([Ended(each.tokens, each.log_prob, each.score) for each in found.hypotheses], found.is_cut)
            for found in self._packed.search(self._native_batch(batch), native_rules, limits, keys)
        ]

    def score(self, batch: Batch, targets: list[list[int]]) -> list[list[float]]:
        """The log p of each token of each target. The targets end with `</s>`."""
        assert len(targets) == len(batch.sources)
        for target in targets:
            self._check(target)
            self._check(batch.prefix + target[:-1])
        return self._packed.score(self._native_batch(batch), targets)

    def _native_batch(self, batch: Batch) -> _native.SearchBatch:
        assert batch.sources
        assert all(0 <= token < self._vocab_size for token in batch.banned)
        for tokens in (batch.prefix, *batch.sources):
            self._check(tokens)
        return _native.SearchBatch(threads=torch.get_num_threads(), **batch._asdict())

    def _check(self, tokens: list[int]) -> None:
        """The C++ code takes its indices on trust."""
        assert 0 < len(tokens) <= self._places
        assert 0 <= min(tokens) <= max(tokens) < self._vocab_size


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, *, int8: bool) -> Tensor:
    """`F.linear` as the decoder computes it, so that the products can be checked by themselves."""
    x = _plain(x)
    outputs, inputs = weight.shape
    assert x.shape[1] == inputs
    out = x.new_empty((len(x), outputs + _WIDEST_STEP))
    packed = Packer(int8=int8).linear(weight, bias)
    packed.multiply(
        threads=torch.get_num_threads(),
        rows=len(x),
        inputs=x.data_ptr(),
        inputs_stride=inputs,
        out=out.data_ptr(),
        out_stride=out.stride(0),
    )
    return out[:, :outputs]


def _plain(tensor: Tensor) -> Tensor:
    assert tensor.is_cpu
    return tensor.detach().float().contiguous()
