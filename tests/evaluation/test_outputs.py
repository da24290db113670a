"""What an evaluation writes, and what it never replaces."""

import concurrent.futures
import json
import os
import shutil
import threading
import time
from pathlib import Path

import pytest

import mnmt
from mnmt import MnmtError, Translator
from mnmt.evaluation import outputs
from mnmt.support import storage
from scoring import command, lines_of, stored, write_lines
from tiny import RECIPE

pytestmark = pytest.mark.usefixtures("_runs")
MODEL = Path("seed1/first")
RELEASED = Path(__file__).parents[1] / "fixtures/v1/run/only"
STORED = Path(__file__).parents[1] / "fixtures/v1/evaluation"  # of that model


def scores_file(model=MODEL, **options):
    (path,) = mnmt.evaluate(model, **{"directions": "de-fr"} | options).files
    return path


def test_the_released_flags_and_keys():
    command(
        f"{MODEL} --valid --data text --beam 1 --length-penalty 0.5 --batch-tokens 99 --device cpu --precision fp32"
    )
    released = stored(RELEASED / "scores.json")
    content = stored(MODEL / "scores-valid.json")
    assert set(content) > set(released)
    assert set(content["directions"][0]) > set(released["directions"][0])
    assert [content[key] for key in ("version", "model", "files", "beam", "length_penalty", "pivot", "zero_shot")] == [
        1,
        str(MODEL),
        ["text/valid.en", "text/valid.de"],
        1,
        0.5,
        None,
        released["zero_shot"] | {"chrfpp": None},
    ]


def test_a_different_measurement_never_replaces_another():
    usual = scores_file()
    before = usual.read_bytes()
    others = [
        {"files": "text/news.{lang}"},
        {"moses": True},
        {"tokenize": "char"},
        {"beam": 1},
        {"length_penalty": 0.5},
        {"precision": "bf16"},
        {"precision": "int8"},
        {"max_output": 30},
        {"no_repeat_ngram": 4},
        {"split_sentences": False},
        {"directions": "fr-de"},
        {"lowercase": True},
        {"pivot": "en"},
    ]
    paths = [scores_file(**options) for options in others]
    assert (usual.name, paths[-1].name) == ("scores.json", "scores-through-en.json")
    assert len({usual, *paths}) == len(list(MODEL.glob("scores*.json"))) == len(others) + 1
    assert usual.read_bytes() == before
    assert scores_file(beam=1) == paths[3]
    assert scores_file(data="text", beam=2, batch_tokens=50) == usual
    assert scores_file(precision="auto", device="cpu") == usual  # which is fp32 there


def test_changed_references_are_another_measurement_and_changed_weights_are_not():
    usual = scores_file(data="text")
    before = stored(usual)["zero_shot"]
    shutil.copy("seed2/first/weights.safetensors", MODEL)
    assert scores_file(data="text") == usual
    assert stored(usual)["zero_shot"] != before
    write_lines("text/test.fr", reversed(lines_of("text/test.fr")))
    assert scores_file(data="text") != usual


def test_scores_from_the_first_release_are_replaced_only_by_their_like():
    usual = scores_file()
    released = stored(RELEASED / "scores.json")
    old = {key: value for key, value in stored(usual).items() if key in released}
    usual.write_text(json.dumps(old))
    assert scores_file(beam=1) != usual
    assert scores_file(moses=True) != usual
    assert scores_file(max_output=30) != usual
    assert scores_file() != usual  # it took each line whole
    assert stored(usual) == old
    assert scores_file(split_sentences=False) == usual


def test_translations_scores_and_comparison_v1(decoded):
    model = shutil.copytree(RELEASED, Path("model"))
    shutil.copytree(STORED, model, dirs_exist_ok=True)
    options = {"files": "model/test.{lang}", "directions": "en-de", "device": "cpu", "split_sentences": False}
    assert mnmt.evaluate(model, **options).files == [model / "scores.json"]  # it is still the same measurement
    mnmt.evaluate(["a=model", "b=model"], baseline="a", json="again.json", **options)
    assert not decoded

    old = storage.read_json(STORED / "comparison.json", "comparison")
    new = storage.read_json(Path("again.json"), "comparison")
    assert old["results"][-1]["bleu"] == {"mean": 24.8997392259552, "sd": None, "p_value": 1.0}
    assert [each["bleu"]["mean"] for each in new["results"]] == pytest.approx([24.8997392259552] * 4)
    assert set(new) >= set(old)
    assert set(new["results"][0]) >= set(old["results"][0])


def test_a_file_that_is_not_understood_is_left_alone():
    (MODEL / "scores.json").write_text("my notes")
    assert scores_file().name != "scores.json"
    assert (MODEL / "scores.json").read_text() == "my notes"


def test_two_commands_at_once_keep_both_measurements(monkeypatch):
    """Both reach the name together, and each dawdles between finding it free and writing."""
    together = threading.Barrier(2, timeout=120)
    write = outputs._write_beside_model
    may_replace = outputs._may_replace

    def write_together(*arguments):
        together.wait()
        return write(*arguments)

    def dawdle(*arguments):
        answer = may_replace(*arguments)
        time.sleep(0.1)
        return answer

    monkeypatch.setattr(outputs, "_write_beside_model", write_together)
    monkeypatch.setattr(outputs, "_may_replace", dawdle)
    with concurrent.futures.ThreadPoolExecutor() as pool:
        paths = list(pool.map(lambda beam: scores_file(beam=beam), (1, 2)))
    assert [stored(path)["beam"] for path in paths] == [1, 2]


def test_a_stage_that_is_training_can_be_scored():
    with storage.exclusively(MODEL):
        assert scores_file().exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--data text --json text/test.de", "is also an input"),
        ("--data text --directions en-de --json text/test.fr", "is also an input"),
        ("--data text --output link.txt", "is also an input"),
        ("--recipe tiny.toml --data text --json tiny.toml", "is also an input"),
        (f"--json {MODEL}/model.json", "is also an input"),
        ("seed2/first --json seed2/first/weights.safetensors", "is also an input"),
        ("--json seed1/run.json", "is also an input"),
        ("--json pipe", "not a regular file"),
        ("--output text", "not a regular file"),
        ("--json -", "not a regular file"),
        ("--json tiny.toml/scores.json", "not a folder that you may write to"),
        ("--translations tiny.toml", "not a folder that you may write to"),
        ("--output table.xlsx", r"must end in \.txt, \.md, \.csv, \.tex"),
        ("--json a.txt --output ./a.txt", "a file of their own"),
    ],
)
def test_an_output_that_would_cost_something_is_refused_first(arguments, message, decoded):
    Path("tiny.toml").write_text(RECIPE)
    Path("link.txt").symlink_to("text/test.en")
    os.mkfifo("pipe")
    with pytest.raises(MnmtError, match=message):
        command(f"{MODEL} {arguments}")
    assert not decoded


def test_translations_are_saved_as_text_and_used_again(decoded):
    first = stored(scores_file())
    saved = Path(first["directions"][0]["translations"])
    assert saved.parent == MODEL / "translations"
    assert lines_of(saved) == Translator.load(MODEL).translate(lines_of("text/test.de"), to="fr")
    assert stored(scores_file()) == first
    scores_file(tokenize="char", batch_tokens=50)
    scores_file(shutil.copytree(MODEL, "seed1/moved"))
    assert decoded == ["de-fr"]


@pytest.mark.parametrize("change", ["weights", "source", "beam", "precision", "edit", "damage"])
def test_translations_are_made_again_when_anything_has_changed(change, decoded):
    saved = Path(stored(scores_file(data="text"))["directions"][0]["translations"])
    if change == "weights":
        shutil.copy("seed1/second/weights.safetensors", MODEL)
    if change == "source":
        write_lines("text/test.de", reversed(lines_of("text/test.de")))
    if change == "edit":
        shutil.copy("text/test.fr", saved)
    if change == "damage":
        saved.with_suffix(".json").write_text("{")
    scores_file(data="text", **{"beam": {"beam": 1}, "precision": {"precision": "bf16"}}.get(change, {}))
    assert decoded == ["de-fr", "de-fr"]


def test_one_folder_holds_several_models_translations(decoded):
    for _ in range(2):
        command(f"{MODEL} seed1/second --directions de-fr --translations kept --json all.json")
    assert decoded == ["de-fr", "de-fr"]
    assert len(list(Path("kept").glob("de-fr.*.txt"))) == 2
    assert not [*MODEL.glob("scores*"), *MODEL.glob("translations")]


def test_translations_that_cannot_be_saved_cost_only_a_warning():
    (MODEL / "translations").touch()
    with pytest.warns(UserWarning, match="translations are not saved; give --translations"):
        assert stored(scores_file())["directions"][0]["translations"] is None
    assert stored(scores_file(translations="kept"))["directions"][0]["translations"].startswith("kept")


def test_a_saved_translation_repeats_its_warnings(decoded):
    write_lines("long.de", ["", "Der Hund " * 50])
    write_lines("long.fr", ["", "Le chien."])
    for _ in range(2):
        with pytest.warns(UserWarning, match=r"de-fr, line 2 .* only the first 40"):
            scores_file(files="long.{lang}", split_sentences=False)
    assert decoded == ["de-fr"]


def test_cut_translations_get_one_warning_whose_advice_works(decoded):
    arguments = f"{MODEL} --directions en-de,en-fr --json s.json --max-output"
    for _ in range(2):
        with pytest.warns(UserWarning, match="24 of 24 translations stopped .* line 1 of en-de. --max-output") as given:
            assert "max output 2" in command(f"{arguments} 2")
        assert len(given) == 1
        assert stored("s.json")["directions"][1]["cut_lines"] == list(range(1, 13))
    assert decoded == ["en-de", "en-fr"]
    command(f"{arguments} 40 --no-repeat-ngram 2")
    assert [each["cut_lines"] for each in stored("s.json")["directions"]] == [[], []]


def test_what_is_scored_is_what_translate_writes():
    sentences = lines_of("text/test.en")[:2]
    write_lines("two.en", [" ".join(sentences)])
    write_lines("two.de", [" ".join(Translator.load(MODEL).translate(sentences, to="de"))])
    printed = command(f"{MODEL} --files 'two.{{lang}}' --directions en-de --json s.json")
    assert stored("s.json")["supervised"]["chrf"] == 100
    assert "length penalty 1.0\n" in printed
    printed = command(f"{MODEL} --files 'two.{{lang}}' --directions en-de --no-split-sentences --json s.json")
    assert stored("s.json")["supervised"]["chrf"] < 100
    assert "length penalty 1.0, whole lines\n" in printed


def test_a_line_whose_source_or_reference_is_blank_is_left_out_and_counted():
    sources = lines_of("text/test.en")[:6]
    perfect = Translator.load(MODEL).translate(sources, to="de")
    write_lines("gaps.en", [*sources[:5], "", ""])
    write_lines("gaps.de", ["", " ", *perfect[2:], ""])
    printed = command(f"{MODEL} --files 'gaps.{{lang}}' --directions en-de --json s.json")
    (scores,) = stored("s.json")["directions"]
    assert (scores["chrf"], scores["sentences"], scores["blank"]) == (100, 3, 3)
    assert "is blank are not scored: 3 of 6 in en→de." in printed
