"""What an update asks of the device, the optimizer against torch's own, and the shapes of batches."""

import copy

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import mnmt
from counting import HostReads, Operators
from mnmt.model.transformer import Backends, ModelSettings, Transformer
from mnmt.support.world import World
from mnmt.training import adam, loop, optimizer
from mnmt.training.batch import BatchText
from mnmt.training.chosen import Methods
from mnmt.training.examples import Example
from mnmt.training.shapes import PLANNED, Shape, Shapes
from mnmt.training.stage import Stage
from mnmt.training.update import Updater
from oracle import assert_near
from tiny import make_recipe, state

ALONE = World(torch.device("cpu"))


def network_of(**settings):
    return Transformer(ModelSettings(width=16, heads=2, ffn=16, **settings), vocab_size=30, max_length=10)


def count_calls(stage, micro_batches=1):
    """With Transformer-base's layers. The widths change no call."""
    updater = Updater(network_of(norm="post"), stage, torch.float16)
    updater.weights.network.backends = Backends("cpu", "cpu")  # the same operators as with Triton
    passes = BatchText([Example(3, 4, [5, 6], [7, 8, 9])], Methods(stage).translating, "target")
    batch = passes.batch(passes.least_shape(99), normalizer=4, dropout=np.random.default_rng(0))
    with Operators() as operators:
        updater.update([batch] * micro_batches, ALONE)
    return operators.calls


def test_few_operators_and_one_cast_of_the_weights():
    stage = Stage(objective="crossconst", clip=1)
    once, twice = count_calls(stage), count_calls(stage, micro_batches=2)
    assert once.total() <= 500
    assert once["_to_copy"] <= 10
    assert twice["copy_"] == once["copy_"]  # the cast is one of these
    assert not {"_local_scalar_dense", "nonzero"} & set(once)


def test_with_stop_gradient_the_copy_has_no_backward(monkeypatch):
    from mnmt_kernels.attention import cpu

    rows, backward = [], cpu.backward
    monkeypatch.setattr(cpu, "backward", lambda problem, *x: rows.append(len(problem.parts.q)) or backward(problem, *x))
    count_calls(Stage(objective="crossconst", stop_gradient=True))
    assert rows == [4] * 18  # the translation's four tokens, on either side


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_the_host_reads_only_for_a_log_line(corpus, tmp_path, monkeypatch, precision):
    monkeypatch.setattr(optimizer, "_FIRST_SCALE", 2.0**8)
    before_each, update = [], Updater.update
    with HostReads() as reads:
        monkeypatch.setattr(Updater, "update", lambda *x: before_each.append(reads.count) or update(*x))
        rarely = ["training.log_every=3", "training.validate_every=6", "training.save_every=6", "training.clip=1"]
        mnmt.train(make_recipe(corpus, *rarely, f"training.precision={precision}"), tmp_path, device="cpu")
    assert (np.diff(before_each[6:]) > 0).tolist() == [False, False, True, False, False]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_the_optimizer_is_torchs_adamw_with_clipping_and_a_grad_scaler(monkeypatch, dtype):
    monkeypatch.setattr(optimizer, "_GROWTH_INTERVAL", 3)
    stage = Stage(learning_rate=0.1, warmup=2, schedule="inverse_sqrt", clip=50, weight_decay=0.1)
    network = network_of(encoder_layers=1, decoder_layers=1)
    twin = copy.deepcopy(network)
    ours = Updater(network, stage, dtype)
    theirs = torch.optim.AdamW(twin.parameters(), betas=stage.betas, eps=stage.epsilon, weight_decay=0.1)
    scales, update = [], 0
    for size in [0.1, 2, 1, torch.inf, 0.5, 3] if dtype == torch.float16 else [0.1, 2, 0.5]:
        gradients = ours.weights.named(ours.weights.gradient)
        for name, parameter in twin.named_parameters():
            parameter.grad = size * torch.randn_like(parameter)
            gradients[name].copy_(parameter.grad * ours.optimizer.loss_scale.value)
        ours.step(ALONE)
        assert ours.optimizer.read().updates == update + (size < torch.inf)
        scales.append(ours.optimizer.read().loss_scale)
        if size < torch.inf:
            update += 1
            norm = torch.nn.utils.clip_grad_norm_(twin.parameters(), 50)
            theirs.param_groups[0]["lr"] = 0.1 * min(update / 2, (2 / update) ** 0.5)
            theirs.step()
            assert ours.optimizer.read().gradient_norm == pytest.approx(norm.item(), rel=1e-6)
    assert scales == ([2**16, 2**16, 2**17, 2**16, 2**16, 2**16] if dtype == torch.float16 else [1, 1, 1])
    assert_near(*(torch.nn.utils.parameters_to_vector(each.parameters()) for each in (network, twin)), 1e-6)
    assert torch.equal(ours.weights.output_weight, network.embedding.weight.to(dtype))


def test_apex_gets_the_same_steps(corpus, tmp_path, monkeypatch):
    """With a stand-in that keeps its step in the group and its moments in the state, as apex's FusedAdam does."""

    class StandIn(torch.optim.AdamW):
        def step(self):
            (group,) = self.param_groups
            for part in group["params"]:
                self.state[part]["step"] = torch.tensor(float(group["step"]))
            super().step()

    monkeypatch.setattr(adam, "_fused_adam", lambda weights, settings: StandIn(weights, **settings))
    for name in ("torch", "apex"):
        recipe = make_recipe(corpus, f"training.optimizer={name}", "training.clip=0.1", "training.epsilon=1e-3")
        mnmt.train(recipe, tmp_path / name, device="cpu", stages=["first"])
    assert_near(state(tmp_path / "apex" / "first"), state(tmp_path / "torch" / "first"), 1e-6)


def test_a_stage_keeps_to_a_few_shapes(corpus, tmp_path, monkeypatch):
    batches = []

    def draw(self):
        feed = self.feed()
        batches.extend(batch for _ in range(200) for batch in feed.next_update())
        raise SystemExit

    monkeypatch.setattr(loop.StageTrainer, "_train", draw)
    with pytest.raises(SystemExit):
        mnmt.train(make_recipe(corpus), tmp_path, device="cpu")
    assert len({batch.shape for batch in batches}) <= PLANNED + 1
    filler = np.concatenate([batch.joint_passes[0].previous.sentences.owners.numpy() < 0 for batch in batches])
    with_one_shape = 1 - (~filler).sum() / (len(batches) * 400)
    assert 0 < filler.mean() < with_one_shape / 2


SIZE = st.integers(2, 5000)
SHAPES = st.builds(
    lambda source, target, padding: Shape((source,), (target,), *padding),
    SIZE,
    SIZE,
    st.just((0, 0)) | st.tuples(st.integers(2, 900), st.integers(2, 600)),
)


@given(sample=st.lists(SHAPES, max_size=20), batch=SHAPES, batch_tokens=st.integers(1, 4096))
def test_every_batch_has_a_shape_that_holds_it(sample, batch, batch_tokens):
    shape = Shapes(sample, batch_tokens).fit(batch)
    assert all(room >= need for room, need in zip(shape.sizes, batch.sizes, strict=True))
    assert (shape.length > 0) == (batch.length > 0)
