"""Everything that resuming a stage needs, in one file, so that replacing it is one atomic step."""

from pathlib import Path
from typing import Any

import pydantic

from mnmt import storage
from mnmt.data.batching import Position
from mnmt.model.folder import Model
from mnmt.training.optimizer import Optimizer
from mnmt.training.recipe import Stage

FILE_NAME = "last.safetensors"
_WEIGHT = "weight."


class Progress(pydantic.BaseModel):
    """There is no random state: dropout is seeded by the batch's position."""

    update: int = 0
    position: Position = Position()  # of the next batch
    best_loss: float | None = None
    best_update: int = 0
    stale_validations: int = 0

    def finishes(self, stage: Stage) -> bool:
        return self.update >= stage.updates or 0 < stage.patience <= self.stale_validations


def save(folder: Path, model: Model, optimizer: Optimizer, progress: Progress) -> None:
    header: dict[str, Any] = {"progress": progress.model_dump(), "scaler": optimizer.scaler.state_dict()}
    weights = {_WEIGHT + name: weight for name, weight in model.network.state_dict().items()}
    storage.write_tensors(folder / FILE_NAME, weights | optimizer.moments(), storage.stamp("checkpoint", header))


def read_progress(folder: Path) -> Progress:
    return Progress.model_validate(_header(folder / FILE_NAME)["progress"])


def _header(path: Path) -> dict[str, Any]:
    return storage.unstamp("checkpoint", storage.read_header(path), path)


def load(folder: Path, model: Model, optimizer: Optimizer) -> Progress:
    path = folder / FILE_NAME
    header, tensors = _header(path), storage.read_tensors(path)
    progress = Progress.model_validate(header["progress"])
    model.set_weights({name.removeprefix(_WEIGHT): x for name, x in tensors.items() if name.startswith(_WEIGHT)}, path)
    optimizer.restore(tensors, progress.update, header["scaler"])
    return progress
