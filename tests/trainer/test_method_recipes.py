"""The recipes that compare methods, each stage for one update on stand-in files."""

import gzip
import runpy
import sys
from pathlib import Path

import pytest

import mnmt
from mnmt.data.corpus import training_files
from mnmt.model.folder import read_card
from mnmt.training.chosen import Methods
from tiny import log

SEARCH = Path(__file__).parents[2] / "recipes" / "search_weights.py"
SMALL = ["model.width=16", "model.ffn=16", "model.decoder_layers=1", "training.precision=fp32"]
SMALL += ["training.updates=1", "training.batch_tokens=64", "training.validation.sentences=0"]
SMALL += ['training.plain=["add_norm", "attention"]']  # which leaves out their checks at each stage's start


def stand_in(name, folder):
    recipe = mnmt.load_recipe(name, [f"data.folder={folder}", *SMALL])
    for path in training_files(recipe.data):
        path = Path(str(path).replace("**", "texts"))
        lines = [f"word{i % 3} {path.name}" for i in range(4 if "train" in path.name else 2)]
        if path.suffix == ".xml":
            lines = ["<mteval>", *(f'<seg id="{i}">{line}</seg>' for i, line in enumerate(lines)), "</mteval>"]
        text = "".join(f"{line}\n" for line in lines).encode()
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(gzip.compress(text) if path.suffix == ".gz" else text)
    return recipe


def test_multi30k_methods_and_its_search(tmp_path, monkeypatch, capsys):
    recipe = stand_in("multi30k-methods", tmp_path)
    run = tmp_path / "run"
    mnmt.train(recipe, run, device="cpu")
    assert all(log(run / name) for name in recipe.stages)
    assert {name for name in recipe.stages if "de-fr" in read_card(run / name).directions} == {
        "direct",
        "direct_crossconst",
    }

    arguments = [tmp_path, run, "--method=dae", "--updates=1", *(f"--set={x}" for x in SMALL if "sentences" not in x)]
    monkeypatch.setattr(sys, "argv", list(map(str, [SEARCH, *arguments])))
    capsys.readouterr()
    runpy.run_path(str(SEARCH), run_name="__main__")
    scores = {share: log(run / f"search-dae-0_{share}", "valid")[-1]["bleu"] for share in (1, 25, 5)}
    assert capsys.readouterr().out.splitlines()[-1].endswith(f"| 0.{max(scores, key=scores.get)} |")


def test_iwslt17_methods_has_the_same_stages(tmp_path):
    recipe = stand_in("iwslt17-methods", tmp_path)
    stages = ["pretrained", "mrasp2", "tgp", "dispos", "direct"]  # those that ask something of its data or its model
    mnmt.train(recipe, tmp_path / "run", device="cpu", stages=stages)
    assert "de-it" in read_card(tmp_path / "run" / "direct").directions
    small = mnmt.load_recipe("multi30k-methods").stages
    methods = {
        name: Methods(stage).described()
        for name, stage in small.items()
        if stage.seed is None and "_pretrained" not in name
    }
    methods["dispos"] = "ce with dispos"  # there it is one stage, and here the second of two
    assert {name: Methods(stage).described() for name, stage in recipe.stages.items()} == methods


@pytest.mark.parametrize("name", ["multi30k-best", "multi30k-thirds"])
def test_the_best_recipe_is_fair(tmp_path, name):
    recipe = stand_in(name, tmp_path)
    mnmt.train(recipe, tmp_path / "run", device="cpu", stages=["denoised", "pretrained", "final"])
    assert all("en" in direction.split("-") for direction in read_card(tmp_path / "run" / "final").directions)
    stages = mnmt.load_recipe(name).stages
    method = {"objective", "alpha", "back_translation"}
    assert stages["final"].model_dump(exclude=method) == stages["control"].model_dump(exclude=method)
