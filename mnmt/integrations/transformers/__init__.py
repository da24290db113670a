"""CrossConST, R-Drop and distillation for transformers' models. docs/other-trainers.md is the guide."""

try:
    import transformers as _transformers
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        'mnmt.integrations.transformers needs the "transformers" extra: pip install ".[transformers]" in mnmt\'s '
        "checkout",
        name="transformers",
    ) from error

if int(_transformers.__version__.partition(".")[0]) < 5:
    raise ImportError(f"mnmt.integrations.transformers needs transformers 5, found {_transformers.__version__}")

from mnmt.integrations.transformers._collator import CopyCollator, TopKCollator
from mnmt.integrations.transformers._loss import compute_crossconst_loss, compute_distillation_loss, compute_rdrop_loss
from mnmt.integrations.transformers._top_k import compute_top_k
from mnmt.integrations.transformers._trainer import CrossConSTTrainer, DistillationTrainer, RDropTrainer

__all__ = [
    "CopyCollator",
    "CrossConSTTrainer",
    "DistillationTrainer",
    "RDropTrainer",
    "TopKCollator",
    "compute_crossconst_loss",
    "compute_distillation_loss",
    "compute_rdrop_loss",
    "compute_top_k",
]
