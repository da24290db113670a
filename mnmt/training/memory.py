"""What to tell the user when a model or a batch does not fit in memory."""

import contextlib
import os
from collections.abc import Collection, Iterator

import torch

from mnmt.model.transformer import ModelSettings
from mnmt.support.errors import MnmtError, is_out_of_memory
from mnmt.training.stage import Part, Stage

BYTES_PER_PARAMETER = 16  # in float32: the weight, its gradient and Adam's two moments
_BYTES_IF_FROZEN = 4
_SMALLER_MODEL = "Lower model.width, model.ffn or the number of layers, or freeze a part of a trained model."


def check_model_fits(model: ModelSettings, device: torch.device, frozen: Collection[Part]) -> None:
    """Refuses at once a model that cannot fit. Building it could take minutes, and have the system kill the process."""
    needed = sum(
        count * (_BYTES_IF_FROZEN if part in frozen else BYTES_PER_PARAMETER)
        for part, count in _least_parameters(model).items()
    )
    present = _memory_of(device)
    if needed > present:
        raise MnmtError(
            f"training this model takes over {needed // 10**9:,} GB, and the {device.type} device has "
            f"{present // 10**9:,} GB. {_SMALLER_MODEL}"
        )


def _least_parameters(model: ModelSettings) -> dict[Part, int]:
    """Without the vocabulary, which is not yet known, and without the biases and the norms."""
    attention = 4 * model.width**2
    feed_forward = 2 * model.width * model.ffn
    encoder = model.encoder_layers * (attention + feed_forward)
    decoder = model.decoder_layers * (2 * attention + feed_forward)
    positions = model.learned_positions * model.width
    return {"encoder": encoder + positions, "decoder": decoder + positions}


def _memory_of(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def explaining_memory(stage: Stage) -> contextlib.AbstractContextManager[None]:
    """Around work on a batch: a failure to allocate becomes advice."""
    return _advising(
        f"out of memory with batch_tokens = {stage.batch_tokens}. Halve it, double accumulate, and run "
        "again with --allow-changes to resume."
    )


def explaining_model_memory() -> contextlib.AbstractContextManager[None]:
    """Around the building of a model and its optimizer: a failure to allocate becomes advice."""
    return _advising(f"out of memory for the model and its optimizer, before any batch. {_SMALLER_MODEL}")


@contextlib.contextmanager
def _advising(advice: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        raise MnmtError(f"{advice} ({error})") from None
