"""What earlier releases stored still opens. Never rewrite a fixture: a new format version gets a new one."""

import json
import shutil
from pathlib import Path

import pytest

import mnmt
from mnmt import MnmtError, Translator, storage
from mnmt.criss.loop import run_criss
from tiny import log

V1 = Path(__file__).parents[1] / "fixtures" / "v1"


def test_model_v1():
    wanted = json.loads((V1 / "expected.json").read_text(encoding="utf-8"))
    assert Translator.load(V1 / "run" / "only").translate(wanted["lines"], to="de") == wanted["translations"]


def test_recipe_run_data_and_checkpoint_v1_resume(tmp_path):
    """The text is gone, so this trains on the stored data, from the stored weights, moments and position."""
    out = shutil.copytree(V1 / "run", tmp_path / "run")
    wanted = json.loads((V1 / "expected.json").read_text(encoding="utf-8"))["next_losses"]
    mnmt.train(
        mnmt.load_recipe(V1 / "recipe.toml", ["training.updates=303", "training.log_every=1"]), out, allow_changes=True
    )
    assert [line["loss"] for line in log(out / "only")[-3:]] == pytest.approx(wanted, rel=1e-4)


def test_imported_model_v1():
    wanted = json.loads((V1 / "mbart/expected.json").read_text(encoding="utf-8"))
    assert Translator.load(V1 / "mbart").translate(wanted["lines"], to="de", source="en") == wanted["translations"]


def test_text_and_round_v1_resume(tmp_path):
    """The run stopped once its round had mined, and the text that it was given is gone."""
    out, recipe = shutil.copytree(V1 / "criss/run", tmp_path / "run"), mnmt.load_recipe(V1 / "criss/recipe.toml")
    run_criss(recipe, out, "cpu", False)
    wanted = json.loads((V1 / "criss/expected.json").read_text(encoding="utf-8"))["losses"]
    assert [line["loss"] for line in log(out / "round-1/training/model")] == pytest.approx(wanted, rel=1e-4)


def test_monolingual_data_v1_trains(tmp_path):
    out = shutil.copytree(V1 / "criss/run", tmp_path / "run")
    shutil.rmtree(out / "round-1")
    run_criss(mnmt.load_recipe(V1 / "criss/recipe.toml", ["stages.start.updates=21"]), out, "cpu", True)
    assert [line["update"] for line in log(out / "start")] == [21]


def test_scores_v1():
    assert storage.read_json(V1 / "run" / "only" / "scores.json", "scores")["supervised"]["chrf"] > 0


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("model.json", lambda old: old.replace(b'"version": 1', b'"version": 99'), "version 99.*upgrade mnmt"),
        ("model.json", lambda old: old.replace(b'"ffn": 16', b'"ffn": 8'), "another vocabulary or shape"),
        ("model.json", lambda old: old[:20], r"model\.json is damaged"),
        ("weights.safetensors", lambda old: old[:-1], r"weights\.safetensors is damaged"),
        ("vocabulary.model", lambda old: old[:99], r"vocabulary\.model is damaged"),
        ("vocabulary.model", lambda old: b"", r"vocabulary\.model is damaged"),
    ],
)
def test_a_damaged_or_newer_model_is_named(tmp_path, name, change, message):
    folder = shutil.copytree(V1 / "run" / "only", tmp_path / "model")
    (folder / name).write_bytes(change((folder / name).read_bytes()))
    with pytest.raises(MnmtError, match=message):
        Translator.load(folder)
