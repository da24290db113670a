"""The methods that a stage has turned on."""

from collections.abc import Mapping

from torch import Tensor

from mnmt.training.methods._base import Method, Setting
from mnmt.training.methods.back_translation import BackTranslation
from mnmt.training.methods.projection import Projection
from mnmt.training.methods.substitution import Substitution
from mnmt.training.stage import Stage

#: By the key of `Stage` that has its settings, in the order in which they rewrite an example.
_METHODS: dict[str, type[Method]] = {
    "back_translation": BackTranslation,
    "substitution": Substitution,
    "projection": Projection,
}


def batches_by_target(stage: Stage) -> bool:
    """Whether one of the stage's methods needs a single target language in each batch."""
    return any(kind.batches_by_target for key, kind in _METHODS.items() if getattr(stage, key))


class Methods:
    """It raises at once if one of them cannot work in this setting."""

    def __init__(self, setting: Setting) -> None:
        self._stage = setting.stage
        self._by_key = {key: kind(setting) for key, kind in _METHODS.items() if getattr(setting.stage, key)}
        self.all = list(self._by_key.values())

    def state(self) -> dict[str, Tensor]:
        """For the checkpoint, with each method's key in front of its tensors' names."""
        return {
            f"{key}.{name}": tensor for key, method in self._by_key.items() for name, tensor in method.state().items()
        }

    def restore(self, tensors: Mapping[str, Tensor], saved_with: Stage) -> None:
        """From a checkpoint's tensors. A method whose settings have changed since then starts afresh."""
        for key, method in self._by_key.items():
            prefix = f"{key}."
            own = {name.removeprefix(prefix): x for name, x in tensors.items() if name.startswith(prefix)}
            is_same = all(
                getattr(saved_with, each) == getattr(self._stage, each) for each in (key, *_BATCHING, *_LAYOUT)
            )
            method.restore(own if is_same else {})


# The keys that decide which examples a position stands for.
_BATCHING = ("corpora", "denoising", "batch_tokens", "seed", "projection")
# Those that decide which parameters have a gradient.
_LAYOUT = ("freeze",)
