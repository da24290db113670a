"""Models that mnmt made, exported to transformers."""

import pytest
import torch
from beside_transformers import SPACED, Theirs, assert_same_logits, assert_same_model, german_and_english
from typer.testing import CliRunner

import mnmt
from manual import blocks, section
from mnmt import MnmtError, Translator
from mnmt.cli.main import app
from mnmt.conversion.exporting import export_model
from mnmt.conversion.importing import import_model
from mnmt.data.vocabulary import Vocabulary
from mnmt.model.folder import Card, DecodingSettings, Model
from mnmt.model.transformer import ModelSettings
from mnmt.training.recipe_file import parse_recipe
from tiny import RECIPE


@pytest.fixture(scope="module")
def text(corpus):
    return german_and_english(corpus)


def own_model(origin, folder, **settings):
    """A random one, with the vocabulary that is in the folder `origin`."""
    shape = ModelSettings(width=16, heads=2, ffn=24, encoder_layers=2, decoder_layers=1, **settings)
    card = Card(model=shape, max_length=60, directions=["de-en"], decoding=DecodingSettings(length_penalty=0.6))
    torch.manual_seed(0)
    model = Model.new(card, Vocabulary.load(origin))
    with torch.no_grad():
        for parameter in model.network.parameters():
            parameter += 0.3 * torch.randn_like(parameter)
    model.save(folder)
    return model


@pytest.mark.parametrize(
    ("settings", "model_type", "is_the_same"),
    [
        ({}, "pegasus", True),
        ({"norm": "post", "activation": "swish", "output_bias": True}, "marian", True),
        ({"norm": "post", "learned_positions": 62, "tags": "marian"}, "marian", True),
        ({"embedding_norm": True, "learned_positions": 62, "scale_embedding": False}, "mbart", True),
        ({"sinusoids": "fairseq", "activation": "gelu"}, "pegasus", False),  # it comes back with a table
    ],
)
def test_our_own_models_go_out_as_the_family_that_fits(trained, text, tmp_path, settings, model_type, is_the_same):
    model = own_model(trained / "first", tmp_path / "ours", **settings)
    export_model(tmp_path / "ours", tmp_path / "theirs")
    theirs = Theirs(tmp_path / "theirs")
    assert theirs.model.config.model_type == model_type
    assert_same_logits(tmp_path / "ours", theirs, text[0] + SPACED, text[1] + SPACED)
    again = import_model(str(tmp_path / "theirs"), tmp_path / "again")
    assert_same_logits(tmp_path / "again", theirs, *text)
    if is_the_same:
        assert_same_model(again, model)


def test_the_manuals_export_translates_as_it_does_here(trained, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = CliRunner().invoke(app, ["export", str(trained / "first"), "--format=transformers", "--out=exported"])
    assert result.exit_code == 0
    assert not list(tmp_path.rglob("*.py"))
    (code,) = blocks(section("docs/finetuning.md", "Importing"), "python")
    names = {}
    exec(code, names)
    translator = Translator.load(trained / "first", device="cpu")
    assert names["translations"] == translator.translate(["Der Hund sieht den König."], to="en", beam=1, max_output=40)


def test_a_lossless_vocabulary_stays_so_in_transformers(corpus, text, tmp_path):
    mnmt.prepare(parse_recipe(RECIPE, [f"data.folder={corpus}"], "tiny.toml"), tmp_path / "run")
    model = own_model(tmp_path / "run/data", tmp_path / "ours")
    assert model.vocabulary.is_lossless
    export_model(tmp_path / "ours", tmp_path / "theirs")
    theirs = Theirs(tmp_path / "theirs")
    assert_same_logits(tmp_path / "ours", theirs, text[0] + SPACED, text[1] + SPACED)
    line = "Ｆｕｌｌ no\u00a0break 龘 ☃ ."
    assert theirs.tokenizer.decode(theirs.batch([line]).input_ids[0], skip_special_tokens=True) == line
    assert_same_model(import_model(str(tmp_path / "theirs"), tmp_path / "again"), model)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"norm": "post", "embedding_norm": True}, "Marian cannot have model.embedding_norm = True"),
        ({"tags": "mbart25"}, "Pegasus cannot have model.tags = mbart25"),
        ({"dispos": 1}, "has model.dispos = 1, which no model of transformers has"),
    ],
)
def test_what_cannot_be_exported_is_named(trained, tmp_path, settings, message):
    own_model(trained / "first", tmp_path / "ours", **settings)
    with pytest.raises(MnmtError, match=message):
        export_model(tmp_path / "ours", tmp_path / "out")
    assert not (tmp_path / "out").exists()
