import pytest

import mnmt
from mnmt.data.text import read_lines
from mnmt.data.toy import write_toy_corpus
from tiny import make_recipe, train


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    folder = tmp_path_factory.mktemp("corpus")
    write_toy_corpus(folder, {"train": 300, "valid": 10, "test": 12})
    return folder


@pytest.fixture(scope="session")
def unbroken(corpus, tmp_path_factory):
    """The tiny recipe as it stands, run with no interruption."""
    out = tmp_path_factory.mktemp("unbroken")
    train(corpus, out)
    return out


@pytest.fixture(scope="session")
def trained(corpus, tmp_path_factory):
    """A run that has learnt enough to write sentences that end."""
    out = tmp_path_factory.mktemp("run")
    settings = [
        "stages.first.updates=150",
        "stages.first.schedule=polynomial",
        "stages.first.validate_every=50",
        "stages.first.save_every=150",
        "model.width=32",
    ]
    mnmt.train(make_recipe(corpus, *settings, "training.keep_snapshots=2"), out, device="cpu")
    return out


@pytest.fixture(scope="module")
def translator(trained):
    return mnmt.Translator.load(trained / "first")


@pytest.fixture(scope="module")
def lines(corpus):
    return list(read_lines(corpus / "test.en"))
