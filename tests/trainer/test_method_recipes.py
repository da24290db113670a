"""The recipes that compare methods, each stage for one update on stand-in files."""

import gzip
import itertools
import runpy
import sys
from pathlib import Path

import pytest

import mnmt
from mnmt.data.corpus import find_bitexts, training_files
from mnmt.data.prepared import PreparedData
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
        if name == "tatoeba":
            lines = [f"word{i} {path.name}" for i in range(24)]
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


@pytest.mark.parametrize("name", ["multi30k-best", "multi30k-thirds", "tatoeba"])
def test_the_best_recipes_are_fair(tmp_path, name):
    recipe = stand_in(name, tmp_path)
    mnmt.train(recipe, tmp_path / "run", device="cpu")
    assert all("en" in direction.split("-") for direction in read_card(tmp_path / "run" / "final").directions)
    stages = mnmt.load_recipe(name).stages
    may_differ = dict.fromkeys(["objective", "augmented_crossconst", "back_translation", "start_from"], True)
    may_differ["validation"] = {"best_by"}  # a control must ask for its last model, which a method gets by default
    ours, control = "final", "control"
    while ours != control:  # back to the stage that both start from
        assert stages[ours].model_dump(exclude=may_differ) == stages[control].model_dump(exclude=may_differ)
        ours, control = stages[ours].start_from, stages[control].start_from
    assert ours == "pretrained"


def test_tatoeba_trains_on_no_sentence_that_it_holds_out(tmp_path):
    """Its held-out sets are parts of its training files, and of files that have the same sentences."""
    mnmt.prepare(recipe := stand_in("tatoeba", tmp_path), tmp_path / "run")
    data = PreparedData(tmp_path / "run" / "data")
    trained = {
        data.vocabulary.decode(each.pair(i)[0].tolist()) for each in data.streams("train") for i in range(len(each))
    }
    valid, test = (
        {sentence for bitext in find_bitexts(corpora, tmp_path) for pair in bitext for sentence in pair}
        for corpora in (recipe.data.valid, recipe.data.test)
    )
    assert valid
    assert test
    assert len(trained) > 100
    assert not trained & (valid | test)
    zero_shot = [corpus.pairs[0] for corpus in recipe.data.test if "en" not in corpus.all_languages]
    assert zero_shot == [f"{x}-{y}" for x, y in itertools.combinations(["de", "fr", "it", "nl"], 2)]
