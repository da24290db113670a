"""A trained model on disk: model.json, vocabulary.model and weights.safetensors."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from pydantic import Field, PositiveInt
from torch import Tensor

from mnmt.data.text import digest
from mnmt.data.vocabulary import FILE_NAME as VOCABULARY
from mnmt.data.vocabulary import Vocabulary
from mnmt.model.tags import tags_source
from mnmt.model.transformer import ModelSettings, Transformer
from mnmt.support import storage
from mnmt.support.errors import MnmtError
from mnmt.support.settings import Settings, differences, validate

CARD = "model.json"
WEIGHTS = "weights.safetensors"
MAX_BEAM = 64


class DecodingSettings(Settings):
    """How a model is decoded. Its card has its own, which a call may override."""

    beam: int = Field(default=5, ge=1, le=MAX_BEAM)
    """The hypotheses that a search keeps, up to 64. With an `initial_model`, this table's defaults are that model's"""
    length_penalty: float = Field(default=1.0, ge=0, le=10)
    """A hypothesis is ranked by Σ log p / length^penalty"""
    max_output: PositiveInt | None = None
    """The most pieces in a sentence's translation. By default it is 3 × its source's + 10"""
    no_repeat_ngram: int = Field(default=0, ge=0, lt=2**31)
    """No run of this many pieces comes twice in a sentence's translation. With 0, any may"""
    split_sentences: bool = True
    """Translate each sentence of a line by itself"""

    def in_use(self) -> dict[str, Any]:
        """For a record of how text was decoded. It leaves out what is off, so a new setting changes no old record."""
        return {key: value for key, value in self.model_dump().items() if value or key == "length_penalty"}


class Card(Settings):
    """The contents of model.json."""

    model: ModelSettings
    max_length: PositiveInt
    directions: list[str]  # those it was trained on, such as en-de
    decoding: DecodingSettings


def read_card(folder: Path) -> Card:
    """Reads a model's card without its weights, or says why the folder is not a model."""
    if not (folder / CARD).is_file():
        inside = sorted(str(path.parent) for path in folder.glob(f"*/{CARD}"))
        problem = f"it has no {CARD}" if folder.exists() else "there is no such folder"
        advice = f"Try {' or '.join(inside)}." if inside else "A checkpoint of transformers needs `mnmt import` first."
        raise MnmtError(f"{folder} is not a model: {problem}. {advice}")
    return validate(Card, storage.read_json(folder / CARD, "model"), folder / CARD)


def model_files(folder: Path) -> list[Path]:
    """The files that a model is made of, which no output may replace."""
    return [folder / name for name in (CARD, WEIGHTS, VOCABULARY)]


def weights_digest(folder: Path) -> str:
    """A hash of the model's weights file."""
    return digest(folder / WEIGHTS)


@dataclasses.dataclass(frozen=True)
class Model:
    """A model's folder, in memory."""

    card: Card
    vocabulary: Vocabulary
    network: Transformer

    @classmethod
    def new(cls, card: Card, vocabulary: Vocabulary) -> "Model":
        """A model with random weights."""
        return cls(card, vocabulary, Transformer(card.model, len(vocabulary), card.max_length))

    @classmethod
    def load(cls, folder: Path) -> "Model":
        """Reads a model onto the CPU, in eval mode."""
        card = read_card(folder)
        with torch.random.fork_rng(devices=[]):  # loading leaves the caller's random numbers alone
            model = cls.new(card, Vocabulary.load(folder))
        model.set_weights(storage.read_tensors(folder / WEIGHTS), folder / WEIGHTS)
        model.network.eval()
        return model

    def knows_source(self, language: str) -> bool:
        """Whether it has a tag for the language, or needs none and has been trained to translate from it."""
        is_trained = any(direction.startswith(f"{language}-") for direction in self.card.directions)
        return self.vocabulary.knows(language) or (is_trained and not tags_source(self.card.model.tags))

    def never_output(self) -> list[int]:
        """The vocabulary's, and the pieces of a new language that are untrained, and so still copies of `<unk>`."""
        banned = self.vocabulary.never_output()
        first = self.vocabulary.notes.first_added
        if first is None:
            return banned
        table = self.network.embedding.weight
        untrained = (table[first:] == table[self.vocabulary.unk]).all(dim=1).nonzero()[:, 0] + first
        return sorted({*banned, *untrained.tolist()})

    def set_weights(self, weights: Mapping[str, Tensor], origin: Path) -> None:
        """Copies these weights into the network. `origin` names them if they do not fit."""
        given = {name: tuple(weight.shape) for name, weight in weights.items()}
        expected = {name: tuple(weight.shape) for name, weight in self.network.state_dict().items()}
        if wrong := differences(given, expected):
            raise MnmtError(f"{origin} is for another vocabulary or shape: {'; '.join(wrong[:3])}")
        self.network.load_state_dict(weights)

    def save(self, folder: Path) -> None:
        """The card comes last, so a folder that has one is whole. Over an earlier save, only the weights differ."""
        self.vocabulary.save(folder)
        storage.write_tensors(folder / WEIGHTS, self.network.state_dict())
        self.save_card(folder)

    def save_card(self, folder: Path) -> None:
        """Writes model.json alone."""
        storage.write_json(folder / CARD, "model", self.card.model_dump())


def average(folders: Sequence[Path], out: Path) -> None:
    """Writes a model whose weights are the mean of these models'."""
    storage.check_output_folder(out)
    first = Model.load(folders[0])
    total = {name: weight.double() for name, weight in first.network.state_dict().items()}
    for folder in folders[1:]:
        model = Model.load(folder)
        changes = differences(first.card.model.model_dump(), model.card.model.model_dump())
        if changes or model.vocabulary.pieces != first.vocabulary.pieces:
            reason = "; ".join(changes) or "their vocabularies differ"
            raise MnmtError(f"cannot average {folders[0]} with {folder}: {reason}")
        for name, weight in model.network.state_dict().items():
            total[name] += weight
    first.set_weights({name: weight / len(folders) for name, weight in total.items()}, out)
    with storage.replacing(out) as partial:
        first.save(partial)
