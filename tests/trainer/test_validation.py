"""What validation measures, and how it chooses the best models."""

import runpy
import shutil
import types
from pathlib import Path

import numpy as np
import pytest
import sacrebleu
import torch

import mnmt
from mnmt import MnmtError
from mnmt.data.prepared import PreparedData, Stream
from mnmt.training.progress import Progress
from mnmt.training.sample import Direction, Sample, find_pairs
from mnmt.training.stage import Stage, ValidationSettings
from mnmt.training.stage_folder import Snapshots, StageFolder
from tiny import log, make_recipe, state

MULTI_WAY = 'data.valid.0.pairs=["en-de", "en-fr"]'
WATCHED = ["sentences=10", "at_start=true", "best_by=chrf/zero_shot"]


def train(corpus, out, *overrides, validation=(), **options):
    settings = [MULTI_WAY, *overrides, *(f"training.validation.{key}" for key in validation)]
    mnmt.train(make_recipe(corpus, *settings), out, device="cpu", stages=["first"], **options)
    return out / "first"


@pytest.fixture(scope="module")
def watched(corpus, tmp_path_factory):
    return train(corpus, tmp_path_factory.mktemp("watched"), "training.keep_best=2", validation=WATCHED)


def test_watching_changes_neither_the_training_nor_the_loss(corpus, tmp_path, watched):
    plain = train(corpus, tmp_path)
    assert torch.equal(state(plain), state(watched))
    assert [line["update"] for line in log(watched, "valid")] == [0, 2, 4, 6]
    assert [line["loss"] for line in log(plain, "valid")] == [line["loss"] for line in log(watched, "valid")[1:]]
    train(corpus, tmp_path, "training.keep_best=2", validation=["sentences=1"])  # it needs no --allow-changes


def test_a_directions_loss_is_that_of_validating_on_it_alone(corpus, tmp_path, watched):
    alone = train(corpus, tmp_path, 'data.valid.0.pairs=["fr-en"]', "data.valid.0.both_ways=false")
    assert log(watched, "valid")[-1]["loss/fr-en"] == pytest.approx(log(alone, "valid")[-1]["loss"], rel=1e-5)


def test_the_scores_are_sacrebleus_and_choose_the_best(corpus, watched):
    lines = {line["update"]: line for line in log(watched, "valid")[1:]}
    ranked = sorted(lines, key=lambda update: -lines[update]["chrf/zero_shot"])
    assert StageFolder(watched).header().progress.best_update == ranked[0]
    assert Snapshots(watched / "best").updates() == sorted(ranked[:2])

    best = lines[ranked[0]]
    german, french = ((corpus / f"valid.{language}").read_text().splitlines() for language in ("de", "fr"))
    output = mnmt.Translator.load(watched, device="cpu").translate(german, to="fr", beam=1)
    assert best["chrf/de-fr"] == pytest.approx(sacrebleu.corpus_chrf(output, [french]).score)
    assert best["chrf/zero_shot"] == pytest.approx((best["chrf/de-fr"] + best["chrf/fr-de"]) / 2)
    assert {"bleu", "bleu/supervised", "wrong_language/zero_shot"} <= set(best)


def test_another_measure_scores_the_kept_models_again(corpus, tmp_path, watched):
    out = shutil.copytree(watched.parent, tmp_path / "run")
    with pytest.raises(MnmtError, match=r"best_by: chrf/zero_shot → loss.*--allow-changes"):
        train(corpus, out, "training.keep_best=2")
    progress = StageFolder(train(corpus, out, "training.keep_best=2", allow_changes=True)).header().progress
    losses = {line["update"]: line["loss"] for line in log(watched, "valid")}
    assert progress.best_score == losses[progress.best_update]
    assert progress.best_snapshots == {update: losses[update] for update in Snapshots(watched / "best").updates()}


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (["best_by=blue"], "must be one of loss"),
        (["best_by=loss/de-fr"], "gives only loss, nll, accuracy, update, loss/de-en"),
        (["sentences=1", 'directions=["de-cs"]'], "has de-cs, but .* only for de-en, de-fr"),
    ],
)
def test_what_cannot_be_measured_is_refused_before_training(corpus, tmp_path, keys, message):
    with pytest.raises(MnmtError, match=message):
        train(corpus, tmp_path, validation=keys)
    assert not list(tmp_path.glob("*/last.safetensors"))


def test_pairs_are_joined_by_their_shared_sentence_and_not_by_their_place():
    def stream(source, target, *pairs):
        return Stream(source, target, np.array(pairs).flatten(), np.arange(2 * len(pairs) + 1))

    into_english = stream("de", "en", (11, 1), (12, 2), (13, 3))
    lacks_a_line = stream("en", "fr", (1, 21), (3, 23))
    unrelated = stream("en", "cs", (1, 31), (8, 38), (9, 39))
    found = {str(name): pairs for name, pairs in find_pairs([into_english, lacks_a_line, unrelated]).items()}
    assert list(found) == ["de-en", "de-fr", "en-cs", "en-fr"]
    assert np.array(found["de-fr"]).flatten().tolist() == [11, 21, 13, 23]


def test_the_sample_is_from_all_over_the_set(corpus, unbroken):
    data = PreparedData(unbroken / "data")
    sample = Sample(data.streams("valid"), data.vocabulary, ValidationSettings(sentences=5), trained=[])
    assert sample.lines[Direction("en", "de")].references == (corpus / "valid.de").read_text().splitlines()[::2]


def test_an_equal_score_is_no_new_best():
    """A young model's BLEU is 0 again and again, which must use up its patience."""
    stage = Stage(patience=2, keep_best=1, validation=ValidationSettings(sentences=1, best_by="bleu"))
    progress = Progress()
    for update in (1, 2, 3):
        progress.update = update
        progress.note_validation(stage, score=0.0, loss=9.0 - update)
    assert (progress.best_update, progress.best_loss, progress.best_snapshots) == (1, 8.0, {1: 0.0})
    assert progress.is_out_of_patience(stage)


@pytest.fixture(scope="module")
def plotting():
    return types.SimpleNamespace(**runpy.run_path(Path(__file__).parents[2] / "recipes" / "plot_training.py"))


def test_the_plot_draws_the_log(watched, plotting):
    (curve,) = plotting.draw(watched.parent).axes[1].lines
    assert curve.get_xydata().tolist() == [[line["update"], line["bleu/zero_shot"]] for line in log(watched, "valid")]


def test_a_run_without_bleu_is_drawn_by_its_loss_with_one_stage_after_the_other(unbroken, plotting):
    ((first, second),) = (axes.lines for axes in plotting.draw(unbroken).axes)
    start = StageFolder(unbroken / "first").header().progress.best_update
    assert first.get_ydata().tolist() == [line["loss"] for line in log(unbroken / "first", "valid")]
    assert second.get_xdata().tolist() == [start + 2, start + 4, start + 6]


def test_the_plot_of_a_run_that_is_going_on_is_written_or_refused_by_name(unbroken, plotting, tmp_path):
    out = shutil.copytree(unbroken, tmp_path / "run")
    with (out / "second" / "log.jsonl").open("a") as file:
        file.write('{"split": "va')
    with pytest.raises(MnmtError, match="has logged bleu; there are accuracy"):
        plotting.plot(out, tmp_path / "curves.svg", ["bleu"])
    with pytest.raises(MnmtError, match=r"must end in \.png"):
        plotting.plot(out, tmp_path / "curves.json", [])
    plotting.plot(out, tmp_path / "curves.svg", ["accuracy"])
    assert "second (crossconst)" in (tmp_path / "curves.svg").read_text()
