"""The built-in CRISS recipes and that of the manual, on stand-in files."""

import lzma
import runpy
import shutil
from pathlib import Path
from unittest import mock

import pytest
import torch
from typer.testing import CliRunner

import mnmt
from manual import blocks, section
from mnmt import MnmtError
from mnmt.cli.main import app
from mnmt.criss.loop import run_criss
from mnmt.data.text import read_lines, write_lines
from mnmt.data.toy import write_toy_corpus
from mnmt.model.folder import Card, DecodingSettings, Model, weights_digest
from mnmt.model.transformer import ModelSettings
from toy_criss import ROOT, invoke, rows

SHORT = ["training.updates=2", "training.precision=fp32", "criss.rounds=1", "criss.threshold=0", "criss.min_pairs=5"]


def test_the_manuals_recipe_and_commands(text, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page = section("docs/mining.md", "CRISS")
    Path("recipe.toml").write_text(blocks(page, "toml")[0], encoding="utf-8")
    for language in ("en", "de", "fr"):
        write_lines(Path(f"text/mono.{language}"), list(read_lines(text / f"mono.{language}"))[:60], "utf-8")
        write_lines(Path(f"text/valid.{language}"), list(read_lines(text / f"valid.{language}"))[:2], "utf-8")
        seed = zip(read_lines(text / "seed.en"), read_lines(text / f"seed.{language}"), strict=True)
        write_lines(Path(f"text/seed.en-{language}.tsv"), map("\t".join, seed), "utf-8")
    shrink = [*SHORT, "stages.start.updates=2", "criss.training.updates=2", "training.batch_tokens=400"]
    shrink += ["data.vocab_size=500", "data.max_length=24", "model.width=16", "model.ffn=16", "model.heads=2"]
    shrink += ["model.encoder_layers=1", "model.decoder_layers=1"]
    learn, translate = (line.split("mnmt ")[1].split() for line in blocks(page, "sh")[0].splitlines())
    assert "Pairs mined" in invoke(*learn, *(f"--set={setting}" for setting in shrink))
    translated = CliRunner().invoke(app, translate, input="Der Hund.\n", catch_exceptions=False)
    assert (translated.exit_code, translated.stdout.count("\n")) == (0, 1)


@pytest.fixture(scope="module")
def split(tmp_path_factory):
    folder = tmp_path_factory.mktemp("multi30k")
    write_toy_corpus(folder, {"train": 1300, "val": 3, "test_2016_flickr": 3})
    for path in folder.glob("*.??"):
        write_lines(Path(f"{path}.gz"), read_lines(path), "utf-8")
    with mock.patch("sys.argv", ["split_multi30k", str(folder), str(folder / "split")]):
        runpy.run_module("mnmt.recipes.split_multi30k", run_name="__main__")
    return folder / "split"


def test_half_of_the_splits_sentences_have_a_translation(split):
    english, gold = set(read_lines(split / "mono.en")), rows(split / "gold.en-de.tsv")
    assert (len(english), sum(x in english for x, _ in gold)) == (200, 100)


def run_on_stand_ins(name, data, out):
    settings = [f"--set={x}" for x in (*SHORT, "model.width=16", "data.max_length=24", "training.batch_tokens=400")]
    return invoke("criss", name, "--data", data, "--out", out, *settings)


def test_the_multi30k_recipe_runs_on_stand_in_files(split, tmp_path):
    assert "de→fr" in run_on_stand_ins(ROOT / "recipes/criss-multi30k.toml", split, tmp_path)


def test_the_unsupervised_recipe_needs_no_seed_and_no_validation_set(split, tmp_path):
    data = shutil.copytree(split, tmp_path / "data", ignore=shutil.ignore_patterns("seed.*", "val.*"))
    printed = run_on_stand_ins("criss-multi30k-unsupervised", data, tmp_path / "out")
    assert "round 1: with an induced dictionary" in printed
    assert "de→fr" in printed


def test_the_mbart_recipe_pairs_four_pivots_with_each_of_25_languages():
    recipe = mnmt.load_recipe("criss-mbart")
    (corpus,) = recipe.data.monolingual
    assert len(set(corpus.languages)) == 25
    wanted = {frozenset((pivot, other)) for pivot in ("en", "es", "hi", "zh") for other in corpus.languages}
    assert {frozenset(pair.split("-")) for pair in recipe.criss.pairs} == {pair for pair in wanted if len(pair) == 2}
    assert len(recipe.criss.pairs) == 90


def test_the_mbart_recipe_runs_on_stand_in_files(text, unbroken, tmp_path):
    shape = {"width": 16, "heads": 2, "ffn": 16, "encoder_layers": 1, "decoder_layers": 1, "learned_positions": 258}
    card = Card(
        model=ModelSettings(tags="mbart25", **shape), max_length=256, directions=[], decoding=DecodingSettings()
    )
    Model.new(card, Model.load(unbroken / "start").vocabulary).save(tmp_path / "mbart")
    for language in ("en", "de", "fr"):
        (tmp_path / f"{language}.txt.xz").write_bytes(lzma.compress((text / f"seed.{language}").read_bytes()))
    settings = [f"data.folder={tmp_path}", f"initial_model={tmp_path / 'mbart'}", *SHORT]
    settings += ["data.monolingual.0.languages=['en', 'de', 'fr']", "criss.pairs=['en-de', 'de-fr']"]
    recipe = mnmt.load_recipe(ROOT / "recipes/criss-mbart.toml", settings)
    run_criss(recipe, tmp_path / "out", "auto", False)
    assert weights_digest(tmp_path / "out/start") == weights_digest(tmp_path / "mbart")
    assert Model.load(tmp_path / "out/final").card.model.dropout == 0.3

    torch.manual_seed(1)
    Model.new(card, Model.load(unbroken / "start").vocabulary).save(tmp_path / "mbart")
    with pytest.raises(MnmtError, match="the weights of initial_model"):
        run_criss(recipe, tmp_path / "out", "auto", False)
