"""Fused kernels for multilingual machine translation, and a trainer around them.

The public interface is the names below, `mnmt.losses`, `mnmt.mining`, `mnmt.evaluation` and `mnmt.integrations`. The
rest may change.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mnmt.decoding.results import Hypothesis, PairScore
    from mnmt.decoding.sampling import Sampling
    from mnmt.decoding.translator import Translator
    from mnmt.evaluation.api import evaluate
    from mnmt.support.errors import MnmtError
    from mnmt.training.recipe_file import load_recipe
    from mnmt.training.run import prepare, train

__version__ = "0.1.0"
__all__ = [
    "Hypothesis",
    "MnmtError",
    "PairScore",
    "Sampling",
    "Translator",
    "__version__",
    "evaluate",
    "load_recipe",
    "prepare",
    "train",
]

# Loaded on first use, so that `import mnmt.losses` brings in nothing of the trainer.
_HOMES = {
    "Hypothesis": "decoding.results",
    "MnmtError": "support.errors",
    "PairScore": "decoding.results",
    "Sampling": "decoding.sampling",
    "Translator": "decoding.translator",
    "evaluate": "evaluation.api",
    "load_recipe": "training.recipe_file",
    "prepare": "training.run",
    "train": "training.run",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'mnmt' has no attribute {name!r}")
    return getattr(importlib.import_module(f"mnmt.{_HOMES[name]}"), name)
