"""An mnmt model as an encoder, and the accuracy of a similarity search."""

from pathlib import Path

import numpy as np
import pytest
import torch

from mnmt.data.vocabulary import EOS
from mnmt.mining.embedding.encoders import load_encoder
from mnmt.mining.embedding.similarity import accuracies
from mnmt.model.folder import Model
from mnmt.model.packing import Packed

MODEL = Path(__file__).parents[1] / "fixtures" / "v1" / "run" / "only"
CPU = torch.device("cpu")


def states(sentence, language):
    """[tokens, width]: the encoder's states for as much of the sentence as the model takes, with this tag."""
    model = Model.load(MODEL)
    (pieces,) = model.vocabulary.encode([sentence])
    source = np.array([model.vocabulary.tag(language), *pieces[: model.card.max_length], EOS])
    with torch.no_grad():
        return model.network.encode(Packed.of([source], CPU)).numpy()


@pytest.mark.parametrize(("pooling", "pool"), [("mean", np.mean), ("max", np.max)])
@pytest.mark.parametrize(("tag", "language"), [(None, "en"), ("de", "de")])
def test_an_embedding_pools_the_states_of_the_tagged_sentence(pooling, pool, tag, language):
    (row,) = load_encoder(str(MODEL), CPU, "fp32", pooling, tag).encode(["Der Hund schläft."])
    assert row == pytest.approx(pool(states("Der Hund schläft.", language), axis=0), abs=1e-5)


@pytest.mark.parametrize(("pooling", "pool"), [("mean", np.mean), ("max", np.max)])
def test_all_of_a_long_line_counts(pooling, pool):
    """Each half nearly fills the model's 40 pieces."""
    vocabulary = Model.load(MODEL).vocabulary
    first, second = (len(pieces) for pieces in vocabulary.encode(["Hund", "Katze"]))
    pieces = first * second * (40 // (first * second))
    halves = [" ".join(["Hund"] * (pieces // first)), " ".join(["Katze"] * (pieces // second))]
    rows = load_encoder(str(MODEL), CPU, "fp32", pooling, None).encode([halves[0], " ".join(halves), halves[1]])
    assert rows[1] == pytest.approx(pool(rows[[0, 2]], axis=0), abs=1e-5)


def test_each_direction_has_its_own_accuracy_and_a_repeat_counts():
    """The nearest of a's rows are b's 0, 0, 1 and 2, and those of b's rows are a's 0, 1, 2 and 0."""
    texts = {"a": ["one", "two", "three", "four"], "b": ["same", "same", "other", "last"]}
    angles = {"a": np.array([0.0, 0.02, 0.2, 1.0]), "b": np.array([-0.01, 0.1, 0.5, -1.0])}
    embeddings = {name: np.stack([np.cos(each), np.sin(each)], 1) for name, each in angles.items()}
    assert accuracies(texts, embeddings, CPU) == {("a", "b"): 50, ("b", "a"): 75}
