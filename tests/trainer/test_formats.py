"""What earlier releases stored still opens. Never rewrite a fixture: a new format version gets a new one."""

import json
import shutil
import warnings
from pathlib import Path

import pytest

import mnmt
from mnmt import MnmtError, Translator
from mnmt.criss.loop import run_criss
from mnmt.criss.plan import Plan
from mnmt.model.folder import Model, read_card
from mnmt.support import migrations, storage
from mnmt.training import defaults, journal
from mnmt.training.stage_folder import StageFolder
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


def test_recipe_v2():
    data = mnmt.load_recipe(V1.with_name("v2") / "recipe.toml").data
    assert (data.normalization, data.vocab_memory, data.clean.duplicates) == ("lossless", 3.0, True)
    assert (data.train[0].quoting, data.train[0].weight, data.train[1].file) == ("detect", 2, "*.parquet")


def test_recipe_v3(monkeypatch):
    monkeypatch.chdir(V1.parent)
    recipe = defaults.from_models(mnmt.load_recipe("v3/recipe.toml"))
    assert recipe.data.max_length == read_card(V1 / "run/only").max_length != 256
    assert recipe.data.normalization == "lossless"


@pytest.mark.parametrize(
    ("name", "version"), [("v1", 3), *((name, None) for name in ["v1", "v2", "v3", "criss", "criss-2", "run-3"])]
)
def test_a_half_done_run_resumes_unchanged(tmp_path, monkeypatch, name, version):
    """Each leaves keys to their defaults. `expected.json` is from an unbroken run of its release."""
    monkeypatch.chdir(shutil.copytree(V1.with_name("half-done"), tmp_path / "copy"))
    recipe = mnmt.load_recipe(f"{name}/recipe.toml", [f"version={version}"] if version else [])
    for _ in range(2):  # the second time, from what this release has stored
        if recipe.criss:
            run_criss(recipe, Path(name, "run"), "cpu", False)
        else:
            mnmt.train(recipe, Path(name, "run"), device="cpu")
    for stage, wanted in json.loads(Path(name, "expected.json").read_bytes()).items():
        folder = Path(name, "run", stage)
        assert [line["loss"] for line in journal.read(folder)] == pytest.approx(wanted["losses"], rel=2e-4)
        assert StageFolder(folder).header().progress.best_update == wanted["best_update"]


def test_a_run_v1_takes_its_own_run_json_as_its_recipe(tmp_path):
    out = shutil.copytree(V1 / "run", tmp_path / "run")
    recipe = mnmt.load_recipe(out / "run.json", ["training.updates=303", "training.log_every=1"])
    mnmt.train(recipe, out, allow_changes=True)
    wanted = json.loads((V1 / "expected.json").read_text(encoding="utf-8"))["next_losses"]
    assert [line["loss"] for line in log(out / "only")[-3:]] == pytest.approx(wanted, rel=1e-4)


def test_imported_model_v1():
    wanted = json.loads((V1 / "mbart/expected.json").read_text(encoding="utf-8"))
    assert Translator.load(V1 / "mbart").translate(wanted["lines"], to="de", source="en") == wanted["translations"]


def test_a_model_v1_with_untrained_pieces_for_a_new_language():
    wanted = json.loads((V1 / "grown/expected.json").read_text(encoding="utf-8"))
    model = Model.load(V1 / "grown")
    assert model.vocabulary.split(wanted["lines"]) == wanted["pieces"]
    assert model.vocabulary.languages == ["de", "en", "cs"]
    assert model.vocabulary.pieces.index("ř") in model.never_output()


@pytest.mark.parametrize("family", ["marian", "m2m100"])
def test_imported_model_with_splitters_v1(family):
    wanted = json.loads((V1 / family / "expected.json").read_text(encoding="utf-8"))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "source line 1 has 16 pieces")  # the stored score is of its first 14 too
        scores = Translator.load(V1 / family).score(wanted["sources"], wanted["targets"], to="en", source="de")
    assert [score.log_prob for score in scores] == pytest.approx(wanted["log_probs"], rel=1e-5)


def test_text_and_round_v1_resume(tmp_path):
    """The run stopped once its round had mined, and the text that it was given is gone."""
    out, recipe = shutil.copytree(V1 / "criss/run", tmp_path / "run"), mnmt.load_recipe(V1 / "criss/recipe.toml")
    run_criss(recipe, out, "cpu", False)
    wanted = json.loads((V1 / "criss/expected.json").read_text(encoding="utf-8"))["losses"]
    assert [line["loss"] for line in log(out / "round-1/training/model")] == pytest.approx(wanted, rel=1e-4)


def half_done_criss(tmp_path):
    """The same run, stopped after the second of its round's three updates."""
    out = shutil.copytree(V1 / "criss/run", tmp_path / "run")
    return shutil.copytree(V1 / "criss/half-trained", out, dirs_exist_ok=True)


def assert_it_finishes(out, *overrides):
    run_criss(mnmt.load_recipe(V1 / "criss/recipe.toml", overrides), out, "cpu", False)
    wanted = json.loads((V1 / "criss/expected.json").read_text(encoding="utf-8"))["losses"]
    lines = log(out / "round-1/training/model")
    assert [line["loss"] for line in lines] == pytest.approx(wanted, rel=1e-4)
    assert lines[:2] == log(V1 / "criss/half-trained/round-1/training/model")  # so they were not trained again


def test_a_round_v1_resumes_in_the_middle_of_its_training(tmp_path):
    assert_it_finishes(half_done_criss(tmp_path), 'training.plain=["attention"]')


#: Of every kind of settings, some keys that the fixture has at their defaults.
LATER_KEYS = {"power", "span", "both_ways", "join", "vocab_type", "k", "length_penalty", "scale_embedding"}


def without_later_keys(value):
    if isinstance(value, dict):
        kept = {key: each for key, each in value.items() if key not in LATER_KEYS}
        return {key: each if key == "shards" else without_later_keys(each) for key, each in kept.items()}
    return list(map(without_later_keys, value)) if isinstance(value, list) else value


def test_a_setting_that_is_newer_than_a_run_does_not_stop_it(tmp_path, monkeypatch):
    out, unstamp = half_done_criss(tmp_path), storage.unstamp
    monkeypatch.setattr(storage, "unstamp", lambda *arguments: without_later_keys(unstamp(*arguments)))
    with pytest.raises(MnmtError, match=r"round 1 .* Changed: criss.k: 4 → 5; criss.training.power: 1.0 → 2.0\."):
        assert_it_finishes(out, "criss.k=5", "criss.training.power=2")
    assert_it_finishes(out, "decoding.split_sentences=false")  # as round 0 was scored
    assert (out / "round-0/round.json").read_bytes() == (V1 / "criss/run/round-0/round.json").read_bytes()


def test_a_later_release_migrates_every_format_step_by_step(tmp_path, monkeypatch):
    migrated = set()

    def steps(kind):
        def to_2(content, path):
            return {"nested": content}

        def to_3(content, path):
            migrated.add(kind)
            return content["nested"]

        return [to_2, to_3]

    monkeypatch.setattr(
        migrations, "MIGRATIONS", {kind: own + steps(kind) for kind, own in migrations.MIGRATIONS.items()}
    )
    out = half_done_criss(tmp_path)
    assert_it_finishes(out)
    assert migrated == {"recipe", "run", "data", "model", "checkpoint", "text", "round"}
    assert json.loads((out / "run.json").read_text(encoding="utf-8"))["version"] == 5
    assert migrations.migrate("scores", {"nested": {"bleu": 1}}, 2, "scores.json") == {"bleu": 1}


def test_monolingual_data_v1_trains(tmp_path):
    out = shutil.copytree(V1 / "criss/run", tmp_path / "run")
    shutil.rmtree(out / "round-1")
    run_criss(mnmt.load_recipe(V1 / "criss/recipe.toml", ["stages.start.updates=21"]), out, "cpu", True)
    assert [line["update"] for line in log(out / "start")] == [21]


def test_scores_v1():
    scores = storage.read_json(V1 / "run" / "only" / "scores.json", "scores")
    assert (scores["beam"], scores["length_penalty"], scores["pivot"]) == (5, 1.0, None)
    assert scores["supervised"] == {"bleu": 17.3688436061844, "chrf": 40.10607630173499, "wrong_language": 0.0}
    assert scores["zero_shot"] == {"bleu": None, "chrf": None, "wrong_language": None}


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


@pytest.mark.parametrize(("normalization", "memory"), [("nmt_nfkc", 2.0), ("lossless", None), ("lossless", 3.0)])
def test_either_default_of_a_run_v1_counts_as_left_out(normalization, memory):
    run = json.loads((V1 / "run/run.json").read_bytes())
    run["recipe"]["data"] |= {"normalization": normalization, "vocab_memory": memory}
    said = migrations.migrate("run", run, 1, V1 / "run/run.json")["said"]["data"]
    assert "normalization" not in said
    assert ("vocab_memory" in said) == (memory == 2.0)


def test_a_criss_run_v1_goes_on_back_translating_as_its_first_round_did(tmp_path):
    out = half_done_criss(tmp_path)
    record = json.loads((out / "round-1/round.json").read_bytes())
    record["settings"]["training"]["back_translation"] = {"share": 0.25, "drop_loops": False}
    (out / "round-1/round.json").write_text(json.dumps(record), encoding="utf-8")
    recipe = mnmt.load_recipe(
        V1 / "criss/recipe.toml", ["criss.training.back_translation.share=0.25", "data.monolingual.0.join=1"]
    )
    assert not Plan(recipe, out).criss.training.back_translation.drop_loops
    assert Plan(mnmt.load_recipe(V1 / "criss/recipe.toml"), out).criss.training.back_translation is None


@pytest.mark.parametrize("name", ["criss-multi30k", "criss-multi30k-unsupervised"])
def test_the_built_in_criss_recipes_still_whiten_in_a_run_v1(tmp_path, name):
    assert Plan(mnmt.load_recipe(name), half_done_criss(tmp_path)).criss.whiten
