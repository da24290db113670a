"""What a checkpoint holds: the weights, the optimizer's state and the methods', each by name.

So it is the same file whatever the precision or the number of ranks.
"""

import contextlib

from mnmt.model.folder import Model
from mnmt.support.world import World
from mnmt.training.chosen import Methods
from mnmt.training.progress import Header
from mnmt.training.stage_folder import CHECKPOINT, StageFolder
from mnmt.training.update import Updater

_WEIGHT = "weight."  # in front of their names


def save(folder: StageFolder, header: Header, model: Model, updater: Updater, methods: Methods, world: World) -> None:
    """Every rank calls it between two updates, and the leader writes. No rank takes more memory for it."""
    views = updater.optimizer.views()
    with contextlib.ExitStack() as file:
        with world.together():
            if world.leads:
                weights = {_WEIGHT + name: weight for name, weight in model.network.state_dict().items()}
                # The widest come first, so that each tensor is aligned in the file.
                ready = dict(sorted((weights | methods.state()).items(), key=lambda item: -item[1].itemsize))
                state = {name: view for of_a_kind in views.values() for name, view in of_a_kind.items()}
                write = file.enter_context(folder.saving_checkpoint(header, ready | state))
                write(ready.values())
        for kind, of_a_kind in views.items():
            with updater.optimizer.laid_out(kind):
                updater.exchange.share(updater.weights.gradient, world)
                with world.together():
                    if world.leads:
                        write(of_a_kind.values())
        world.lead(file.close)


def restore(folder: StageFolder, model: Model, updater: Updater, methods: Methods) -> None:
    """Each rank does so by itself."""
    header = folder.header()
    assert header is not None
    tensors = folder.tensors()
    weights = {name.removeprefix(_WEIGHT): x for name, x in tensors.items() if name.startswith(_WEIGHT)}
    model.set_weights(weights, folder.path / CHECKPOINT)
    updater.optimizer.restore(tensors, header.progress.update, header.scaler)
    methods.restore(tensors, saved_with=header.stage)
