"""Replayed updates, and the checks that make a new card safe. Without a GPU, graphs and Triton are emulated."""

import functools
import weakref
from pathlib import Path

import pytest
import torch

import emulated_graphs
import mnmt
from forked import run_python
from mnmt.decoding import translator
from mnmt.decoding.search import TorchEngine
from mnmt.model import transformer
from mnmt.support import graphs
from mnmt.training import optimizer, startup, update, validation
from mnmt.training.stage_folder import StageFolder
from mnmt_kernels.loss import backends
from oracle import assert_near
from tiny import log, make_recipe, state, train_arguments

pytestmark = pytest.mark.filterwarnings("error::UserWarning:torch.optim")
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
FAULTY = Path(__file__).with_name("faulty.py")
SHORT = ["training.accumulate=2", "training.clip=1", "training.validate_every=6", "training.log_every=3"]


def train(corpus, out, *overrides, **options):
    mnmt.train(make_recipe(corpus, *SHORT, *overrides), out, device=DEVICE, **options)
    return out


def assert_same(out, other, stage="second"):
    if DEVICE == "cpu":
        assert torch.equal(state(out / stage), state(other / stage))
    losses = [[line["loss"] for line in log(each / stage)] for each in (out, other)]
    assert losses[0] == pytest.approx(losses[1], rel=0 if DEVICE == "cpu" else 1e-3, abs=0)


@pytest.fixture(scope="module")
def eager(corpus, tmp_path_factory):
    return train(corpus, tmp_path_factory.mktemp("eager"), 'training.plain=["graphs"]')


@pytest.fixture
def recorder(monkeypatch):
    return emulated_graphs.recorder(monkeypatch, DEVICE)


@pytest.fixture
def replays(recorder, monkeypatch):
    """An entry for each replay."""
    made, capture = [], recorder.capture

    def counted(step):
        replay = capture(step)
        return lambda: made.append(replay())

    monkeypatch.setattr(recorder, "capture", counted)
    return made


def test_replays_equal_eager_updates_and_resume(corpus, tmp_path, eager, replays, capsys):
    train(corpus, tmp_path, "stages.first.updates=4", "stages.first.validate_every=4", stages=["first"])
    (tmp_path / "first" / "log.jsonl").unlink()
    assert_same(train(corpus, tmp_path, allow_changes=True), eager)
    assert len(replays) >= 20  # of 36 steps, beside those of the checks
    assert "warning" not in capsys.readouterr().err


@pytest.mark.parametrize(
    "settings",
    [
        ["training.precision=fp16", 'training.plain=["attention"]', "stages.second.recompute=true"],
        ["training.precision=fp16", "stages.second.stop_gradient=true", "model.norm=post", "model.output_bias=true"],
        ['training.plain=["loss", "add_norm", "attention"]', "training.recompute=true"],
    ],
    ids=str,
)
def test_every_route_replays(corpus, tmp_path, replays, monkeypatch, capsys, settings):
    train(corpus, tmp_path / "replayed", *settings)
    assert len(replays) >= 20
    assert "warning" not in capsys.readouterr().err
    monkeypatch.setattr(graphs, "recorder_for", lambda _: None)
    assert_same(tmp_path / "replayed", train(corpus, tmp_path / "eager", *settings))


def test_overflows_inside_replays_are_skipped_and_made_up_for(corpus, tmp_path, replays, monkeypatch):
    monkeypatch.setattr(optimizer, "_FIRST_SCALE", 2.0**24)
    rarely = train(corpus, tmp_path / "rarely", "training.precision=fp16", stages=["first"])
    assert replays
    assert 1 < log(rarely / "first")[-1]["loss_scale"] < 2**22
    monkeypatch.setattr(graphs, "recorder_for", lambda _: None)
    always = train(corpus, tmp_path / "always", "training.precision=fp16", "training.log_every=1", stages=["first"])
    assert [line["update"] for line in log(always / "first")] == [1, 2, 3, 4, 5, 6]
    headers = [StageFolder(out / "first").header() for out in (rarely, always)]
    assert headers[0].progress.position == headers[1].progress.position
    assert_near(state(rarely / "first"), state(always / "first"), 0 if DEVICE == "cpu" else 1e-2)


def test_two_ranks_replay_and_one_may_give_up(corpus, tmp_path):
    common = [*SHORT, "training.epsilon=1e-3"]
    mnmt.train(make_recipe(corpus, *common, "training.accumulate=4"), tmp_path / "one", device="cpu")
    result = run_python(FAULTY, "graphs", *train_arguments(corpus, tmp_path / "two", *common), ranks=2)
    assert result.returncode == 0, result.stderr
    assert result.stderr.count("planted") == 1
    assert_near(state(tmp_path / "two" / "second"), state(tmp_path / "one" / "second"), 1e-6)


@pytest.mark.parametrize("failing", [1, 3], ids=["at the start", "at a later shape"])
def test_a_failing_capture_is_named_and_loses_nothing(corpus, tmp_path, eager, recorder, monkeypatch, capsys, failing):
    capture, calls = recorder.capture, iter(range(1, 99))

    def reads_on_the_host(step):
        if next(calls) == failing:
            return capture(lambda: (step(), torch.ones((), device=DEVICE).item()))
        return capture(step)

    monkeypatch.setattr(recorder, "capture", reads_on_the_host)
    assert_same(train(corpus, tmp_path), eager)
    said = capsys.readouterr().err
    assert said.count("without CUDA graphs") == 1
    assert "a capture failed" in said

    monkeypatch.setattr(recorder, "capture", None)
    assert 'plain = ["graphs"]' in said
    assert_same(train(corpus, tmp_path / "advised", 'training.plain=["graphs"]'), eager)
    assert "warning" not in capsys.readouterr().err


class Checked(Exception):
    """Ends a stage once its graphs have been checked."""


@pytest.fixture
def keeps_graphs(corpus, tmp_path, recorder, monkeypatch):
    """Whether a stage with these settings passes its check of graphs."""
    start_graphs = startup.start_graphs

    def and_stop(updater, *arguments, **options):
        start_graphs(updater, *arguments, **options)
        raise Checked(updater.graphs.recorder is not None)

    def verdict(*settings):
        with pytest.raises(Checked) as end:
            train(corpus, tmp_path, "stages.first.objective=crossconst", *settings)
        return end.value.args[0]

    monkeypatch.setattr(startup, "start_graphs", and_stop)
    return verdict


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_a_replay_that_sums_in_another_order_passes(keeps_graphs, monkeypatch, precision):
    """Once there are graphs, half of what attention's backward gives is one float32 ulp larger before it is rounded."""
    if precision == "bf16" and DEVICE == "cuda" and torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("this card has no bfloat16")
    attend, accumulate, noise = transformer.attend, update.Updater.accumulate, torch.zeros((), device=DEVICE)

    def noisily(queries, keys_and_values, *arguments, **options):
        wide = queries.float()
        if wide.requires_grad:
            wide.register_hook(lambda gradient: gradient + noise * gradient * (gradient.view(torch.int32) & 1))
        others = None if keys_and_values is None else keys_and_values.float()
        return attend(wide, others, *arguments, **options).to(queries.dtype)

    def with_noise_in_graphs(self, *arguments):
        noise.fill_(0 if self.graphs.recorder is None else 2**-23)
        accumulate(self, *arguments)

    monkeypatch.setattr(transformer, "attend", noisily)
    monkeypatch.setattr(update.Updater, "accumulate", with_noise_in_graphs)
    assert keeps_graphs(
        f"training.precision={precision}", "model.width=64", "model.encoder_layers=3", 'training.plain=["attention"]'
    )


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("frozen", ["tokens", "dropout", "share", "learning rate"])
def test_a_replay_with_a_frozen_value_is_caught(keeps_graphs, monkeypatch, frozen, precision):
    if precision == "bf16" and DEVICE == "cuda" and torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("this card has no bfloat16")
    copy, step, rate = graphs.Graphs._copy, update.Updater._step, optimizer.learning_rate

    def all_but_one_kind(self, destination, source):
        kind = "share" if source.is_floating_point() else "dropout" if source.max() > 2**20 else "tokens"
        return destination if kind == frozen else copy(self, destination, source)

    def with_a_fault(self, nothing):
        with monkeypatch.context() as patch:
            if self.graphs.recorder is not None and frozen == "learning rate":
                patch.setattr(optimizer, "learning_rate", lambda stage, update: rate(stage, torch.ones_like(update)))
            step(self, nothing)

    monkeypatch.setattr(update.Updater, "_step", with_a_fault)
    monkeypatch.setattr(graphs.Graphs, "_copy", all_but_one_kind)
    assert not keeps_graphs(f"training.precision={precision}", f"model.dropout={0.1 * (frozen == 'dropout')}")


def test_a_stage_that_fails_its_check_trains_eagerly(corpus, tmp_path, eager, recorder, monkeypatch, capsys):
    monkeypatch.setattr(graphs.Graphs, "_copy", lambda self, destination, source: destination)
    assert_same(train(corpus, tmp_path), eager)
    assert capsys.readouterr().err.count("a replayed update does not match an eager one") == 2


def test_one_engine_serves_every_validation_with_its_weights(corpus, tmp_path, recorder, monkeypatch, capsys):
    engines = []
    monkeypatch.setattr(
        translator,
        "_make_engine",
        lambda model, _: engines.append(TorchEngine(model.network, torch.float16)) or engines[-1],
    )
    settings = ["training.validation.sentences=2", "training.validate_every=3", "data.max_length=20"]
    replayed = train(corpus, tmp_path / "replayed", *settings, stages=["first"])
    assert len(engines) == 1
    assert "without CUDA graphs" not in capsys.readouterr().err
    monkeypatch.setattr(graphs, "recorder_for", lambda _: None)
    afresh = train(corpus, tmp_path / "afresh", *settings, stages=["first"])
    assert len(engines) > 2
    scores = [[line["chrf"] for line in log(out / "first", "valid")] for out in (replayed, afresh)]
    assert len(set(scores[0])) > 1
    assert DEVICE == "cuda" or scores[0] == scores[1]


def test_graphs_give_their_memory_to_a_new_shape_and_come_back(corpus, tmp_path, eager, recorder, monkeypatch, capsys):
    warm_up, capture, graphs_alive, refusals = recorder.warm_up, recorder.capture, weakref.WeakSet(), []

    def needs_all_the_memory(step):
        if graphs_alive:
            refusals.append(len(graphs_alive))
            raise torch.OutOfMemoryError("planted")
        warm_up(step)

    def holds_memory(step):
        graphs_alive.add(replay := functools.partial(capture(step)))
        return replay

    monkeypatch.setattr(recorder, "warm_up", needs_all_the_memory)
    monkeypatch.setattr(recorder, "capture", holds_memory)
    assert_same(train(corpus, tmp_path, stages=["first"]), eager, "first")
    assert max(refusals) > 1  # so some were captured again, with no warm-up
    assert "warning" not in capsys.readouterr().err


class TestWithTriton:
    """One CrossConST update in float16, which takes every Triton kernel of the trainer."""

    ONE = ("training.precision=fp16", "training.updates=1", "training.accumulate=1", "training.batch_tokens=48")
    SMALL = ("stages.first.objective=crossconst", "model.decoder_layers=1")

    @pytest.fixture(autouse=True)
    def _few_sentences(self, monkeypatch, as_on_a_card):
        losses = validation.validation_losses
        monkeypatch.setattr(validation, "validation_losses", lambda *arguments, **_: losses(*arguments, most_batches=1))

    def first_line(self, corpus, out, *overrides):
        line = log(
            train(corpus, out, *self.ONE, *self.SMALL, "training.warmup=1", *overrides, stages=["first"]) / "first"
        )[0]
        return [line[key] for key in ("loss", "kl", "gradient_norm")]

    def plain(self, corpus, out):
        return pytest.approx(self.first_line(corpus, out, 'training.plain=["loss", "add_norm", "attention"]'), rel=5e-3)

    def test_it_matches_the_plain_path(self, corpus, tmp_path, monkeypatch, capsys):
        chosen, choose = [], startup.checked_backends
        monkeypatch.setattr(startup, "checked_backends", lambda *x: chosen.append(choose(*x)) or chosen[-1])
        assert self.first_line(corpus, tmp_path / "fast") == self.plain(corpus, tmp_path / "plain")
        is_v100 = DEVICE == "cuda" and torch.cuda.get_device_capability() < (8, 0)
        assert chosen == [("triton", "torch" if is_v100 else "triton"), ("torch", "torch")]
        assert backends._passed
        assert "warning" not in capsys.readouterr().err

    def test_each_wrong_kernel_is_named_and_replaced(self, corpus, tmp_path, monkeypatch, capsys):
        from mnmt_kernels.add_norm import gpu as add_norm
        from mnmt_kernels.attention import gpu as attention
        from mnmt_kernels.loss import gpu as launch

        forward, fused = add_norm.forward, launch.fused

        def does_not_compile(*_):
            raise RuntimeError("ptxas fatal")

        monkeypatch.setattr(add_norm, "forward", lambda x, dropout, out: forward(x, dropout._replace(site=0), out))
        monkeypatch.setattr(attention, "backward", does_not_compile)
        monkeypatch.setattr(attention, "suits", lambda *_: True)
        monkeypatch.setattr(launch, "fused", lambda rows, ignore, scale, *rest: fused(rows, ignore, 2 * scale, *rest))
        with pytest.warns(RuntimeWarning, match=r'failed its check .*the loss is off by 1.0e\+00.*plain = \["loss"\]'):
            spoilt = self.first_line(corpus, tmp_path / "spoilt")
        said = capsys.readouterr().err
        assert "add_norm is off by" in said
        assert 'Set plain = ["add_norm"]' in said
        assert 'ptxas fatal). Set plain = ["attention"]' in said
        assert spoilt == self.plain(corpus, tmp_path / "plain")
        assert "warning" not in capsys.readouterr().err
