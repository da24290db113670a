"""Stages, resuming, many processes, and what happens when things go wrong."""

import errno
import math
import shutil
import signal
import sys
import types
from pathlib import Path

import pytest
import safetensors.torch
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from typer.testing import CliRunner

import mnmt
from forked import run_python
from mnmt import MnmtError
from mnmt.cli.main import app
from mnmt.support import storage
from mnmt.training import loop
from mnmt.training.folder import RunFolder
from mnmt.training.stage_folder import Snapshots, StageFolder
from mnmt.training.weights import Weights
from oracle import assert_near
from tiny import TWO_RANKS, assert_same_run, log, run, state, train, train_arguments

FAULTY = Path(__file__).with_name("faulty.py")


def test_a_run_learns_and_logs(trained):
    first, second = log(trained / "first"), log(trained / "second")
    assert first[-1]["loss"] < 0.5 * first[0]["loss"]
    assert {"ce", "nll", "kl", "learning_rate", "gradient_norm", "loss_scale", "tokens_per_second"} <= set(first[0])
    assert second[0]["ce"] < 0.6 * first[0]["ce"]  # it started from the first stage's weights
    assert second[0]["learning_rate"] == first[0]["learning_rate"]  # and with a new schedule
    assert second[0]["loss"] == pytest.approx(second[0]["ce"] + 0.25 * second[0]["kl"], rel=1e-5)
    events = EventAccumulator(str(trained / "second" / "tensorboard")).Reload()
    assert [event.value for event in events.Scalars("train/kl")] == pytest.approx([line["kl"] for line in second])
    assert sorted(path.name for path in (trained / "first" / "snapshots").iterdir()) == ["00000100", "00000150"]


@pytest.mark.parametrize("nth_write", range(1, 32, 3))
def test_a_full_disk_at_any_write_then_the_same_run(corpus, tmp_path, unbroken, monkeypatch, nth_write):
    flush, calls = storage._flush, iter(range(1, 10**6))

    def fail_once(path):
        if path.is_file() and next(calls) == 2 * nth_write:
            path.write_bytes(b"cut short")
            raise OSError(errno.ENOSPC, "No space left on device")
        flush(path)

    monkeypatch.setattr(storage, "_flush", fail_once)
    with pytest.raises(MnmtError, match=r"No space left.*intact"):
        train(corpus, tmp_path)
    train(corpus, tmp_path)
    assert_same_run(tmp_path, unbroken)


def test_killed_while_saving_then_the_same_command(corpus, tmp_path, unbroken):
    arguments = train_arguments(corpus, tmp_path / "run")
    assert run_python(FAULTY, "kill", *arguments).returncode == -signal.SIGKILL
    assert StageFolder(tmp_path / "run" / "second").header().progress.update == 2
    assert CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).exit_code == 0
    assert_same_run(tmp_path / "run", unbroken)


def test_two_ranks_give_one_ranks_update(corpus, tmp_path):
    """With dropout and unequal batches. A large ε keeps Adam from magnifying gradients that are all rounding."""
    common = ["training.epsilon=1e-3", "training.updates=3", "stages.second.validation.sentences=2"]
    train(corpus, tmp_path / "one", "training.accumulate=4", *common)
    result = run(*TWO_RANKS, "-m", "mnmt", *train_arguments(corpus, tmp_path / "two", "training.accumulate=2", *common))
    assert result.returncode == 0, result.stderr.decode()
    assert_near(state(tmp_path / "two" / "second"), state(tmp_path / "one" / "second"), 1e-6)
    validated = [("valid", key) for key in ("loss", "loss/de-en", "chrf/de-en", "chrf/en-de")]
    for split, key in (("train", "loss"), ("train", "gradient_norm"), *validated):
        one, two = ([line[key] for line in log(tmp_path / name / "second", split)] for name in ("one", "two"))
        assert two == pytest.approx(one, rel=1e-5)


@pytest.mark.skipif(sys.platform != "linux", reason="it reads the threads' names from /proc")
def test_no_thread_of_gloo_is_left_to_abort_the_exit(tmp_path):
    """One that lets go of a tensor while Python exits takes the process down, after all its work is done."""
    program = """
import contextlib, pathlib, sys, torch
from mnmt.support import world
with contextlib.suppress(ZeroDivisionError), world.join("cpu") as kept:
    torch.optim.AdamW([torch.zeros(1)]).step()
    kept.add_up(torch.zeros(1))
    kept.lead(lambda: None)
    1 / kept.rank
print(*(path.read_text() for path in pathlib.Path("/proc/self/task").glob("*/comm")))
"""
    (tmp_path / "joins.py").write_text(program)
    result = run(*TWO_RANKS, tmp_path / "joins.py", text=True)
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("python") >= 2
    assert "gloo" not in result.stdout


def test_one_rank_out_of_memory_stops_all_with_the_cause(corpus, tmp_path):
    result = run_python(FAULTY, "memory", *train_arguments(corpus, tmp_path / "run"), ranks=2)
    assert result.returncode != 0
    assert "error: rank 1: out of memory with batch_tokens = 400" in result.stderr
    assert StageFolder(tmp_path / "run" / "first").header().progress.update == 2


@pytest.mark.parametrize(("precision", "message"), [("fp32", "is nan at update 4"), ("fp16", "loss scale collapsed")])
def test_divergence_stops_and_keeps_the_last_good_checkpoint(corpus, tmp_path, monkeypatch, precision, message):
    add_gradient, calls = Weights.add_gradient, iter(range(10**6))

    def spoil(self, loss, *others):
        add_gradient(self, loss * math.nan if next(calls) >= 3 else loss, *others)

    with monkeypatch.context() as patch:
        patch.setattr(Weights, "add_gradient", spoil)
        with pytest.raises(MnmtError, match=f"{message}.*lower learning_rate"):
            train(corpus, tmp_path, f"training.precision={precision}")
    assert StageFolder(tmp_path / "first").header().progress.update == 2
    assert state(tmp_path / "first").isfinite().all()
    train(corpus, tmp_path, "training.learning_rate=1e-3", allow_changes=True, stages=["first"])
    assert [line["update"] for line in log(tmp_path / "first")] == [1, 2, 3, 4, 5, 6]


@pytest.mark.parametrize("precision", ["fp16", "bf16", "auto"])
def test_half_precision_follows_float32_and_resumes(corpus, tmp_path, precision):
    if precision == "bf16" and torch.cuda.is_available() and torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("this GPU has no bf16")
    train(corpus, tmp_path / "full", "model.dropout=0", device="auto", stages=["first"])
    half = ["model.dropout=0", f"training.precision={precision}"]
    train(corpus, tmp_path / "half", *half, "training.updates=3", device="auto", stages=["first"])
    train(corpus, tmp_path / "half", *half, device="auto", allow_changes=True)
    wanted, actual = ([line["loss"] for line in log(tmp_path / name / "first")] for name in ("full", "half"))
    assert actual == pytest.approx(wanted, rel=0.02)
    assert precision != "fp16" or log(tmp_path / "half" / "second")[-1]["loss_scale"] > 1


def test_an_overflow_skips_the_update_and_halves_the_scale(corpus, tmp_path, monkeypatch):
    add_gradient, factors = Weights.add_gradient, iter([1, math.inf])
    monkeypatch.setattr(Weights, "add_gradient", lambda self, loss, *x: add_gradient(self, loss * next(factors, 1), *x))
    train(corpus, tmp_path, "training.precision=fp16", stages=["first"])
    assert [(line["update"], line["loss_scale"]) for line in log(tmp_path / "first")[:3]] == [
        (1, 2**16),
        (2, 2**15),
        (3, 2**15),
    ]


def test_one_bad_update_between_log_lines_is_still_named(corpus, tmp_path, monkeypatch):
    add_gradient, factors = Weights.add_gradient, iter([1, 1, math.nan])
    monkeypatch.setattr(Weights, "add_gradient", lambda self, loss, *x: add_gradient(self, loss * next(factors, 1), *x))
    with pytest.raises(MnmtError, match="is nan at update 3"):
        train(corpus, tmp_path, *(f"training.{event}_every=6" for event in ("log", "validate", "save")))


def test_clipping(corpus, tmp_path):
    train(corpus, tmp_path, "training.updates=1", "training.clip=0.01", stages=["first"])
    moments = [
        x
        for name, x in storage.read_tensors(tmp_path / "first" / "last.safetensors").items()
        if name.startswith(("exp_avg.", "momentum."))
    ]
    assert torch.nn.utils.get_total_norm(moments).item() == pytest.approx(0.1 * 0.01, rel=1e-4)


def test_early_stopping_keeps_the_best(corpus, tmp_path, monkeypatch, capsys):
    losses = iter([5.0, 4.0, 4.5, 3.0, 3.5, 3.2, 1.0])
    monkeypatch.setattr(loop.Validator, "measure", lambda *_, **__: {"loss": next(losses)})
    settings = ["updates=99", "patience=2", "validate_every=1", "log_every=1000", "keep_snapshots=9", "keep_best=3"]
    train(corpus, tmp_path, *(f"training.{setting}" for setting in settings), stages=["first"])
    progress = StageFolder(tmp_path / "first").header().progress
    assert (progress.update, progress.best_update) == (6, 4)
    assert progress.best_snapshots == {4: 3.0, 6: 3.2, 5: 3.5}
    assert Snapshots(tmp_path / "first" / "best").updates() == [4, 5, 6]
    assert "stopped early at update 6 of 99, since 2 validations" in " ".join(capsys.readouterr().err.split())
    best, fourth = (
        safetensors.torch.load_file(tmp_path / "first" / folder / "weights.safetensors")
        for folder in (".", "snapshots/00000004")
    )
    torch.testing.assert_close(best, fourth, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("override", "allow_changes", "message"),
    [
        ("model.width=32", True, "model.width: 16 → 32"),
        ("data.vocab_size=400", True, "data.vocab_size: 500 → 400"),
        ("stages.first.updates=7", False, "stages.first.updates: 6 → 7"),
        ("seed=2", True, "seed: 1 → 2"),
        ("stages.second.alpha=1", False, "stages.second.alpha: None → 1.0.*--allow-changes"),
    ],
)
def test_another_runs_folder_is_refused(corpus, unbroken, override, allow_changes, message):
    before = {path: path.read_bytes() for path in unbroken.rglob("*") if path.is_file()}
    with pytest.raises(MnmtError, match=f"holds another run.*{message}"):
        train(corpus, unbroken, override, allow_changes=allow_changes)
    assert before == {path: path.read_bytes() for path in before}


def test_changed_text_is_refused_and_moved_text_is_not(corpus, unbroken, tmp_path):
    moved, out = shutil.copytree(corpus, tmp_path / "moved"), shutil.copytree(unbroken, tmp_path / "run")
    train(moved, out, "training.log_every=5")
    (moved / "train.de").write_bytes((moved / "train.de").read_bytes().replace(b"Hund", b"Hase"))
    with pytest.raises(MnmtError, match=r"the text of .*train\.de"):
        train(moved, out)
    shutil.rmtree(out / "data")
    with pytest.raises(MnmtError, match="another vocabulary"):
        train(moved, out)


def test_a_folder_with_other_files_or_another_writer_is_refused(corpus, tmp_path, unbroken):
    (tmp_path / "thesis.tex").touch()
    with pytest.raises(MnmtError, match="not an empty folder"):
        train(corpus, tmp_path)
    with storage.exclusively(unbroken / "first"), pytest.raises(MnmtError, match="another process"):
        train(corpus, unbroken)


def test_a_stage_waits_for_the_one_it_starts_from(corpus, tmp_path):
    with pytest.raises(MnmtError, match="second starts from first, which has not finished"):
        train(corpus, tmp_path, stages=["second"])


def test_a_refused_command_does_not_disown_the_run_that_is_going_on(corpus, tmp_path, monkeypatch):
    def second_command(self):
        for allow_changes, message in ((False, "holds another run"), (True, "another process")):
            with pytest.raises(MnmtError, match=message):
                train(corpus, tmp_path, "training.learning_rate=0.5", allow_changes=allow_changes)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(loop.StageTrainer, "_train", second_command)
        with pytest.raises(KeyboardInterrupt):
            train(corpus, tmp_path)
    train(corpus, tmp_path)
    assert log(tmp_path / "first")[3]["learning_rate"] == 0.01


def test_tidying_a_finished_run_loses_nothing(corpus, unbroken, tmp_path):
    out = shutil.copytree(unbroken, tmp_path / "run")
    shutil.rmtree(out / "first")
    train(corpus, out)
    assert_same_run(out, unbroken)

    (out / "first" / "last.safetensors").unlink()
    shutil.rmtree(out / "second")
    before = (out / "first" / "weights.safetensors").stat().st_mtime_ns
    train(tmp_path / "no text here", out, "decoding.beam=2")
    assert (out / "first" / "weights.safetensors").stat().st_mtime_ns == before
    assert torch.equal(state(out / "second"), state(unbroken / "second"))
    assert RunFolder(out).recipe().data.folder == corpus
    assert storage.read_json(out / "first" / "model.json", "model")["decoding"]["beam"] == 2
    assert (out / "second" / "weights.safetensors").stat().st_mode == (out / "run.json").stat().st_mode


def test_the_best_is_scored_again_when_the_smoothing_changes(corpus, unbroken, tmp_path):
    out = shutil.copytree(unbroken, tmp_path / "run")
    (out / "first" / "log.jsonl").write_bytes(b"\n\xff{\n")
    train(corpus, out, "training.label_smoothing=0.6", "training.updates=12", allow_changes=True, stages=["first"])
    before, after = (StageFolder(folder / "first").header().progress for folder in (unbroken, out))
    assert after.best_loss > before.best_loss
    assert after.best_update > before.best_update


def test_scoring_the_best_again_leaves_the_last_weights_to_train_on(corpus, unbroken, tmp_path):
    out = shutil.copytree(unbroken, tmp_path / "run")
    shutil.copy(out / "second" / "weights.safetensors", out / "first")  # as if the best were not the last
    train(corpus, out, "training.label_smoothing=0.6", allow_changes=True, stages=["first"])
    assert torch.equal(state(out / "first"), state(unbroken / "first"))


def test_ruined_weights_are_not_saved_and_a_shortened_stage_still_leaves_a_model(corpus, tmp_path):
    rarely = ["training.validate_every=99", "training.save_every=1"]
    with pytest.raises(MnmtError, match="validation loss is nan after update 1"):
        train(corpus, tmp_path, *rarely, "training.learning_rate=1e30")
    assert StageFolder(tmp_path / "first").header().progress.update == 0
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(loop.StageTrainer, "_validate", lambda *_: sys.exit())
        with pytest.raises(SystemExit):
            train(corpus, tmp_path, *rarely, allow_changes=True)
    train(corpus, tmp_path, *rarely, "training.updates=3", allow_changes=True, stages=["first"])
    assert [line["update"] for line in log(tmp_path / "first", "valid")] == [6]
    assert mnmt.Translator.load(tmp_path / "first").languages == ["de", "en", "fr"]


def test_the_wrong_apex_is_named(corpus, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "apex", types.ModuleType("apex"))
    with pytest.raises(MnmtError, match="NVIDIA/apex"):
        train(corpus, tmp_path, "training.optimizer=apex")
