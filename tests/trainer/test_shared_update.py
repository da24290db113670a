"""The ranks share the optimizer's state, and send each bucket of the gradient as soon as it is complete."""

import contextlib
import itertools
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import emulated_graphs
from forked import run_python
from mnmt.model.transformer import ModelSettings, Transformer
from mnmt.support.world import World
from mnmt.training import backward, shares, weights
from mnmt.training.batch import BatchText
from mnmt.training.chosen import Methods, RecipeStage
from mnmt.training.examples import Example
from mnmt.training.stage_folder import StageFolder
from mnmt.training.update import Updater
from oracle import assert_near
from tiny import state, train, train_arguments

FAULTY = Path(__file__).with_name("faulty.py")
CPU = torch.device("cpu")
STEADY = ["training.epsilon=1e-3", "training.validate_every=6"]  # a large ε keeps Adam from magnifying rounding


def network_of(width=8, ffn=24, layers=3):
    model = ModelSettings(width=width, heads=1, ffn=ffn, encoder_layers=layers, decoder_layers=layers)
    return Transformer(model, vocab_size=30, max_length=10)


@settings(max_examples=25)
@given(
    ranks=st.integers(1, 9),
    width=st.sampled_from([2, 6, 16]),
    bucket=st.sampled_from([1, 500, 2**23]),
    stacked=st.booleans(),
    frozen=st.sampled_from([[], ["encoder"], ["encoder", "decoder"]]),
)
def test_each_weight_has_one_owner_and_a_matrix_is_never_cut(ranks, width, bucket, stacked, frozen):
    ours = weights.Weights(network_of(width), torch.bfloat16, frozen, stacked)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(shares, "_BUCKET", bucket)
        buckets = shares.buckets(ours, ranks)
    owners = torch.zeros_like(ours.values)
    for each in buckets:
        assert (each.matrix is not None) == (each.span.start < ours.stacked_size)
        for rank in each.owners:
            part = owners[each.part(rank)].add_(1)
            assert len(part) % np.prod(each.matrix or 1) == 0
    assert owners.unique().tolist() == [1]


@pytest.mark.parametrize("optimizer", ["torch", "muon"])
def test_each_of_two_ranks_has_half_of_the_state(optimizer):
    def size(world):
        ours = Updater(network_of(32, 64), RecipeStage(optimizer=optimizer), torch.float32, world=world).optimizer
        return sum(each.numel() for each in [*ours.muon.momenta, *itertools.chain(*ours.adam.moments.values())])

    assert size(World(CPU, 0, 2)) == size(World(CPU, 1, 2)) == size(World(CPU)) / 2


@pytest.mark.parametrize(("fault", "optimizer"), [("nothing", "muon"), ("as_nccl", "torch")])
def test_a_checkpoint_resumes_on_any_number_of_ranks(corpus, tmp_path, fault, optimizer):
    common = [*STEADY, f"training.optimizer={optimizer}"]
    train(corpus, tmp_path / "one", *common, "training.accumulate=6", stages=["first"])
    for ranks, updates in [(3, 2), (2, 4)]:
        own = [f"training.accumulate={6 // ranks}", f"stages.first.updates={updates}"]
        arguments = train_arguments(corpus, tmp_path / "many", *common, *own)
        result = run_python(FAULTY, fault, *arguments, "--stage=first", "--allow-changes", ranks=ranks)
        assert result.returncode == 0, result.stderr
    train(corpus, tmp_path / "many", *common, "training.accumulate=6", stages=["first"], allow_changes=True)
    assert_near(state(tmp_path / "many" / "first"), state(tmp_path / "one" / "first"), 1e-6)


@pytest.mark.parametrize(
    ("fault", "message"),
    [("memory_in_a_backward", "rank 1: out of memory"), ("disk", "No space left"), ("kill_rank_1", "lost another")],
)
def test_a_rank_that_fails_in_the_middle_of_an_exchange_stops_all(corpus, tmp_path, fault, message):
    result = run_python(FAULTY, fault, *train_arguments(corpus, tmp_path / "run"), ranks=2)
    assert result.returncode != 0
    assert message in result.stderr
    assert "Traceback" not in result.stderr
    assert StageFolder(tmp_path / "run" / "first").header().progress.update == 2


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("keys", [{"optimizer": "muon"}, {"objective": "kl_softmax", "recompute": True}], ids=str)
@pytest.mark.parametrize("has_graphs", [False, True])
def test_a_bucket_leaves_during_the_backward_and_only_once_it_is_complete(monkeypatch, dtype, keys, has_graphs):
    monkeypatch.setattr(shares, "_BUCKET", 256)
    monkeypatch.setattr(backward, "_HELD", 1)
    stage = RecipeStage(**keys)
    updater = Updater(network_of(16), stage, dtype, world=World(CPU, 0, 2))
    gradient = updater.weights.gradient
    text = BatchText([Example(3, 4, [5, 6], [7, 8, 9])], Methods(stage).translating, "target")
    batch = text.batch(text.least_shape(99), normalizer=4, dropout=np.random.default_rng(0))

    moments = {}  # for each bucket, the whole gradient as it leaves

    def note(bucket):
        moments[bucket] = gradient.clone()

    if has_graphs:
        updater.graphs.recorder = emulated_graphs.recorder(monkeypatch, "cpu")
        monkeypatch.setattr(updater.exchange, "mark", note)  # a replay renews the clones
        monkeypatch.setattr(updater.exchange, "at_the_marks", lambda _: None)
    else:
        monkeypatch.setattr(updater.exchange, "summing", lambda _: contextlib.nullcontext(note))
    updater.accumulate([batch, batch], World(CPU))

    assert list(moments) == updater.exchange.buckets
    assert all(torch.equal(then[bucket.whole], gradient[bucket.whole]) for bucket, then in moments.items())
    early = sum(len(bucket.span) for bucket, then in moments.items() if not torch.equal(then, gradient))
    assert early > 0.75 * len(gradient)
