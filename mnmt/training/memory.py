"""What to tell the user when memory runs out, and giving it back between stages."""

import contextlib
import gc
from collections.abc import Iterator

import torch

from mnmt.support.errors import MnmtError, is_out_of_memory
from mnmt.training.stage import Stage

SMALLER_MODEL = (
    "Use a larger device or a smaller model. Lower model.width, model.ffn or the number of layers of a new model, and "
    "otherwise choose another initial_model."
)
_WORTH_COLLECTING = 10**6  # parameters. A smaller model is not worth the collector's tenth of a second


def release(parameters: int) -> None:
    """After a stage. Its methods, graphs and optimizer refer to each other, so only the collector can free them."""
    if parameters >= _WORTH_COLLECTING:
        gc.collect()
        torch.cuda.empty_cache()


def explaining_memory(stage: Stage) -> contextlib.AbstractContextManager[None]:
    """Around work on a batch: a failure to allocate becomes advice."""
    recomputing = "" if stage.recompute else ", or set recompute = true"
    return _advising(
        f"out of memory with batch_tokens = {stage.batch_tokens}. Halve it and double accumulate{recomputing}. Then "
        "run again with --allow-changes to resume. If one sentence is longer than that, start a new run with a lower "
        "data.max_length."
    )


def explaining_model_memory() -> contextlib.AbstractContextManager[None]:
    """Around the building of a model and its optimizer: a failure to allocate becomes advice."""
    return _advising(f"out of memory for the model and its optimizer, before any batch. {SMALLER_MODEL}")


@contextlib.contextmanager
def _advising(advice: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        raise MnmtError(f"{advice} ({error})") from None
