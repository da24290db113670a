import shutil
import warnings

import pytest

import mnmt
from mnmt.data.toy import write_toy_corpus
from mnmt.evaluation.decoder import Decoder
from tiny import make_recipe

SETTINGS = [
    "first_weights=xavier",  # with these three, a toy model writes whole sentences soonest
    "training.optimizer=torch",
    "training.clip=0",
    "model.width=32",
    "model.decoder_layers=1",
    "stages.first.updates=70",
    "training.validate_every=70",
    "training.save_every=70",
    "training.log_every=70",
    "decoding.beam=2",
]


@pytest.fixture(autouse=True)
def _no_warning_of_the_length_limit():
    """Models this small often repeat themselves."""
    warnings.filterwarnings("ignore", ".* stopped at the (length )?limit")


@pytest.fixture(scope="session")
def text(tmp_path_factory):
    folder = tmp_path_factory.mktemp("text")
    write_toy_corpus(folder, {"train": 300, "valid": 4, "test": 12, "news": 6, "talks": 5})
    return folder


@pytest.fixture(scope="session")
def _seeds(text, tmp_path_factory):
    folder = tmp_path_factory.mktemp("seeds")
    for seed in (1, 2):
        mnmt.train(make_recipe(text, *SETTINGS, f"seed={seed}"), folder / f"seed{seed}", device="cpu")
    return folder


@pytest.fixture
def _runs(_seeds, text, tmp_path, monkeypatch):
    """A working folder with its own copies of the text, and of two runs: seed1 and seed2, of stages first and second.

    They were trained between English and each of German and French.
    """
    unused = shutil.ignore_patterns("data", "tensorboard", "last.*", "train.*")
    shutil.copytree(_seeds, tmp_path, ignore=unused, dirs_exist_ok=True)
    shutil.copytree(text, tmp_path / "text", ignore=unused)
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def decoded(monkeypatch):
    """Lists each direction that is decoded."""
    directions = []
    decode = Decoder._decode

    def listing(self, lines, source, target):
        directions.append(f"{source}-{target}")
        return decode(self, lines, source, target)

    monkeypatch.setattr(Decoder, "_decode", listing)
    return directions
