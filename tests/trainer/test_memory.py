"""What an update keeps in memory, what it leaves behind when there is too little, and the estimate of all that."""

import dataclasses
import gc
import itertools
import json
import re
import shlex
import shutil
import weakref

import numpy as np
import pytest
import torch
from torch.profiler import ProfilerActivity, profile

import emulated_graphs
from mnmt import MnmtError
from mnmt.data import prepared
from mnmt.decoding.search import TorchEngine
from mnmt.model.transformer import Backends, ModelSettings, Transformer
from mnmt.support.world import World
from mnmt.training import backward, capacity, footprint, loop, memory, weights
from mnmt.training.batch import BatchText
from mnmt.training.chosen import Methods, RecipeStage
from mnmt.training.examples import Example
from mnmt.training.footprint import Job, Machine
from mnmt.training.forward import forward
from mnmt.training.shapes import Shape, Shapes
from mnmt.training.update import Updater
from output_layers import peak_memory
from tiny import assert_same_run, train
from tuning import tune

ALONE = World(torch.device("cpu"))
SMALL = ModelSettings(width=16, heads=2, ffn=24, encoder_layers=2, decoder_layers=2, learned_positions=20)
WIDE = ModelSettings(width=128, heads=2, ffn=512, encoder_layers=6, decoder_layers=6)


def peak_of(work):
    """The most bytes that torch has allocated for it at once."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        work()
    return peak_memory(profiler.profiler.kineto_results.events(), outside_products=False)


def updater_of(model=SMALL, dtype=torch.float32, pieces=30, backend="cpu", **keys):
    torch.manual_seed(0)
    stage = RecipeStage(**{"objective": "crossconst", **keys})
    updater = Updater(Transformer(model, pieces, max_length=18), stage, dtype, figures=Methods(stage).figures)
    updater.weights.network.backends = Backends(backend, backend)
    updater.optimizer.loss_scale.restore({"scale": 64.0})
    return updater


def batch_of(updater, pairs=3, seed=0):
    """Each pair has 16 rows on either side, and its tokens recur."""
    rng = np.random.default_rng(seed)
    examples = [Example(3, 4, rng.integers(5, 12, 14), rng.integers(5, 12, 14)) for _ in range(pairs)]
    text = BatchText(examples, Methods(updater.stage).translating, "target")
    return text.batch(text.least_shape(99 if updater.weights.network.backends.attention == "cpu" else 0), 50, rng)


OBJECTIVES = [
    {"objective": "ce"},
    {"objective": "crossconst", "stop_gradient": True},
    {"objective": "kl_softmax"},
    {"objective": "augmented", "alpha": 0.3, "augmented_crossconst": 0.1},
    {"terms": {"agreement": 0.7, "contrastive": 1.0}},
]


@pytest.mark.parametrize("keys", OBJECTIVES, ids=str)
@pytest.mark.parametrize("held", [1, 2**22])
def test_the_sum_is_that_of_autograds_own_gradients(monkeypatch, keys, held):
    monkeypatch.setattr(backward, "_HELD", held)
    model = SMALL.model_copy(update={"output_bias": True})
    updater = updater_of(model, **keys)
    batches = [batch_of(updater, seed=seed) for seed in range(2)]
    updater.accumulate(batches, ALONE)

    plain = updater.weights.shared_network()
    plain.backends = updater.weights.network.backends
    sum(forward(plain, updater.output, batch).loss * batch.share for batch in batches).backward()
    for name, parameter in plain.named_parameters():
        torch.testing.assert_close(updater.weights.named(updater.weights.gradient)[name], parameter.grad)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("keys", [{}, *OBJECTIVES[2:]], ids=str)
def test_a_backward_makes_no_second_copy_of_the_gradient(monkeypatch, dtype, keys):
    monkeypatch.setattr(backward, "_HELD", 2**16)
    updater = updater_of(WIDE, dtype, pieces=20_000, **keys)
    updater.output.options["memory_budget"] = 2**21
    batch = batch_of(updater, pairs=1)
    updater.accumulate([batch], ALONE)
    peak = peak_of(lambda: updater.accumulate([batch], ALONE))
    assert peak < updater.weights.gradient.nbytes / 2 - 2**20  # the table and the layers are each half of it


@pytest.mark.parametrize("keys", [{}, *OBJECTIVES[1:], {"freeze": ["embedding", "encoder"]}], ids=str)
@pytest.mark.parametrize(
    ("dtype", "backend", "model"),
    [
        (torch.float32, "cpu", {"dispos": 2}),
        (torch.float16, "cpu", {"norm": "post", "activation": "gelu"}),
        (torch.bfloat16, "torch", {}),
    ],
    ids=str,
)
def test_recomputing_gives_the_same_bits(keys, dtype, backend, model):
    def gradient(recompute):
        updater = updater_of(SMALL.model_copy(update=model), dtype, backend=backend, recompute=recompute, **keys)
        updater.accumulate([batch_of(updater)], ALONE)
        return updater.weights.gradient

    assert torch.equal(gradient(True), gradient(False))
    assert gradient(True).norm() > 0


def test_recomputing_replays_and_may_begin_in_the_middle_of_a_run(corpus, tmp_path, unbroken, monkeypatch, capsys):
    emulated_graphs.Card().install(monkeypatch)
    train(corpus, tmp_path, stages=["first"])
    train(corpus, tmp_path, "training.recompute=true")
    assert_same_run(tmp_path, unbroken)
    assert "warning" not in capsys.readouterr().err


def failing_in_a_backward(monkeypatch, number):
    """That backward, counted from 1, runs out of memory once a part of its gradient is in the sum."""
    add_gradient, calls = weights.Weights.add_gradient, itertools.count(1)

    def fail(names):
        if any(name.startswith("encoder") for name in names):
            raise torch.OutOfMemoryError("planted")

    monkeypatch.setattr(backward, "_HELD", 1)
    monkeypatch.setattr(
        weights.Weights,
        "add_gradient",
        lambda self, loss, factor, added: add_gradient(self, loss, factor, fail if next(calls) == number else added),
    )


@pytest.mark.parametrize("has_graphs", [False, True])
def test_an_update_that_runs_out_of_memory_half_way_leaves_no_trace(monkeypatch, has_graphs):
    unbroken, broken = updater_of(), updater_of()
    batches = [batch_of(broken, pairs) for pairs in (2, 3)]
    unbroken.update(batches, ALONE)
    if has_graphs:  # they give their memory up, and the update goes on
        broken.graphs.recorder = emulated_graphs.recorder(monkeypatch, "cpu")
        failing_in_a_backward(monkeypatch, 3)  # after the first shape's warm-up and its capture
    else:
        failing_in_a_backward(monkeypatch, 2)
        with pytest.raises(MnmtError, match="out of memory with batch_tokens"):
            broken.update(batches, ALONE)
    broken.update(batches, ALONE)
    assert torch.equal(broken.weights.values, unbroken.weights.values)
    assert broken.read_means(ALONE, 1) == unbroken.read_means(ALONE, 1)


def test_saving_a_checkpoint_takes_no_memory(corpus, tmp_path, monkeypatch):
    save, shares = loop.checkpoint.save, []

    def measured(folder, header, model, updater, *others):
        peak = peak_of(lambda: save(folder, header, model, updater, *others))
        shares.append(peak / updater.weights.values.nbytes)

    monkeypatch.setattr(loop.checkpoint, "save", measured)
    train(corpus, tmp_path, "training.updates=1", stages=["first"])
    assert max(shares) < 0.01


def test_a_stage_gives_its_memory_back_before_the_next_begins(corpus, tmp_path, monkeypatch):
    alive, counts, start = weakref.WeakSet(), [], Updater.__init__

    def counted(self, *arguments):
        counts.append(len(alive))
        start(self, *arguments)
        alive.update([self, self.weights.values.untyped_storage()])

    monkeypatch.setattr(Updater, "__init__", counted)
    monkeypatch.setattr(memory, "_WORTH_COLLECTING", 0)
    gc.disable()
    try:
        train(corpus, tmp_path, "training.updates=1")
        assert [*counts, len(alive)] == [0, 0, 0]
    finally:
        gc.enable()


def test_a_search_can_use_the_trainers_half_precision_weights():
    ours = updater_of(dtype=torch.float16).weights
    engine = TorchEngine(ours.shared_network(), torch.float16)
    engine.reload()
    places = {parameter.untyped_storage().data_ptr() for parameter in engine._network.parameters()}
    assert places == {ours.values.data_ptr(), ours.rounded.data_ptr()}


# The estimate


@pytest.mark.parametrize(
    ("dtype", "keys"),
    [
        (torch.float32, {}),
        (torch.float32, {"recompute": True, "optimizer": "muon"}),
        (torch.bfloat16, {"objective": "ce"}),
        (torch.float32, {"recompute": True, "objective": "kl_softmax"}),
        (torch.float32, {"terms": {"contrastive": 1.0}}),
        (torch.bfloat16, {"freeze": ["embedding", "encoder"]}),
    ],
    ids=str,
)
def test_the_estimate_is_near_what_torch_allocates(monkeypatch, dtype, keys):
    monkeypatch.setattr(backward, "_HELD", 2**16)  # as small beside this model as it is beside a large one
    updater = updater_of(WIDE, dtype, pieces=2000, batch_tokens=512, **keys)
    batch = batch_of(updater, pairs=32)
    work = peak_of(lambda: updater.accumulate([batch], ALONE))
    job = Job(WIDE, 2000, updater.stage, list(batch.objective.passes.values()), dtype)
    estimate = footprint.footprint(job, Machine("cpu", 2**40))
    optimizer = updater.optimizer
    state = [*optimizer.muon.momenta, *itertools.chain(*optimizer.adam.moments.values())]
    assert estimate.optimizer == pytest.approx(sum(each.nbytes for each in state), rel=0.02)
    assert estimate.work == pytest.approx(work, rel=0.15)
    if "freeze" not in keys:
        vectors = (updater.weights.values, updater.weights.gradient, updater.weights.rounded)
        assert estimate.weights == pytest.approx(sum(each.nbytes for each in vectors), rel=0.02)


def test_frozen_parts_need_less_memory():
    machine = Machine("cpu", 300 * 10**6)
    with pytest.raises(MnmtError, match="Or freeze a part"):
        capacity.check_model_fits(ModelSettings(), machine, [])
    capacity.check_model_fits(ModelSettings(), machine, ["encoder"])


@pytest.mark.parametrize(
    ("without", "advice"),
    [
        ({"batch_tokens": 1024}, r"fit with:\n  --set stages.tuned.batch_tokens=1024 --set stages.tuned.accumulate=2$"),
        ({"batch_tokens": 256, "recompute": True}, r"accumulate=8 --set stages.tuned.recompute=true$"),
        ({"batch_tokens": 256, "recompute": True, "freeze": ["embedding"]}, r"freeze='\[\"embedding\"\]'"),
    ],
    ids=["smaller batches", "recomputing", "freezing"],
)
def test_a_stage_that_cannot_fit_is_told_a_way_out(corpus, unbroken, tmp_path, monkeypatch, without, advice):
    check = capacity.check_stage_fits

    def with_just_enough_for_that(job, machine, *others, **options):
        enough = footprint.footprint(dataclasses.replace(job, stage=job.stage.model_copy(update=without)), machine)
        check(job, machine._replace(memory=enough.total), *others, **options)

    monkeypatch.setattr(capacity, "check_stage_fits", with_just_enough_for_that)
    monkeypatch.setattr(capacity, "_DOUBT", 0)
    settings = ["training.batch_tokens=2048", "training.updates=1"]
    with pytest.raises(MnmtError, match=rf"(?s)tuned needs about 0.4 GiB in each process.*{advice}") as refusal:
        tune(unbroken / "first", corpus, tmp_path, *settings)
    assert not (tmp_path / "tuned").exists()
    advised = shlex.split(str(refusal.value).splitlines()[-1])[1::2]
    assert (tune(unbroken / "first", corpus, tmp_path, *settings, *advised) / "model.json").exists()


def test_a_stage_that_is_only_just_too_large_is_warned_of_and_trains(corpus, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(capacity, "machine_of", lambda _: Machine("cpu", 390 * 2**20))
    assert (tune(None, corpus, tmp_path, "training.updates=1") / "model.json").exists()
    assert "warning: stages.tuned needs about 0.4 GiB" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("layers", "ffn", "gib", "longest", "expected"),
    [
        (12, 4096, 11, 100, ["--trim", "freeze", "2 cards"]),
        (24, 8192, 15.77, 100, ["2 cards.*freeze", "--trim.*4 cards", "16 cards"]),
        (12, 4096, 12.5, 1024, ["max_length=254", "--trim", "freeze", "2 cards"]),
    ],
)
def test_every_way_out_for_nllb_on_a_card_fits_and_keeps_the_updates_size(layers, ffn, gib, longest, expected):
    model = ModelSettings(width=1024, heads=16, ffn=ffn, encoder_layers=layers, decoder_layers=layers)
    job = Job(
        model, 256_206, RecipeStage(), Methods(RecipeStage()).passes, torch.float16, longest=longest, translates=True
    )
    card = Machine("cuda", int(gib * 2**30))
    with pytest.raises(MnmtError, match=r"(?s)any one of these.*--allow-changes") as refusal:
        capacity.check_stage_fits(job, card, capacity.Choices("stages.tuned", ["embedding", "encoder"], True, True))
    ways = str(refusal.value).splitlines()[1:-1]
    for way, pattern in zip(ways, expected, strict=True):
        assert re.search(pattern, way)
        keys = re.findall(r"stages\.tuned\.(\w+)=('.*'|\S+)", way)
        stage = RecipeStage(**{key: json.loads(value.strip("'")) for key, value in keys})
        pieces = number_in(way, r"([\d,]+) pieces", job.pieces)
        cards = number_in(way, r"(\d+) cards", 1)
        advised = dataclasses.replace(
            job, stage=stage, pieces=pieces, longest=number_in(way, r"max_length=(\d+)", longest - 2) + 2
        )
        assert footprint.footprint(advised, card._replace(ranks=cards)).total <= card.memory
        assert stage.batch_tokens * stage.accumulate * cards == job.stage.batch_tokens


def number_in(text, pattern, otherwise):
    found = re.search(pattern, text)
    return int(found[1].replace(",", "")) if found else otherwise


def test_a_sentence_that_is_longer_than_a_batch_decides_the_estimate(corpus, tmp_path, monkeypatch):
    jobs = []
    monkeypatch.setattr(capacity, "check_stage_fits", lambda job, *_, **__: jobs.append(job))
    monkeypatch.setattr(prepared, "_BLOCK", 7)
    tune(None, corpus, tmp_path, "training.updates=1", "training.batch_tokens=4")
    streams = prepared.PreparedData(tmp_path / "data").streams("train")
    longest = max(len(side) for each in streams for index in range(len(each)) for side in each.pair(index)) + 2
    (job,) = jobs
    assert job.longest == longest

    def work(batch_tokens):
        stage = job.stage.model_copy(update={"batch_tokens": batch_tokens})
        return footprint.footprint(dataclasses.replace(job, stage=stage, translates=False), Machine("cpu", 2**40)).work

    assert work(longest) <= work(4) < work(2 * longest)


def test_a_lone_sentence_is_not_padded_to_many():
    lone = Shape(sources=(550,), targets=(550,), sentences=2, length=550)
    assert Shapes([lone], batch_tokens=256).fit(lone) == Shape((552,), (552,), sentences=2, length=552)


def test_a_finished_stage_needs_no_room_for_its_optimizer(corpus, tmp_path, unbroken, monkeypatch, capsys):
    run = shutil.copytree(unbroken, tmp_path / "run")
    monkeypatch.setattr(loop, "Updater", None)
    train(corpus, run, "training.recompute=true")
    assert capsys.readouterr().err.count("finished at update") == 2
    assert_same_run(run, unbroken)
