"""Starting from a trained model: update 0, the defaults that stay, epochs, the constant schedule and freezing."""

import dataclasses
import itertools

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import emulated_graphs
import mnmt
from counting import Operators
from mnmt import MnmtError
from mnmt.model.folder import Model, read_card
from mnmt.model.transformer import Backends, ModelSettings, Transformer
from mnmt.support.world import World
from mnmt.training import run
from mnmt.training.batch import BatchText
from mnmt.training.chosen import Methods
from mnmt.training.examples import Example
from mnmt.training.feed import Feed
from mnmt.training.folder import RunFolder
from mnmt.training.forward import forward
from mnmt.training.recipe_file import parse_recipe
from mnmt.training.stage import Stage
from mnmt.training.stage_folder import StageFolder
from mnmt.training.update import Updater
from mnmt.training.weights import _part_of as part_of
from tiny import log, state
from tuning import TUNE, interrupted, tune, tuning_recipe, weights

PARTS = ["embedding", "encoder", "decoder"]
CHOICES = [list(parts) for count in (1, 2) for parts in itertools.combinations(PARTS, count)]
HARMFUL = "training.learning_rate=0.5"


@pytest.fixture
def start(trained):
    return trained / "first"


def test_a_stage_that_only_does_harm_keeps_its_start(start, corpus, tmp_path, capsys):
    stage = tune(start, corpus, tmp_path / "new", HARMFUL)
    first, *later = log(stage, "valid")
    assert first["update"] == 0
    assert first["loss"] < min(line["loss"] for line in later)
    assert (stage / "weights.safetensors").read_bytes() == (start / "weights.safetensors").read_bytes()
    assert [path.name for path in (stage / "snapshots").iterdir()] == ["00000004"]
    messages = capsys.readouterr().err
    assert "no update of stage tuned improved the validation loss" in messages

    unguarded = tune(start, corpus, tmp_path / "unguarded", HARMFUL, "training.validation.keep_start=false")
    assert StageFolder(unguarded).header().progress.best_update > 0
    assert torch.equal(state(unguarded), state(stage))


def test_update_0_counts_once_in_a_resumed_run(start, corpus, tmp_path, monkeypatch):
    settings = [HARMFUL, "training.patience=2", "training.updates=20", "training.keep_best=2"]
    with interrupted(monkeypatch, after=1):
        tune(start, corpus, tmp_path, *settings)
    assert StageFolder(tmp_path / "tuned").header().progress.update == 0
    stage = tune(start, corpus, tmp_path, *settings)
    assert [line["update"] for line in log(stage, "valid")] == [0, 2, 4]
    assert (stage / "best" / "00000000").exists()


def test_only_trained_weights_are_kept_by_default(corpus, tmp_path):
    text = (
        TUNE + '[stages.next]\nstart_from = "tuned"\n[stages.last]\nstart_from = "next"\nvalidation.keep_start = false'
    )
    mnmt.prepare(parse_recipe(text, [f"data.folder={corpus}", "training.validation.sentences=3"], "test"), tmp_path)
    stages = RunFolder(tmp_path).recipe().stages.values()
    assert [stage.validation.keep_start for stage in stages] == [False, True, False]
    assert {stage.validation.sentences for stage in stages} == {3}


def test_the_models_defaults_stay_unless_the_recipe_sets_them(start, corpus, tmp_path):
    def defaults(stage):
        card = read_card(stage)
        return card.max_length, card.decoding.beam, card.decoding.length_penalty

    short = "training.updates=1"
    first = tune(start, corpus, tmp_path / "a", short, "decoding={beam=2, length_penalty=0.5}", "data.max_length=50")
    assert defaults(first) == (50, 2, 0.5)
    assert defaults(tune(first, corpus, tmp_path / "b", short, "decoding.beam=5")) == (50, 5, 0.5)
    mnmt.train(mnmt.load_recipe(tmp_path / "b" / "run.json"), tmp_path / "b")
    assert defaults(tmp_path / "b" / "tuned") == (50, 5, 0.5)


def test_epochs_at_a_constant_rate(start, corpus, tmp_path, monkeypatch):
    sentences, next_update = [], Feed.next_update

    def counted(feed):
        batches = next_update(feed)
        sentences.extend(int(batch.joint_passes[0].source.sentences.owners.max()) + 1 for batch in batches)
        return batches

    monkeypatch.setattr(Feed, "next_update", counted)
    settings = ["training.batch_tokens=3000", "training.validate_every=100", "training.warmup=2"]
    stage = tune(start, corpus, tmp_path, *settings, "training.epochs=2")
    assert sum(sentences) == 2 * 600
    updates = len(sentences)
    assert [line["learning_rate"] for line in log(stage)] == pytest.approx([5e-4] + [1e-3] * (updates - 1))

    def planned(out, ranks):
        recipe = tuning_recipe(start, corpus, *settings, "training.epochs=2")
        settled = run._settled(recipe, RunFolder(tmp_path), on_gpu=False, processes=ranks)
        lineage = dataclasses.replace(settled, run=RunFolder(out))
        return run._plan(lineage, "tuned", World(torch.device("cpu"), size=ranks), None).methods.stage.updates

    assert planned(tmp_path / "fresh", ranks=2) == updates // 2
    assert planned(tmp_path, ranks=2) == updates

    tune(start, corpus, tmp_path, *settings, "training.epochs=2")
    with pytest.raises(MnmtError, match=r"epochs: 2.0 → 3.0\. .*--allow-changes"):
        tune(start, corpus, tmp_path, *settings, "training.epochs=3")
    tune(start, corpus, tmp_path, *settings, "training.epochs=3", allow_changes=True)
    assert sum(sentences) == 3 * 600


def test_epochs_that_end_within_the_warmup_are_warned_of(start, corpus, tmp_path, capsys):
    tune(start, corpus, tmp_path, "training.epochs=0.01", "training.warmup=4000")
    assert "ends within its warmup of 4000. Lower stages.tuned.warmup" in capsys.readouterr().err


def test_the_default_warmup_is_a_tenth_of_the_stage_as_it_began(start, corpus, tmp_path):
    for updates in (20, 30):
        overrides = [f"initial_model={start}", f"data.folder={corpus}", f"training.updates={updates}"]
        recipe = parse_recipe(TUNE.replace("warmup = 0", ""), [*overrides, "training.validate_every=99"], "tune.toml")
        mnmt.train(recipe, tmp_path, device="cpu", allow_changes=updates == 30)
    mnmt.train(recipe, tmp_path, device="cpu")
    assert [line["learning_rate"] for line in log(tmp_path / "tuned")] == pytest.approx([5e-4] + [1e-3] * 29)


def test_the_nearer_length_wins():
    def lengths(text, *overrides):
        return [(stage.epochs, stage.updates) for stage in parse_recipe(text, overrides, "test").stages.values()]

    text = TUNE.replace("updates = 4", "epochs = 2") + "[stages.other]\nupdates = 7"
    assert lengths(text) == [(2, 100_000), (None, 7)]
    assert lengths(text, "training.updates=3") == [(None, 3), (None, 3)]
    assert lengths(text, "stages.other.epochs=1") == [(2, 100_000), (1, 100_000)]
    with pytest.raises(MnmtError, match=r"stages\.other sets both updates and epochs"):
        lengths(text + "\nepochs = 1")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (['training.freeze=["encoder"]'], "would freeze random weights; it needs start_from or an initial_model"),
        (["initial_model=x", f"training.freeze={PARTS}"], "nothing to train"),
        (["initial_model=x", 'training.freeze=["head"]'], "'embedding', 'encoder' or 'decoder'"),
    ],
)
def test_what_cannot_be_frozen_is_refused(overrides, message):
    with pytest.raises(MnmtError, match=message):
        parse_recipe(TUNE, overrides, "test")


def gradient_of(freeze, dtype=torch.float32, objective="crossconst"):
    """By parameter, with the operators that the backward has called."""
    torch.manual_seed(0)
    settings = ModelSettings(
        width=16, heads=2, ffn=16, encoder_layers=2, decoder_layers=1, learned_positions=12, output_bias=True
    )
    stage = Stage(objective=objective, freeze=freeze)
    updater = Updater(Transformer(settings, vocab_size=30, max_length=10), stage, dtype)
    weights = updater.weights
    weights.network.backends = Backends("cpu", "cpu")
    passes = BatchText([Example(3, 4, [5, 6], [7, 8, 9])], Methods(stage).translating, "target")
    batch = passes.batch(passes.least_shape(99), normalizer=4, dropout=np.random.default_rng(0))
    loss = forward(weights.network, updater.output, batch).loss
    with Operators() as operators:
        weights.add_gradient(loss, batch.share)
    return weights.named(weights.gradient), operators.calls


@pytest.mark.parametrize(("dtype", "objective"), [(torch.float32, "kl_softmax"), (torch.bfloat16, "crossconst")])
def test_freezing_leaves_the_other_gradients_as_they_were(dtype, objective):
    whole, _ = gradient_of([], dtype, objective)
    for freeze in CHOICES:
        wanted = {name: gradient for name, gradient in whole.items() if part_of(name) not in freeze}
        torch.testing.assert_close(gradient_of(freeze, dtype, objective)[0], wanted, rtol=0, atol=0)
    assert {name for name in whole if part_of(name) == "embedding"} == {"embedding.weight", "output_bias"}


def test_a_frozen_parts_backward_is_skipped():
    _, whole = gradient_of([])
    _, through_the_encoder = gradient_of(["encoder"])
    _, decoder_alone = gradient_of(["embedding", "encoder"])
    assert whole["mm"] - through_the_encoder["mm"] == 2 * 4  # a product for each of its linear layers' weights
    assert whole["packed_attention_backward"] == 4
    assert decoder_alone["packed_attention_backward"] == 2


WITH_METHODS = [
    "data.train.0.pairs=['en-de', 'en-fr']",
    "data.valid=[{name='a', pairs=['en-de'], files='valid.{lang}'}, {name='b', pairs=['en-fr'], files='valid.{lang}'}]",
    "data.train.0.name=a",
    "training.corpora=['a']",
    "training.projection={corpus='b', renew_every=3}",
    "training.back_translation={renew_every=3}",
    "training.weight_decay=0.1",
    "training.precision=bf16",
    "training.batch_tokens=200",
]


def test_a_frozen_stage_with_methods_resumes_and_thaws(start, corpus, tmp_path, monkeypatch):
    settings = [*WITH_METHODS, "training.freeze=['encoder', 'embedding']"]
    unbroken = tune(start, corpus, tmp_path / "unbroken", *settings)
    out = tmp_path / "broken"
    with interrupted(monkeypatch, after=3):
        tune(start, corpus, out, *settings)
    with monkeypatch.context() as patch:
        emulated_graphs.Card().install(patch)
        stage = tune(start, corpus, out, *settings)
    assert torch.equal(state(stage), state(unbroken))

    def changed_parts():
        before = Model.load(start).network.state_dict()
        return {part_of(name) for name, weight in weights(stage).items() if not torch.equal(weight, before[name])}

    assert changed_parts() == {"decoder"}
    assert not [name for name in load_file(stage / "last.safetensors") if name.startswith("exp_avg.e")]

    thawed = [*WITH_METHODS, "training.freeze=['embedding']", "training.updates=5"]
    with pytest.raises(MnmtError, match=r"freeze: \['embedding', 'encoder'\] → \['embedding'\]"):
        tune(start, corpus, out, *thawed)
    tune(start, corpus, out, *thawed, allow_changes=True)
    assert changed_parts() == {"encoder", "decoder"}
