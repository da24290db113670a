"""A corpus's weight and a stage's corpora, from the recipe to the batches, the log and the model's card."""

import collections
import shutil
from pathlib import Path

import pytest

import mnmt
from manual import blocks, read
from mnmt import MnmtError
from mnmt.model.folder import read_card
from mnmt.training import feed
from mnmt.training.recipe_file import parse_recipe
from mnmt.training.stage_folder import StageFolder
from tiny import RECIPE, log, train

GERMAN = {"en-de", "de-en"}
FRENCH = {"en-fr", "fr-en"}


def corpora(split):
    tables = [f'{{ name = "{to}", pairs = ["en-{to}"], files = "{split}.{{lang}}" }}' for to in ("de", "fr")]
    return f"data.{split}=[{', '.join(tables)}]"


NAMED = [corpora("train"), corpora("valid"), "training.updates=2"]
IN_TURN = [*NAMED, 'stages.first.corpora=["de"]', 'stages.second.corpora=["fr"]']


@pytest.fixture
def drawn(monkeypatch):
    """How many examples of each direction the trainer has read."""
    counts = collections.Counter()
    read_pairs = feed.read_pairs

    def counting(streams, selection, *arguments):
        counts.update(f"{streams[row].source}-{streams[row].target}" for row in selection.streams)
        return read_pairs(streams, selection, *arguments)

    monkeypatch.setattr(feed, "read_pairs", counting)
    return counts


@pytest.fixture(scope="module")
def german_run(corpus, tmp_path_factory):
    out = tmp_path_factory.mktemp("german")
    train(corpus, out, *IN_TURN, stages=["first"])
    return out


@pytest.fixture
def out(german_run, tmp_path):
    return shutil.copytree(german_run, tmp_path / "run")


def validated(stage):
    return {name.removeprefix("loss/") for name in log(stage, "valid")[-1] if name.startswith("loss/")}


def directions(stage):
    return set(read_card(stage).directions)


def test_a_stage_trains_and_validates_on_its_corpora_alone(corpus, out, drawn):
    train(corpus, out, *IN_TURN)
    assert set(drawn) == FRENCH
    assert validated(out / "first") == directions(out / "first") == GERMAN
    assert validated(out / "second") == FRENCH
    assert directions(out / "second") == GERMAN | FRENCH


def test_a_direction_that_was_once_trained_never_counts_as_zero_shot(corpus, out):
    changed = [*IN_TURN, 'stages.first.corpora=["fr"]', "stages.first.updates=4"]
    with pytest.raises(MnmtError, match=r"corpora: \['de'\] → \['fr'\].*--allow-changes"):
        train(corpus, out, *changed)
    train(corpus, out, *changed, allow_changes=True)
    assert directions(out / "first") == directions(out / "second") == GERMAN | FRENCH


def test_a_stage_that_trains_no_more_claims_no_new_direction(corpus, out):
    train(corpus, out, *NAMED, stages=["first"], allow_changes=True)
    assert directions(out / "first") == GERMAN
    (out / "first" / "last.safetensors").unlink()
    train(corpus, out, *NAMED, stages=["first"])
    assert directions(out / "first") == GERMAN


def test_the_best_model_is_scored_again_on_the_new_corpora(corpus, out):
    (before,) = log(out / "first", "valid")
    train(corpus, out, *IN_TURN, 'stages.first.corpora=["fr"]', stages=["first"], allow_changes=True)
    assert StageFolder(out / "first").header().progress.best_score > before["loss"]  # it has never seen French


def test_a_denoising_stage_chooses_among_the_monolingual_corpora(corpus, tmp_path, drawn):
    tables = [f'{{ name = "{code}", languages = ["{code}"], files = "train.{code}" }}' for code in ("de", "fr")]
    settings = [f"data.monolingual=[{', '.join(tables)}]", "stages.first.denoising=1", 'stages.first.corpora=["fr"]']
    train(corpus, tmp_path, *settings, "training.updates=1", stages=["first"])
    assert set(drawn) == validated(tmp_path / "first") == {"fr-fr"}


def test_a_weight_multiplies_how_often_a_corpus_is_drawn(corpus, tmp_path, drawn):
    train(corpus, tmp_path, *NAMED, "data.train.1.weight=3", stages=["first"])
    # The shapes are fitted to one whole window, beside which the two updates count for little.
    assert drawn["en-fr"] / drawn["en-de"] == pytest.approx(3, rel=0.1)


@pytest.mark.parametrize(("weight", "expected"), [(1e308, GERMAN), (5e-324, FRENCH)])
def test_an_extreme_weight_only_leaves_a_corpus_out(corpus, tmp_path, drawn, weight, expected):
    train(corpus, tmp_path, *NAMED, f"data.train.0.weight={weight}", stages=["first"])
    assert set(drawn) == expected


def test_the_manuals_recipes_and_python(corpus, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = shutil.copytree(corpus, Path("FOLDER"))
    for language in ("en", "de"):
        shutil.copy(text / f"train.{language}", text / f"medical.{language}")
        shutil.copy(text / f"valid.{language}", text / f"medical-valid.{language}")
    page = read("docs/training.md")
    validation, named_corpora = blocks(page, "toml")
    small = ["data.vocab_size=500", "model={width=16, ffn=32, encoder_layers=1, decoder_layers=1}"]
    small += ["data.max_length=40", "data.folder=FOLDER", "training.updates=1", "training.batch_tokens=400"]
    mnmt.train(parse_recipe(named_corpora, small, "the manual"), "tuning", device="cpu")
    assert validated(Path("tuning/general")) == GERMAN | FRENCH
    assert validated(Path("tuning/tuned")) == GERMAN
    watched = parse_recipe(named_corpora + validation, [], "the manual").stages["general"]
    assert (watched.keep_best, watched.validation.best_by) == (5, "bleu/zero_shot")

    Path("recipe.toml").write_text(
        RECIPE.replace("stages.second", "stages.final").replace("updates = 6", "updates = 1")
    )
    (python,) = blocks(page, "python")
    exec(python, {})
    assert StageFolder(Path("runs/second/final")).header().stage.alpha == 0.5
