"""A run is never taken for what it is not: after lost files, other text, a second command, a signal or a full disk."""

import concurrent.futures
import contextlib
import errno
import itertools
import shutil
import signal
import sys
import time
from pathlib import Path
from unittest import mock

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.summary.writer.record_writer import RecordWriter

import mnmt
from forked import run_python
from mnmt import MnmtError
from mnmt.cli import main as cli
from mnmt.data.prepared import PreparedData
from mnmt.model.folder import Model
from mnmt.support import storage
from mnmt.support.world import World
from mnmt.training import loop, run, update
from mnmt.training.folder import RunFolder
from mnmt.training.progress import Progress
from mnmt.training.stage import Stage
from mnmt.training.stage_folder import StageFolder
from mnmt.training.stopping import StopSignals
from tiny import assert_same_run, log, make_recipe, state, train, train_arguments

FAULTY = Path(__file__).with_name("faulty.py")
ALONE = World(torch.device("cpu"))


@pytest.fixture(autouse=True)
def _ctrl_c_as_in_a_terminal():
    """A shell starts its background jobs with SIGINT ignored, and mnmt leaves an ignored signal alone."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@contextlib.contextmanager
def before_call(number, owner, name, act):
    """Within the block, `act()` comes just before that call of the function, counted from 1."""
    function = getattr(owner, name)
    calls = itertools.count(1)

    def wrapped(*arguments, **options):
        if next(calls) == number:
            act()
        return function(*arguments, **options)

    with mock.patch.object(owner, name, wrapped):
        yield


def killed_at(number, corpus, out, *overrides, **options):
    """Trains up to that update of this call, and saves nothing on its way out."""
    with before_call(number, update.Updater, "update", sys.exit), pytest.raises(SystemExit):
        train(corpus, out, *overrides, **options)


def run_out_of_memory():
    torch.empty(2**60, dtype=torch.uint8)


def saved_update(stage):
    return StageFolder(stage).header().progress.update


def said(capsys):
    return " ".join(capsys.readouterr().err.split())


@pytest.fixture(scope="module")
def half_done(corpus, tmp_path_factory):
    """The first stage has a checkpoint and a model from update 2, and has logged update 3."""
    out = tmp_path_factory.mktemp("half_done")
    killed_at(4, corpus, out)
    return out


@pytest.fixture
def copy(tmp_path):
    return lambda folder: shutil.copytree(folder, tmp_path / folder.name)


# Lost files


def test_an_unfinished_stage_that_lost_its_checkpoint_does_not_count_as_done(corpus, half_done, unbroken, copy):
    out = copy(half_done)
    path = out / "first" / "last.safetensors"
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(MnmtError, match=r"last\.safetensors is damaged.*remove the file"):
        train(corpus, out)
    path.unlink()
    with pytest.raises(MnmtError, match=r"first has not finished, and its checkpoint is gone.*remove \S+first\."):
        train(corpus, out)
    with pytest.raises(MnmtError, match="second starts from first, which has not finished"):
        train(corpus, out, stages=["second"])
    shutil.rmtree(out / "first")
    train(corpus, out)
    assert_same_run(out, unbroken)


def test_the_user_can_accept_an_unfinished_stages_model(corpus, half_done, copy, capsys):
    out = copy(half_done)
    (out / "first" / "last.safetensors").unlink()
    with pytest.raises(MnmtError, match=r"as its result, remove \S+UNFINISHED"):
        train(corpus, out)
    (out / "first" / "UNFINISHED").unlink()  # which leaves it as a release without that mark would have
    train(corpus, out)
    assert "warning: the log of stage first ends at update 3 of 6" in said(capsys)
    assert (out / "first/weights.safetensors").read_bytes() == (half_done / "first/weights.safetensors").read_bytes()
    assert StageFolder(out / "second").has_finished()


def test_a_finished_stage_that_trains_on_is_unfinished_again(corpus, unbroken, copy):
    out = copy(unbroken)
    killed_at(1, corpus, out, "stages.first.updates=9", allow_changes=True)
    (out / "first" / "last.safetensors").unlink()
    assert not StageFolder(out / "first").has_finished()


@pytest.mark.parametrize("name", ["weights.safetensors", "vocabulary.model"])
def test_a_stage_that_lost_its_best_model_says_so(corpus, half_done, copy, name):
    out = copy(half_done)
    (out / "first" / name).unlink()
    with pytest.raises(MnmtError, match=f"first has lost its best model: there is no .*{name}"):
        train(corpus, out)


def test_a_stage_whose_start_has_changed_since_is_warned_of(corpus, unbroken, copy, capsys):
    out = copy(unbroken)
    train(corpus, out)
    assert "warning" not in said(capsys)
    for _ in range(2):  # it is said at every run, and not just the first
        train(corpus, out, "stages.first.updates=8", "training.save_every=3", allow_changes=True)
        assert "second started from an earlier model of first" in said(capsys)


def test_a_restart_before_the_first_checkpoint_logs_the_first_weights_once(corpus, tmp_path):
    for _ in range(2):
        killed_at(1, corpus, tmp_path, "training.validation.at_start=true")
    assert [line["update"] for line in log(tmp_path / "first", "valid")] == [0]


def test_a_snapshot_from_before_a_restart_does_not_push_out_the_new_one(unbroken, tmp_path):
    folder = StageFolder(tmp_path)
    for number in (2, 4, 6):
        folder.latest.of(number).mkdir(parents=True)
    folder.save_models(Model.load(unbroken / "first"), Stage(), Progress(update=4))
    assert folder.latest.updates() == [4, 6]


# Other text


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("train.de", lambda text: text.replace("Hund", "Hase")),  # as many pieces as before, but others
        ("valid.de", str.lower),  # the same vocabulary
    ],
)
def test_a_checkpoint_without_a_model_does_not_resume_on_other_data(corpus, tmp_path, copy, name, change):
    text = copy(corpus)
    out = tmp_path / "run"
    killed_at(1, text, out)
    shutil.rmtree(out / "data")
    (text / name).write_text(change((text / name).read_text()))
    with pytest.raises(MnmtError, match=r"other text, or with another vocabulary.*put the old text back"):
        train(text, out)
    shutil.rmtree(out / "data")
    mnmt.prepare(make_recipe(corpus), out)


def test_the_text_may_change_until_a_stage_has_begun_and_not_after_it_has_finished(corpus, unbroken, copy):
    text = copy(corpus)
    out = copy(unbroken)
    shutil.rmtree(out / "data")
    for name in ("first", "second"):
        (out / name / "last.safetensors").unlink()
    (text / "valid.de").write_text((text / "valid.de").read_text().lower())
    with pytest.raises(MnmtError, match="other text"):
        train(text, out)
    for name in ("first", "second"):
        shutil.rmtree(out / name)
    mnmt.prepare(make_recipe(text), out)


def test_the_same_files_cleaned_otherwise_are_other_data(unbroken):
    """data.clean.overlap leaves out what the test sets hold, and those may change."""
    data = PreparedData(unbroken / "data")
    RunFolder(unbroken).check_data(data)
    shards = data.manifest.shards
    shards[0] = shards[0].model_copy(update={"pairs": shards[0].pairs - 1})
    with pytest.raises(MnmtError, match="other text"):
        RunFolder(unbroken).check_data(data)


# A second command


def test_a_second_command_cannot_take_a_run_that_has_yet_to_save(corpus, tmp_path):
    def second_command():
        with pytest.raises(MnmtError, match=r"holds another run.*seed: 1 → 2"):
            train(corpus, tmp_path, "seed=2")
        assert RunFolder(tmp_path).recipe().seed == 1
        sys.exit()

    with before_call(1, loop.StageTrainer, "run", second_command), pytest.raises(SystemExit):
        train(corpus, tmp_path)


def test_a_command_that_lost_the_run_to_another_does_not_train_in_it(corpus, tmp_path):
    def second_command():
        mnmt.prepare(make_recipe(corpus, "seed=2"), tmp_path)

    record = run._record

    def and_then_lose_it(*arguments):
        record(*arguments)
        with mock.patch.object(run, "_record", record):
            second_command()

    with mock.patch.object(run, "_record", and_then_lose_it), pytest.raises(MnmtError, match="seed: 2 → 1"):
        train(corpus, tmp_path)
    assert not RunFolder(tmp_path).has_begun()


def test_no_output_replaces_a_file_that_a_run_needs(unbroken, tmp_path):
    needed = [path for folder in (".", "data", "first") for path in (unbroken / folder).glob("[!.]*.*")]
    assert unbroken / "first" / "last.safetensors" in needed
    (tmp_path / "link").symlink_to(unbroken / "first" / "last.safetensors")
    for path in [*needed, tmp_path / "link"]:
        with pytest.raises(MnmtError, match="part of a run or a model"):
            storage.check_output_file(path)
    (tmp_path / "log.jsonl").touch()
    storage.check_output_file(tmp_path / "log.jsonl")
    storage.check_output_file(unbroken / "first" / "scores.json")


# Signals


@pytest.mark.parametrize(("number", "effect"), [(signal.SIGTERM, SystemExit), (signal.SIGINT, KeyboardInterrupt)])
def test_a_signal_saves_and_the_run_ends_with_the_same_bits(corpus, tmp_path, unbroken, capsys, number, effect):
    rarely = ["training.save_every=99", "training.log_every=99"]
    with before_call(3, update, "forward", lambda: signal.raise_signal(number)), pytest.raises(effect) as raised:
        train(corpus, tmp_path, *rarely, stages=["first"])
    assert effect is KeyboardInterrupt or raised.value.code == 143
    assert "The same command resumes from update 3." in said(capsys)
    train(corpus, tmp_path, *rarely, stages=["first"])
    assert torch.equal(state(tmp_path / "first"), state(unbroken / "first"))
    assert log(tmp_path / "first", "valid") == log(unbroken / "first", "valid")


def test_sigterm_to_one_rank_saves_and_stops_all(corpus, tmp_path):
    result = run_python(FAULTY, "sigterm", *train_arguments(corpus, tmp_path / "run"), ranks=2)
    assert "The same command resumes from update 3." in result.stderr
    assert result.returncode == 143
    assert "Traceback" not in result.stderr
    assert saved_update(tmp_path / "run" / "first") == 3


@pytest.fixture
def _own_sigterm_handler():
    before = signal.getsignal(signal.SIGTERM)
    yield
    signal.signal(signal.SIGTERM, before)


@pytest.mark.usefixtures("_own_sigterm_handler")
def test_a_programs_own_handler_is_called_late_and_put_back():
    events = []

    def handler(*_):
        events.append("handled")

    def work():
        with StopSignals(ALONE):
            signal.raise_signal(signal.SIGTERM)
            events.append("saved")

    signal.signal(signal.SIGTERM, handler)
    with pytest.raises(SystemExit):
        work()
    assert events == ["saved", "handled"]
    assert signal.getsignal(signal.SIGTERM) is handler


def test_a_second_ctrl_c_does_not_wait():
    with contextlib.suppress(KeyboardInterrupt), StopSignals(ALONE):
        for _ in range(2):
            signal.raise_signal(signal.SIGINT)
        pytest.fail("the second was held back too")


def test_a_thread_can_train_though_it_cannot_catch_signals(corpus, half_done, copy):
    out = copy(half_done)
    with concurrent.futures.ThreadPoolExecutor() as pool:
        pool.submit(train, corpus, out, stages=["first"]).result()
    assert saved_update(out / "first") == 6


@pytest.mark.usefixtures("_own_sigterm_handler")
@pytest.mark.parametrize(
    ("mishap", "status", "message"),
    [
        (lambda: signal.raise_signal(signal.SIGTERM), 143, ""),
        (lambda: signal.raise_signal(signal.SIGINT), 130, ""),
        (run_out_of_memory, 1, "error: out of memory"),
    ],
)
def test_any_command_stops_cleanly(unbroken, tmp_path, monkeypatch, capsys, mishap, status, message):
    monkeypatch.setattr(sys, "argv", ["mnmt", "average", str(unbroken / "first"), "--out", str(tmp_path / "mean")])
    monkeypatch.setenv("HF_HUB_DISABLE_PROGRESS_BARS", "1")  # which `main` would leave set
    with before_call(1, Model, "save_card", mishap), pytest.raises(SystemExit) as raised:
        cli.main()
    assert raised.value.code == status
    assert said(capsys).partition(".")[0] == message
    assert not list(tmp_path.iterdir())


# Too little disk or memory


@pytest.mark.parametrize("name", ["log.jsonl", "tensorboard"])
@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")  # TensorBoard writes in a thread
def test_a_disk_that_others_fill_is_named_at_the_next_log_line(corpus, half_done, unbroken, copy, name):
    out = copy(half_done)
    open_file = Path.open
    appends = itertools.count(1)

    def open_on_a_full_disk(path, mode="r", *arguments, **options):
        if path.match(name) and "a" in mode and next(appends) == 4:
            with open_file(path, "ab") as file:
                file.write(b'{"split": "tr')
            raise OSError(errno.ENOSPC, "No space left on device")
        return open_file(path, mode, *arguments, **options)

    def write_an_event(writer, data):
        if name == "tensorboard" and next(appends) == 20:
            raise OSError(errno.ENOSPC, "No space left on device")
        write(writer, data)

    write = RecordWriter.write
    with (
        mock.patch.object(Path, "open", open_on_a_full_disk),
        mock.patch.object(RecordWriter, "write", write_an_event),
        pytest.raises(MnmtError, match=f"could not write .*{name}.*No space left.*intact"),
    ):
        train(corpus, out)
    time.sleep(1)  # TensorBoard orders files by name: by the second, and then by a count in which 10 comes before 9
    train(corpus, out)
    assert_same_run(out, unbroken)
    events = EventAccumulator(str(out / "first" / "tensorboard")).Reload()
    assert [event.step for event in events.Scalars("train/loss")] == [1, 2, 3, 4, 5, 6]


@pytest.mark.parametrize("key", ["width=1000000", "ffn=1000000000000", "decoder_layers=1000000000"])
def test_a_model_that_cannot_fit_is_refused_before_any_work(corpus, tmp_path, key):
    with pytest.raises(MnmtError, match=r"takes over [\d,.]+ GiB, and the cpu device has .*Lower model\.width"):
        train(corpus, tmp_path, f"model.{key}")
    assert not list(tmp_path.iterdir())


def test_a_model_that_fails_to_be_built_gets_advice(corpus, half_done, copy):
    message = r"out of memory for the model.*Lower model\.width"
    with before_call(1, Model, "new", run_out_of_memory), pytest.raises(MnmtError, match=message):
        train(corpus, copy(half_done))


@pytest.mark.parametrize(("dropout", "warns"), [(0, True), (0.1, False)])
def test_r_drop_without_dropout_is_warned_of_at_the_start(corpus, tmp_path, capsys, dropout, warns):
    killed_at(1, corpus, tmp_path, f"model.dropout={dropout}", "stages.second.objective=rdrop")
    assert ("twice as much for a KL of 0" in said(capsys)) == warns
