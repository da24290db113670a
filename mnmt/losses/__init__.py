"""Fused cross-entropy and consistency losses. docs/losses.md is the reference."""

from mnmt.losses._logits import consistency_loss, cross_entropy, crossconst_loss, rdrop_loss
from mnmt.losses._modules import ConsistencyLoss, CrossConSTLoss, CrossEntropyLoss, RDropLoss
from mnmt.losses._reduction import LossStats

__all__ = [
    "ConsistencyLoss",
    "CrossConSTLoss",
    "CrossEntropyLoss",
    "LossStats",
    "RDropLoss",
    "consistency_loss",
    "cross_entropy",
    "crossconst_loss",
    "rdrop_loss",
]
