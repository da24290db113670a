"""What a recipe that only names its files is given, for its text and its device."""

import re
import types

import numpy as np
import pytest
import torch

import mnmt
from manual import section
from mnmt.data.prepared import PreparedData, Stream
from mnmt.training import fitting, validation
from mnmt.training.folder import RunFolder
from mnmt.training.recipe_file import parse_recipe
from mnmt.training.stage_folder import StageFolder

FIVE_LINES = """
[data]
train = [{ pairs = ["en-de"], files = "train.{lang}" }]
valid = [{ pairs = ["en-de"], files = "valid.{lang}" }]
[stages.first]
"""


def recipe_of(*overrides, folder=".", more=""):
    return parse_recipe(FIVE_LINES + more, [f"data.folder={folder}", *overrides], "five.toml")


def text_of(pairs):
    """Stands for prepared data, in which every sentence has 14 pieces."""
    offsets = np.arange(0, 28 * pairs + 1, 14)
    streams = [Stream("en", "de", None, offsets), Stream("de", "en", None, offsets, source_side=1)]
    return types.SimpleNamespace(streams=lambda *_: streams, text_streams=lambda *_: [])


def fitted(pairs, *overrides, on_gpu=False, processes=1, more=""):
    recipe = fitting.with_model(recipe_of(*overrides, more=more), text_of(pairs), on_gpu=on_gpu)
    for name in recipe.stages:
        recipe.stages[name] = fitting.fitted_stage(recipe, name, text_of(pairs), on_gpu=on_gpu, processes=processes)
    return recipe


@pytest.mark.parametrize(
    ("pairs", "on_gpu", "width", "rate", "updates"),
    [
        (10, False, 128, 1e-2, 200),
        (5000, False, 128, 1e-2, 3100),
        (30_000, True, 128, 1e-2, 4700),
        (90_000, False, 192, 6.7e-3, 5600),
        (1_000_000, False, 192, 6.7e-3, 62_000),
        (1_000_000, True, 512, 2.5e-3, 160_000),
    ],
)
def test_the_rule(pairs, on_gpu, width, rate, updates):
    recipe = fitted(pairs, on_gpu=on_gpu)
    stage = recipe.stages["first"]
    assert (recipe.model.width, stage.optimizer, stage.learning_rate, stage.updates) == (width, "muon", rate, updates)
    assert 0 < stage.rise < stage.updates / 5
    assert stage.updates / 3 <= stage.patience * stage.validate_every < stage.updates / 2


def test_the_manual_states_the_rule():
    rows = re.findall(r"^\| (?:[\d,]+|More) \|.*", section("docs/training.md", "What mnmt chooses"), flags=re.MULTILINE)
    for line, row in zip(rows, fitting.ROWS, strict=True):
        numbers = [float(number) for number in re.findall(r"[\d.]+", line.replace(",", ""))]
        limit = [row.examples] if row.examples < np.inf else []
        assert numbers == [*limit, *row.sizes, row.dropout, row.batch_tokens, row.epochs]


def test_what_a_recipe_says_stays_and_the_rest_follows_from_it():
    assert fitted(30_000, "training.accumulate=2", processes=5).stages["first"].updates == 470
    stage = fitted(30_000, "training.optimizer=torch", "training.updates=5000").stages["first"]
    assert (stage.learning_rate, stage.weight_decay, stage.updates, stage.patience) == (3e-3, 0, 5000, 0)
    assert fitted(30_000, "model.dropout=0").model.model_dump(include={"width", "dropout"}) == {
        "width": 128,
        "dropout": 0,
    }


@pytest.mark.parametrize("override", ["model.heads=16", "model.dispos=5", "training.dispos=5"])
def test_a_model_with_a_size_of_its_own_is_otherwise_transformer_base(override):
    model = fitted(5000, override).model
    assert (model.width, model.ffn, model.encoder_layers, model.dropout) == (512, 2048, 6, 0.1)


def test_trained_weights_get_a_lower_rate_and_the_optimizer_that_they_had():
    more = '[stages.second]\nstart_from = "first"'
    for overrides, optimizer, rate, updates in [
        ([], "muon", 5e-3, 2300),
        (["stages.first.optimizer=torch"], "torch", 1.5e-3, 2300),
        (["initial_model=nllb", "model.width=1024"], "torch", 9.4e-5, 1200),
    ]:
        stage = fitted(30_000, *overrides, more=more).stages["second"]
        assert (stage.optimizer, stage.learning_rate, stage.updates) == (optimizer, rate, updates)


def test_it_says_what_it_chose_stores_it_and_stops_when_nothing_improves(corpus, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(fitting, "ROWS", [fitting.Row(999, (16, 2, 24, 1, 1), 0.2, batch_tokens=100, epochs=1)])
    monkeypatch.setattr(validation.Validator, "measure", lambda *_, **__: {"loss": 1.0})
    mnmt.train(recipe_of(folder=corpus), tmp_path, device="cpu")
    said = capsys.readouterr().err
    assert "up to 1,000 pieces" in said
    assert "chosen for [model]: width = 16, heads = 2, ffn = 24" in said
    assert re.search(r"chosen for \[stages.first\]: optimizer = 'muon', .* updates = 200", said)
    assert "stopped early at update 100 of 200" in said
    stored = RunFolder(tmp_path).recipe()
    assert stored.data.vocab_size == len(PreparedData(tmp_path / "data").vocabulary)
    assert (stored.model.width, stored.stages["first"].batch_tokens) == (16, 100)

    # A later release may have another rule. It serves only the stage that is new.
    monkeypatch.setattr(fitting, "ROWS", [fitting.Row(999, (256, 2, 8, 1, 1), 0.1, batch_tokens=50, epochs=1)])
    more = '[stages.second]\nstart_from = "first"\nupdates = 1'
    mnmt.train(recipe_of(folder=corpus, more=more), tmp_path, device="cpu")
    now = RunFolder(tmp_path).recipe()
    assert (now.model, now.stages["first"]) == (stored.model, stored.stages["first"])
    second = StageFolder(tmp_path / "second").header().stage
    assert (second.batch_tokens, second.learning_rate) == (50, 5e-3)
    assert re.findall(r"chosen for \[(.*?)\]", capsys.readouterr().err) == ["stages.second"]


def test_a_run_is_fitted_to_the_machine_that_trains_it(corpus, tmp_path, monkeypatch):
    rows = [fitting.Row(1, (16, 2, 16, 1, 1), 0.1, 100, 1), fitting.Row(9999, (32, 2, 16, 1, 1), 0.1, 100, 1)]
    monkeypatch.setattr(fitting, "ROWS", rows)
    monkeypatch.setattr(fitting, "_ON_A_CPU", 1)
    recipe = recipe_of("training.updates=1", folder=corpus)
    with monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "is_available", lambda: True)
        mnmt.prepare(recipe, tmp_path)
    assert RunFolder(tmp_path).recipe().model.width == 32
    mnmt.train(recipe, tmp_path, device="cpu")
    assert RunFolder(tmp_path).recipe().model.width == 16


def test_a_small_text_with_a_large_alphabet_has_room_for_it(tmp_path):
    rng = np.random.default_rng(0)
    for split, count in [("train", 300), ("valid", 5)]:
        han = ["".join(map(chr, 0x4E00 + rng.integers(2500, size=20))) for _ in range(count)]
        (tmp_path / f"{split}.de").write_text("\n".join(han), encoding="utf-8")
        (tmp_path / f"{split}.en").write_text("\n".join(f"{split} {i}" for i in range(count)), encoding="utf-8")
    mnmt.prepare(recipe_of(folder=tmp_path), tmp_path / "run")
    assert len(PreparedData(tmp_path / "run/data").vocabulary) > 4000
