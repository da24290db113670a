"""A trained model on disk: model.json, vocabulary.model and weights.safetensors."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from pydantic import Field, PositiveInt
from torch import Tensor

from mnmt import storage
from mnmt.data.text import digest
from mnmt.data.vocabulary import Vocabulary
from mnmt.errors import MnmtError
from mnmt.model.transformer import ModelSettings, Transformer
from mnmt.settings import Settings, differences, validate

CARD, WEIGHTS = "model.json", "weights.safetensors"
MAX_BEAM = 64


class DecodingSettings(Settings):
    beam: int = Field(default=5, ge=1, le=MAX_BEAM)
    length_penalty: float = Field(default=1.0, ge=0, le=10)


class Card(Settings):
    model: ModelSettings
    max_length: PositiveInt
    directions: list[str]  # those it was trained on, such as en-de
    decoding: DecodingSettings


def read_card(folder: Path) -> Card:
    if not (folder / CARD).is_file():
        inside = sorted(str(path.parent) for path in folder.glob(f"*/{CARD}"))
        problem = f"it has no {CARD}" if folder.exists() else "there is no such folder"
        advice = f"Try {' or '.join(inside)}." if inside else "An mBART checkpoint needs `mnmt import` first."
        raise MnmtError(f"{folder} is not a model: {problem}. {advice}")
    return validate(Card, storage.read_json(folder / CARD, "model"), folder / CARD)


def weights_digest(folder: Path) -> str:
    return digest(folder / WEIGHTS)


@dataclasses.dataclass(frozen=True)
class Model:
    card: Card
    vocabulary: Vocabulary
    network: Transformer

    @classmethod
    def new(cls, card: Card, vocabulary: Vocabulary) -> "Model":
        return cls(card, vocabulary, Transformer(card.model, len(vocabulary), card.max_length))

    @classmethod
    def load(cls, folder: Path) -> "Model":
        card = read_card(folder)
        with torch.random.fork_rng(devices=[]):  # loading leaves the caller's random numbers alone
            model = cls.new(card, Vocabulary.load(folder))
        model.set_weights(storage.read_tensors(folder / WEIGHTS), folder / WEIGHTS)
        model.network.eval()
        return model

    def set_weights(self, weights: Mapping[str, Tensor], origin: Path) -> None:
        shapes = [{name: tuple(x.shape) for name, x in each.items()} for each in (weights, self.network.state_dict())]
        if wrong := differences(shapes[0], shapes[1]):
            raise MnmtError(f"{origin} is for another vocabulary or shape: {'; '.join(wrong[:3])}")
        self.network.load_state_dict(weights)

    def save(self, folder: Path) -> None:
        """The card comes last, so a folder that has one is whole. Over an earlier save, only the weights differ."""
        self.vocabulary.save(folder)
        storage.write_tensors(folder / WEIGHTS, self.network.state_dict())
        self.save_card(folder)

    def save_card(self, folder: Path) -> None:
        storage.write_json(folder / CARD, "model", self.card.model_dump())


def average(folders: Sequence[Path], out: Path) -> None:
    """Writes a model whose weights are the mean of these models'."""
    storage.refuse_to_overwrite(out)
    first = Model.load(folders[0])
    total = {name: weight.double() for name, weight in first.network.state_dict().items()}
    for folder in folders[1:]:
        model = Model.load(folder)
        changes = differences(first.card.model.model_dump(), model.card.model.model_dump())
        if changes or model.vocabulary.pieces != first.vocabulary.pieces:
            raise MnmtError(
                f"cannot average {folders[0]} with {folder}: {'; '.join(changes) or 'their vocabularies differ'}"
            )
        for name, weight in model.network.state_dict().items():
            total[name] += weight
    first.set_weights({name: weight / len(folders) for name, weight in total.items()}, out)
    with storage.replacing(out) as partial:
        first.save(partial)
