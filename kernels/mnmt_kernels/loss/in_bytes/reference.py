"""The products in bytes, in plain torch. csrc/loss/bytes/ computes the same.

With h a hidden state and w a row of the weight, their centres taken out, and R a rotation:

    h·w = R((h − centre)·balance) · R((w − mean)/balance)  +  centre·(w − mean)  +  h·mean

Only the first term is rounded. The logits' gradient is split in three: a *floor*, which label smoothing gives every
class of a row; the *head*, a few classes for each row; and the *tail*. Only the tail is rounded. It meets a centred
factor too, whose centre gets the tail's exact sums.

A product's left factor has unsigned bytes and its right factor signed ones, as the instructions ask. Where those are
`narrow`, they add pairs of products in 16 bits, and decode/int8.py says what that asks of the right factor.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

GROUP = 64  # a width is a multiple of this, and a row of logits has room for a multiple
ROW_TILE = 1024  # the classes that share a scale in a row of the tail
_MIXED_APART = 16
_SIGNS = 0x9E3779B97F4A7C15
_LEAST_RANGE = 1e-30


class Frame(NamedTuple):
    """What both factors of the logits are rounded in. Each is [D], in float32."""

    mean: Tensor  # of the weight's rows
    centre: Tensor  # near the mean of the hidden states
    balance: Tensor


class Split(NamedTuple):
    """The gradient of some rows' logits, in float32: `tail` at every class, plus `of_head` at the head's."""

    tail: Tensor  # [rows, V], with the floor. At the head, and in the room past the last class, it is only the floor
    floor: Tensor  # [rows]
    head: Tensor  # [rows, slots], int64
    of_head: Tensor  # [rows, slots], without the floor. It is 0 where a slot repeats a class


class Centred(NamedTuple):
    """Hidden states as centre + norms·unit, so that one long state does not set the rounding of all."""

    centre: Tensor  # [D]
    norms: Tensor  # [rows]
    unit: Tensor  # [rows, D]


def padded(vocab: int) -> int:
    """In whole groups."""
    return -(-vocab // GROUP) * GROUP


def is_narrow() -> bool:
    """These formulas have no such limit, unless a test asks for those of a chip that has."""
    return False


def moments(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """Each column's mean and variance."""
    variance, mean = torch.var_mean(matrix.float(), 0, correction=0)
    return mean, variance


def best_classes(logits: Tensor, target: Tensor, k: int) -> Tensor:
    """[rows, k]: each row's largest but for its target, in order."""
    return logits.scatter(1, target[:, None], -torch.inf).topk(k).indices


class Layer:
    """An output layer, and the one rounded copy that serves both its logits and the hidden states' gradient."""

    def __init__(self, weight: Tensor, bias: Tensor | None, frame: Frame) -> None:
        self.weight = weight.float()
        self.bias = self.weight.new_zeros(len(weight)) if bias is None else bias
        self.frame = frame
        self.bytes, self.scales = _signed(_rotated((self.weight - frame.mean) / frame.balance), pairs_apart=GROUP // 4)

    def logits(self, hidden: Tensor, out: Tensor) -> None:
        """Writes the rounded logits [rows, V]."""
        mean, centre, balance = self.frame
        rounded = _unsigned(_rotated((hidden - centre) * balance)) @ (self.bytes * self.scales).T
        out.copy_(rounded + ((self.weight - mean) @ centre + self.bias) + (hidden @ mean)[:, None])

    def exact(self, hidden: Tensor, classes: Tensor) -> Tensor:
        """The logits of these classes [rows, slots]."""
        return (self.weight[classes] * hidden[:, None]).sum(2) + self.bias[classes]

    def hidden_gradient(self, gradient: Split) -> Tensor:
        """[rows, D]. The weight's scales go to the tail, which is then rounded by row."""
        tail = gradient.tail - gradient.floor[:, None]
        levels = 126 if is_narrow() else 254  # the weight's pairs were not bounded along the classes
        tiles = (tail * self.scales.T).split(ROW_TILE, 1)
        rotated = torch.cat([_unsigned(tile, levels) for tile in tiles], 1) @ self.bytes
        of_tail = _flipped(_hadamard(rotated)) * self.frame.balance
        of_mean = gradient.tail.sum(1, keepdim=True) * self.frame.mean
        return of_tail + of_mean + (gradient.of_head[..., None] * self.weight[gradient.head]).sum(1)


def weight_tail(
    tail: Tensor, floor: Tensor, hidden: Centred, constant: Tensor, total: Tensor | None, first: bool
) -> Tensor:
    """Adds (tail − floor)ᵀ·hidden + `constant` [D] to `total` [V, D], if there is one. The `first` call overwrites it.

    The tail is rounded by column, so that a rare class keeps its relative accuracy. It returns the columns' sums.
    """
    columns = (tail - floor[:, None]).T
    sums = columns.sum(1)
    if total is not None:
        unit, scales = _signed(hidden.unit.T, pairs_apart=1)
        part = _unsigned(columns * hidden.norms) @ (unit * scales).T + sums[:, None] * hidden.centre + constant
        total.copy_(part if first else total + part)
    return sums


def add_weight_head(total: Tensor, gradient: Split, hidden: Tensor) -> None:
    """Adds the head's part of the weight's gradient."""
    total.index_add_(0, gradient.head.flatten(), (gradient.of_head[..., None] * hidden[:, None]).flatten(0, 1))


def _unsigned(x: Tensor, levels: int = 254) -> Tensor:
    """What each row's bytes stand for: that many steps from its lowest to its highest, on a grid that holds 0."""
    spread = x.amax(1, keepdim=True).clamp(min=0) - x.amin(1, keepdim=True).clamp(max=0)
    return (x * (levels / spread).where(spread > _LEAST_RANGE, 0)).round() * (spread / levels)


def _signed(x: Tensor, pairs_apart: int) -> tuple[Tensor, Tensor]:
    """Each row's bytes, and the scale [rows, 1] that they are multiples of."""
    reach = x.abs().amax(1, keepdim=True)
    if is_narrow():
        pairs = F.pad(x, (0, x.shape[1] % 2)).unflatten(1, (-1, 2, pairs_apart)).sum(2).flatten(1)
        reach = reach.maximum(pairs.abs().amax(1, keepdim=True))
    return (x * (127 / reach).where(reach > _LEAST_RANGE, 0)).round(), reach / 127


def _rotated(x: Tensor) -> Tensor:
    """Mining's rotation, of csrc/simd/rotation.h. Each of its two steps is its own inverse."""
    return _hadamard(_flipped(x))


def _flipped(x: Tensor) -> Tensor:
    return x * x.new_tensor([1 - 2 * (_SIGNS >> (d // _MIXED_APART % 64) & 1) for d in range(x.shape[1])])


def _hadamard(x: Tensor) -> Tensor:
    half = _MIXED_APART
    while x.shape[1] % (2 * half) == 0:
        first, second = x.unflatten(1, (-1, 2, half)).unbind(2)
        x = torch.stack([first + second, first - second], 2).flatten(1) * 0.5**0.5
        half *= 2
    return x
