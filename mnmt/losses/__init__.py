"""Fused cross-entropy and consistency losses. docs/losses.md is the reference."""

from mnmt.losses._linear import linear_consistency_loss, linear_cross_entropy, linear_crossconst_loss, linear_rdrop_loss
from mnmt.losses._logits import consistency_loss, cross_entropy, crossconst_loss, rdrop_loss
from mnmt.losses._modules import (
    ConsistencyLoss,
    CrossConSTLoss,
    CrossEntropyLoss,
    LinearConsistencyLoss,
    LinearCrossConSTLoss,
    LinearCrossEntropyLoss,
    LinearRDropLoss,
    RDropLoss,
)
from mnmt.losses._reduction import LossStats

__all__ = [
    "ConsistencyLoss",
    "CrossConSTLoss",
    "CrossEntropyLoss",
    "LinearConsistencyLoss",
    "LinearCrossConSTLoss",
    "LinearCrossEntropyLoss",
    "LinearRDropLoss",
    "LossStats",
    "RDropLoss",
    "consistency_loss",
    "cross_entropy",
    "crossconst_loss",
    "linear_consistency_loss",
    "linear_cross_entropy",
    "linear_crossconst_loss",
    "linear_rdrop_loss",
    "rdrop_loss",
]
