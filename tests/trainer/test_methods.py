"""Every method in the trainer: accumulation, two ranks, fp16, resuming and graphs; and what each refuses."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import emulated_graphs
import mnmt
from mnmt.conversion.ctranslate import export
from mnmt.data.vocabulary import EOS
from mnmt.methods.back_translation import BackTranslation
from mnmt.methods.projection import Projection
from mnmt.model.folder import Model, read_card
from mnmt.model.packing import Packed
from mnmt.training import batch, loop, optimizer
from mnmt.training.recipe_file import parse_recipe
from oracle import assert_near
from tiny import TWO_RANKS, log, run, state

RECIPE = """
[data]
train = [{ name = "english", pairs = ["en-de", "en-fr"], files = "train.{lang}" }]
monolingual = [{ languages = ["en", "de", "fr"], files = "train.{lang}", join = 1 }]
valid = [
    { name = "english", pairs = ["en-de"], files = "valid.{lang}", part = "1/2" },
    { name = "held_out", pairs = ["en-de"], files = "valid.{lang}", part = "2/2" },
]
max_length = 40

[training]
corpora = ["english"]
batch_tokens = 150
accumulate = 2
precision = "fp32"
learning_rate = 1e-3
epsilon = 1e-3
warmup = 1
schedule = "inverse_sqrt"
updates = 4
log_every = 1

[stages.losses]
objective = "kl_softmax"
terms = { alignment = 1, contrastive = 1, transport = 0.4, agreement = 0.1 }
substitution = { probability = 0.5 }
denoising = 0.3

[stages.sources]
objective = "augmented"
back_translation = { share = 0.8, forward_share = 0.8, monolingual_share = 0.5, renew_every = 3, top_k = 2 }
denoising = 0.3

[stages.gradients]
objective = "language_model"
projection = { corpus = "held_out", renew_every = 3 }
dispos = 1
"""
STAGES = ["losses", "sources", "gradients"]


@pytest.fixture(scope="module")
def train(corpus, trained):
    def train(out, *overrides, **options):
        recipe = parse_recipe(RECIPE, [f"data.folder={corpus}", f"initial_model={trained / 'first'}", *overrides], "r")
        mnmt.train(recipe, out, device="cpu", **options)
        return out

    return train


@pytest.fixture(scope="module")
def whole(train, tmp_path_factory):
    return train(tmp_path_factory.mktemp("whole"))


@pytest.fixture
def examples(monkeypatch):
    """Of every batch that is trained on or measured."""
    seen, init = [], batch.BatchText.__init__
    monkeypatch.setattr(batch.BatchText, "__init__", lambda self, own, *x: seen.extend(own) or init(self, own, *x))
    return seen


def test_a_run_that_stops_between_renewals_and_replays_graphs_equals_an_eager_unbroken_one(
    train, whole, tmp_path, monkeypatch, capsys
):
    emulated_graphs.Card().install(monkeypatch)
    train(tmp_path, "training.updates=2")
    train(tmp_path, allow_changes=True)
    assert "without CUDA graphs" not in capsys.readouterr().err
    for stage in STAGES:
        assert torch.equal(state(tmp_path / stage), state(whole / stage))


def test_two_ranks_equal_accumulation(corpus, trained, whole, tmp_path):
    (tmp_path / "recipe.toml").write_text(RECIPE)
    options = ["--data", corpus, "--out", tmp_path / "run", "--device", "cpu", "--set", "training.accumulate=1"]
    options += ["--set", f"initial_model={trained / 'first'}"]
    result = run(*TWO_RANKS, "-m", "mnmt", "train", tmp_path / "recipe.toml", *options)
    assert result.returncode == 0, result.stderr.decode()
    for stage in STAGES:
        assert_near(state(tmp_path / "run" / stage).double(), state(whole / stage).double(), 1e-5)
        losses = [[line["loss"] for line in log(out / stage)] for out in (tmp_path / "run", whole)]
        assert losses[0] == pytest.approx(losses[1], rel=1e-5)


def test_fp16_follows_float32(train, whole, tmp_path, monkeypatch):
    monkeypatch.setattr(optimizer, "_FIRST_SCALE", 2.0**8)
    train(tmp_path, "training.precision=fp16", "training.updates=2")
    for stage in STAGES:
        for half, full in zip(log(tmp_path / stage), log(whole / stage)[:2], strict=True):
            assert half["loss"] == pytest.approx(full["loss"], rel=5e-3)
            assert half["gradient_norm"] == pytest.approx(full["gradient_norm"], rel=5e-2)


def test_back_translation_searches_once_for_a_sentence_that_is_drawn_often(train, tmp_path, monkeypatch):
    asked, lines = [], BackTranslation._lines
    monkeypatch.setattr(BackTranslation, "_lines", lambda *given: asked.append(lines(*given)) or asked[-1])
    settings = ["stages.sources.back_translation.top_k=0", "stages.sources.back_translation.renew_every=200"]
    train(tmp_path, *settings, "training.updates=1", stages=["sources"])
    for own in asked:
        assert len({order.text for alike in own for order in alike}) == len(own)
    assert max(len(alike) for own in asked for alike in own) > 1


def test_back_translation_makes_zero_shot_pairs_by_the_model_as_it_stands(train, tmp_path, examples, monkeypatch):
    models, firsts, translate = [], [], BackTranslation._translate

    def noting_the_model(self, orders):
        models.append(copy.deepcopy(self.model))
        firsts.append(len(examples))
        return translate(self, orders)

    monkeypatch.setattr(BackTranslation, "_translate", noting_the_model)
    settings = ["stages.sources.back_translation.top_k=0", "training.updates=6", "training.batch_tokens=500"]
    settings.append("stages.sources.back_translation.drop_loops=false")  # so young a model makes little else
    train(tmp_path, *settings, stages=["sources"])
    assert not torch.equal(*(model.network.embedding.weight for model in models))

    vocabulary = models[0].vocabulary
    names = {vocabulary.tag(language): language for language in vocabulary.languages}
    kinds = set()
    for model, start, stop in zip(models, firsts, [firsts[1], None], strict=True):
        translator = mnmt.Translator(model, torch.float32)
        for example in filter(lambda example: example.drawn, examples[start:stop]):
            true = example.drawn
            if names[true.target_tag] == "en" and not true.is_monolingual:
                kind, given, made, tag = "target", true.y, example.y, example.target_tag
                assert example.x is true.x
            else:
                kind, given, made, tag = "source", true.x, example.x, example.source_tag
                assert example.y is true.y
            (expected,) = translator.translate([vocabulary.decode(given.tolist())], to=names[tag], beam=1)
            assert vocabulary.decode(made.tolist()) == expected
            if true.is_monolingual:
                kind = "monolingual"
            else:
                assert {names[example.source_tag], names[example.target_tag]} == {"de", "fr"}
            kinds.add(kind)
    assert kinds == {"source", "target", "monolingual"}


@pytest.mark.parametrize(("loop", "drop", "is_used"), [(False, True, True), (True, True, False), (True, False, True)])
def test_drop_loops_leaves_out_what_repeats_more_than_its_original(
    train, tmp_path, examples, monkeypatch, loop, drop, is_used
):
    def stand_in(job, lines):
        """The original itself, which may have repeats of its own; or its first word, over and over."""
        return [" ".join(line.split()[:1] * 9) if loop else line for line in lines]

    monkeypatch.setattr("mnmt.decoding.job.Job.translate", stand_in)
    settings = [f"stages.sources.back_translation.drop_loops={str(drop).lower()}", "training.updates=2"]
    train(tmp_path, *settings, "training.batch_tokens=500", stages=["sources"])
    assert any(example.drawn for example in examples) == is_used


def test_substitution_replaces_its_share_of_words_and_resumes_without_the_files(train, corpus, tmp_path, examples):
    words = {word for line in (corpus / "train.en").read_text().splitlines() for word in line.strip(".").split()}
    (tmp_path / "en-de.txt").write_text("".join(f"{word.upper()} zz\n" for word in words))
    table = f'{{ dictionaries = "{tmp_path}/{{pair}}.txt", pairs = ["en-de"], share = 0.75, probability = 0.4 }}'
    settings = [f"stages.losses={{ substitution = {table} }}", "training.batch_tokens=2000"]
    train(tmp_path / "run", *settings, "training.updates=1", stages=["losses"])
    (tmp_path / "en-de.txt").unlink()
    train(tmp_path / "run", *settings, "training.updates=2", stages=["losses"], allow_changes=True)

    vocabulary = Model.load(tmp_path / "run" / "losses").vocabulary
    chosen = [example for example in examples if example.drawn]
    assert len(chosen) / len(examples) == pytest.approx(0.75, abs=0.05)
    replaced = []
    for example in chosen:
        new, old = (vocabulary.decode(each.x.tolist()).strip(".").split() for each in (example, example.drawn))
        assert all(a in (b, "zz", "Zz") for a, b in zip(new, old, strict=True))
        if example.source_tag == vocabulary.tag("en"):
            replaced += [a != b for a, b in zip(new, old, strict=True)]
        else:
            assert new == old
    assert np.mean(replaced) == pytest.approx(0.4, abs=0.04)


def test_projection_by_hand(train, tmp_path, monkeypatch):
    def check(trainer):
        *_, method = trainer.methods
        assert isinstance(method, Projection)
        weights, vocabulary = trainer.updater.weights, trainer.model.vocabulary
        feed = trainer.feed()
        batches = [each for _ in range(6) for each in feed.next_update()]
        assert all(len(set(each.joint_passes[0].source.tokens.tolist()) & {3, 4, 5}) == 1 for each in batches)

        # The held-out gradient into German, one sentence at a time.
        network = copy.deepcopy(trainer.model.network).double()
        (stream,) = [each for each in method.inputs.data.streams("valid", ["held_out"]) if each.target == "de"]
        total = 0
        for x, y in map(stream.pair, range(len(stream))):
            source, previous = ([vocabulary.tag("de"), *x, EOS], [EOS, *y])
            states = network(*(Packed.of([side], torch.device("cpu")) for side in (source, previous)))
            total = total + F.cross_entropy(network.logits(states), torch.tensor([*map(int, y), EOS]), reduction="sum")
        held_out = torch.zeros_like(weights.gradient, dtype=torch.float64)
        gradients = torch.autograd.grad(total, network.parameters())
        for (name, _), gradient in zip(network.named_parameters(), gradients, strict=True):
            weights.named(held_out)[name].copy_(gradient)

        by_target = {each.target_tag: each for each in batches}
        noise = torch.randn_like(held_out) * held_out.std()
        for language, sign, is_projected in [("de", -1, True), ("de", 1, False), ("fr", -1, False)]:
            earlier, own = 3 * noise - 5 * held_out, sign * held_out + noise
            weights.gradient.copy_(earlier)
            with method.around_backward(by_target[vocabulary.tag(language)]):
                weights.gradient += own
            if is_projected:
                own = own - (own @ held_out) / (held_out @ held_out) * held_out
            assert_near(weights.gradient, earlier + own, 1e-5)
        raise SystemExit

    monkeypatch.setattr(loop.StageTrainer, "_train", check)
    with pytest.raises(SystemExit):
        train(tmp_path, "training.label_smoothing=0", "stages.gradients.projection.renew_every=9", stages=["gradients"])


def test_dispos_is_stored_inherited_decoded_and_refused_by_export(whole, tmp_path):
    recipe = parse_recipe(RECIPE + '[stages.child]\nstart_from = "gradients"', [], "r")
    assert [recipe.model_of(name).dispos for name in recipe.stages] == [0, 0, 1, 1]
    assert read_card(whole / "gradients").model.dispos == 1

    model = Model.load(whole / "gradients")
    (score,) = mnmt.Translator(model, torch.float32).score(["a b"], ["c"], to="de")  # in C++
    x, y = model.vocabulary.encode(["a b", "c"])
    sides = ([model.vocabulary.tag("de"), *x, EOS], [EOS, *y])
    states = model.network(*(Packed.of([side], torch.device("cpu")) for side in sides))
    logits = model.network.logits(states).index_fill(1, torch.tensor(model.vocabulary.never_output()), -torch.inf)
    expected = -F.cross_entropy(logits, torch.tensor([*y, EOS]), reduction="sum")
    assert score.log_prob == pytest.approx(expected.item(), rel=1e-5)

    pytest.importorskip("ctranslate2")
    with pytest.raises(mnmt.MnmtError, match="dispos = 1"):
        export(whole / "gradients", tmp_path / "exported")


def test_a_stages_seed_is_its_own(train, whole, tmp_path):
    train(tmp_path / "own", "stages.gradients.seed=2", stages=["gradients"])
    train(tmp_path / "recipes", "seed=2", stages=["gradients"])
    assert torch.equal(state(tmp_path / "own" / "gradients"), state(tmp_path / "recipes" / "gradients"))
    assert log(tmp_path / "own" / "gradients")[0]["loss"] != log(whole / "gradients")[0]["loss"]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("stages.losses.terms.cosine=1", "the names are agreement, alignment, contrastive, transport"),
        ("stages.losses.substitution.dictionaries=muse/{pair}.txt", r"needs .*muse/de-en\.txt\. .* leave out dict"),
        ("stages.losses.substitution.dictionaries=muse.txt", r"needs \{pair\}"),
        ('stages.losses.substitution.pairs=["de-fr"]', "no such pairs to derive"),
        ("stages.losses={ denoising = 1.0, corpora = [], substitution = {} }", "needs dictionaries and their pairs"),
        ('stages.sources={ back_translation = { languages = ["en"] } }', "has no source to make"),
        ('stages.sources.back_translation.languages=["cs"]', "unknown language 'cs'"),
        ("stages.sources.back_translation.beam=2", "leave out the beam of 2"),
        ("stages.sources.objective=bridge", "Use objective = 'augmented'"),
        ("data.monolingual.0.join=2", "give data.monolingual join = 1"),
        ("stages.gradients.projection.corpus=oracle", "not the name of a corpus in data.valid"),
        ("stages.gradients.projection.corpus=english", "must not also choose its best model"),
        ("training.corpora=[]", "must not also choose its best model"),
        ("stages.gradients.dispos=2", "stages.gradients: dispos = 2 must be one of the 1 encoder_layers"),
        ("data.valid.0.part=3/2", 'a part is written as "2/3"'),
    ],
)
def test_a_mistake_in_any_stage_is_refused_before_the_first_trains(train, tmp_path, override, message):
    with pytest.raises(mnmt.MnmtError, match=message):
        train(tmp_path, override)
    assert not list(tmp_path.glob("*/last.safetensors"))
