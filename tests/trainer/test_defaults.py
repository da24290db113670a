"""What a recipe gets for the keys that it leaves out, and that a run keeps them."""

import json
import shutil

import pytest

import mnmt
from mnmt import MnmtError
from mnmt.data.prepared import PreparedData
from mnmt.data.toy import write_toy_corpus
from mnmt.support import storage
from mnmt.training import defaults, validation
from mnmt.training.chosen import RecipeStage
from mnmt.training.folder import RunFolder
from mnmt.training.stage_folder import StageFolder
from tiny import log, make_recipe, train


@pytest.fixture(scope="module")
def ample(tmp_path_factory):
    """With enough validation sentences for their translations to choose."""
    folder = tmp_path_factory.mktemp("ample")
    write_toy_corpus(folder, {"train": 100, "valid": 100, "test": 4})
    return folder


@pytest.fixture(scope="module")
def ample_pairs(ample, tmp_path_factory):
    out = tmp_path_factory.mktemp("prepared")
    mnmt.prepare(make_recipe(ample, 'data.valid.0.pairs=["en-de", "de-fr"]'), out)
    return PreparedData(out / "data").streams("valid")


@pytest.mark.parametrize("version", [[], ["version=1"], ["version=3"]], ids=str)
def test_text_comes_back_as_it_was_whatever_the_version(corpus, tmp_path, version):
    mnmt.prepare(make_recipe(corpus, *version), tmp_path)
    vocabulary = PreparedData(tmp_path / "data").vocabulary
    lines = ["mba´e", "50 m²", "1\u00a0000"]
    assert list(map(vocabulary.decode, vocabulary.encode(lines))) == lines


@pytest.mark.parametrize(
    ("keys", "best_by", "keep_start"),
    [
        ({}, "chrf/supervised", True),
        ({"objective": "crossconst"}, "update", False),
        ({"terms": {"alignment": 1}}, "update", False),
        ({"back_translation": {}}, "update", False),
        ({"dispos": 1}, "update", False),
        ({"denoising": 0.5}, "update", False),
        ({"denoising": 1.0}, "loss", False),
        ({"objective": "rdrop"}, "chrf/supervised", False),
        ({"objective": "distill"}, "chrf/supervised", False),
        ({"validation": {"sentences": 20}}, "loss/supervised", True),
        ({"objective": "crossconst", "validation": {"best_by": "bleu/zero_shot"}}, "bleu/zero_shot", False),
        ({"objective": "crossconst", "validation": {"keep_start": True}}, "chrf/supervised", True),
    ],
    ids=str,
)
def test_what_chooses_a_stages_model(ample_pairs, keys, best_by, keep_start):
    stage = defaults.with_choice_of_model(
        RecipeStage(**keys), starts_trained=True, valid=ample_pairs, trained=["en-de", "de-en"]
    )
    assert (stage.validation.best_by, stage.validation.keep_start) == (best_by, keep_start)


def test_translations_choose_and_zero_shot_references_have_no_say(ample, tmp_path, monkeypatch):
    measure, losses = validation.Validator.measure, iter([1.0, 2.0, 3.0])
    monkeypatch.setattr(validation.Validator, "measure", lambda *x, **y: measure(*x, **y) | {"loss": next(losses)})
    settings = ['data.valid.0.pairs=["en-de", "de-fr"]', "training.updates=45", "training.validate_every=15"]
    train(ample, tmp_path, *settings, "training.save_every=45", stages=["first"])
    lines = log(tmp_path / "first", "valid")
    assert {key for key in lines[0] if "chrf" in key} == {"chrf", "chrf/supervised", "chrf/en-de", "chrf/de-en"}
    best = max(lines, key=lambda line: line["chrf/supervised"])
    assert StageFolder(tmp_path / "first").header().progress.best_update == best["update"] != 15


def test_crossconst_delivers_its_last_model_though_the_loss_rises(corpus, tmp_path, monkeypatch):
    losses = iter(range(1, 99))
    monkeypatch.setattr(validation.Validator, "measure", lambda *_, **__: {"loss": next(losses)})
    train(corpus, tmp_path, "training.patience=1")
    first, second = (StageFolder(tmp_path / name).header().progress for name in ("first", "second"))
    assert (first.update, first.best_update) == (4, 2)
    assert (second.update, second.best_update) == (6, 6)


def test_test_sentences_are_left_out_and_counted(corpus, tmp_path, capsys):
    text = shutil.copytree(corpus, tmp_path / "text")
    for language in ("en", "de", "fr"):
        with (text / f"train.{language}").open("ab") as file:
            file.write((text / f"test.{language}").read_bytes())
    mnmt.prepare(make_recipe(text), tmp_path / "run")
    assert [shard.pairs for shard in PreparedData(tmp_path / "run/data").manifest.shards[:2]] == [300, 300]
    assert "of 312 en-de pairs, left out 12 with validation or test text" in capsys.readouterr().err

    only_tests = make_recipe(text, "data.train.0.files=test.{lang}")
    with pytest.raises(MnmtError, match=r"set data\.clean\.overlap to false"):
        mnmt.prepare(only_tests, tmp_path / "none")
    mnmt.prepare(make_recipe(text, "data.train.0.files=test.{lang}", "data.clean.overlap=false"), tmp_path / "none")
    mnmt.prepare(make_recipe(text, "data.test.0.files=later.{lang}"), tmp_path / "early")


def rewrite_stored_clip(out, clip):
    """As if the run had begun when the default was another."""
    content = json.loads((out / "run.json").read_bytes())
    content["recipe"]["stages"]["second"]["clip"] = clip
    (out / "run.json").write_text(json.dumps(content), encoding="utf-8")


def test_a_key_that_is_still_left_out_keeps_its_stored_value(corpus, tmp_path):
    train(corpus, tmp_path, stages=["first"])
    rewrite_stored_clip(tmp_path, 0.5)
    for _ in range(2):
        train(corpus, tmp_path)
    assert StageFolder(tmp_path / "second").header().stage.clip == 0.5
    with pytest.raises(MnmtError, match=r"stages.second.clip: 0.5 → 1.0"):
        train(corpus, tmp_path, "training.clip=1")


def test_deleting_a_key_is_a_change(corpus, tmp_path):
    train(corpus, tmp_path, "training.clip=0.5", "training.noise.mask=0.1", stages=["first"])
    with pytest.raises(MnmtError, match=r"noise.mask: 0.1 → 0.35; stages.first.clip: 0.5 → 1.0"):
        train(corpus, tmp_path)


def test_a_stage_that_is_rewritten_before_it_begins_gets_its_own_defaults(corpus, tmp_path):
    train(corpus, tmp_path, "stages.second.objective=ce", stages=["first"])
    assert RunFolder(tmp_path).recipe().stages["second"].validation.keep_start
    mnmt.prepare(make_recipe(corpus), tmp_path)
    own = RunFolder(tmp_path).recipe().stages["second"].validation
    assert (own.keep_start, own.best_by) == (False, "update")


@pytest.mark.parametrize("change", ["training.clip=3", "decoding.beam=2"])
def test_a_command_that_is_refused_leaves_run_json_alone(corpus, unbroken, tmp_path, change):
    out = shutil.copytree(unbroken, tmp_path / "run")
    before = (out / "run.json").read_bytes()
    with storage.exclusively(out / "first"), pytest.raises(MnmtError, match="another process"):
        train(corpus, out, change, allow_changes=True)
    with pytest.raises(MnmtError, match="gives only"):
        train(corpus, out, change, "training.validation.best_by=loss/xx-yy", allow_changes=True)
    assert (out / "run.json").read_bytes() == before


def test_a_run_json_as_the_recipe_says_only_what_it_changes(corpus, unbroken, tmp_path):
    out = shutil.copytree(unbroken, tmp_path / "run")
    before = storage.read_json(out / "run.json", "run")["said"]
    mnmt.train(mnmt.load_recipe(out / "run.json", ["decoding.beam=2"]), out, device="cpu")
    said = storage.read_json(out / "run.json", "run")["said"]
    assert said["decoding"] == {"beam": 2}
    assert said["stages"]["first"]["validation"] == {}
    assert said["data"]["train"] == before["data"]["train"]
    train(corpus, out)


def test_no_sentences_to_watch_go_with_a_choice_by_translations(ample, tmp_path):
    train(ample, tmp_path, "training.updates=2", stages=["first"])
    train(
        ample, tmp_path, "training.updates=2", "training.validation.sentences=0", stages=["first"], allow_changes=True
    )
    assert RunFolder(tmp_path).recipe().stages["first"].validation.best_by == "chrf/supervised"


def test_a_stage_that_only_watches_more_keeps_its_stored_defaults(corpus, tmp_path):
    train(corpus, tmp_path, stages=["first"])
    rewrite_stored_clip(tmp_path, 0.5)
    mnmt.prepare(make_recipe(corpus, "training.validation.at_start=true"), tmp_path)
    assert RunFolder(tmp_path).recipe().stages["second"].clip == 0.5
