"""Fused cross-entropy, consistency and distillation losses. docs/losses.md is the reference."""

from mnmt.losses._linear import (
    linear_consistency_loss,
    linear_cross_entropy,
    linear_crossconst_loss,
    linear_distillation_loss,
    linear_rdrop_loss,
    linear_top_k_distillation_loss,
)
from mnmt.losses._logits import (
    consistency_loss,
    cross_entropy,
    crossconst_loss,
    distillation_loss,
    rdrop_loss,
    top_k_distillation_loss,
)
from mnmt.losses._modules import (
    ConsistencyLoss,
    CrossConSTLoss,
    CrossEntropyLoss,
    DistillationLoss,
    LinearConsistencyLoss,
    LinearCrossConSTLoss,
    LinearCrossEntropyLoss,
    LinearDistillationLoss,
    LinearRDropLoss,
    LinearTopKDistillationLoss,
    RDropLoss,
    TopKDistillationLoss,
)
from mnmt.losses._stats import LossStats, TokenStats
from mnmt.losses._top_k import TopK, linear_top_k

__all__ = [
    "ConsistencyLoss",
    "CrossConSTLoss",
    "CrossEntropyLoss",
    "DistillationLoss",
    "LinearConsistencyLoss",
    "LinearCrossConSTLoss",
    "LinearCrossEntropyLoss",
    "LinearDistillationLoss",
    "LinearRDropLoss",
    "LinearTopKDistillationLoss",
    "LossStats",
    "RDropLoss",
    "TokenStats",
    "TopK",
    "TopKDistillationLoss",
    "consistency_loss",
    "cross_entropy",
    "crossconst_loss",
    "distillation_loss",
    "linear_consistency_loss",
    "linear_cross_entropy",
    "linear_crossconst_loss",
    "linear_distillation_loss",
    "linear_rdrop_loss",
    "linear_top_k",
    "linear_top_k_distillation_loss",
    "rdrop_loss",
    "top_k_distillation_loss",
]
