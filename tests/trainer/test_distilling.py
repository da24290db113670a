"""A stage with a teacher."""

import shutil
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import emulated_graphs
from mnmt import MnmtError
from mnmt.data.vocabulary import EOS, Vocabulary
from mnmt.model.folder import Model, read_card
from mnmt.model.packing import Packed
from mnmt.model.transformer import Backends
from mnmt.training import startup
from tiny import log, state
from tuning import interrupted, tune

CPU = torch.device("cpu")
MBART = Path(__file__).parents[1] / "fixtures" / "v1" / "mbart"
STUDENT = ["model={width=8, heads=1, ffn=8, encoder_layers=1, decoder_layers=1}", "data.max_length=40"]


@pytest.fixture
def teacher(trained):
    return trained / "first"


def taught_by(teacher):
    return ["stages.tuned.objective=distill", f"stages.tuned.teacher={teacher}"]


def logits(model, english, german):
    """Of every target token, by the plain network."""
    vocabulary = model.vocabulary
    source = Packed.of([[vocabulary.tag("de"), *x, EOS] for x in vocabulary.encode(english)], CPU)
    previous = Packed.of([[EOS, *y] for y in vocabulary.encode(german)], CPU)
    with torch.no_grad():
        return model.network.logits(model.network(source, previous)).double()


def test_the_loss_is_the_textbooks(teacher, corpus, tmp_path):
    """One batch holds all the pairs. The teacher is wider than the student, and was trained with dropout."""
    only_valid = "data.train=[{pairs=['en-de'], files='valid.{lang}', both_ways=false}]"
    settings = [*STUDENT, *taught_by(teacher), only_valid, "model.dropout=0", "training.label_smoothing=0"]
    settings += ["stages.tuned.alpha=0.7", "stages.tuned.distill_temperature=2", "training.batch_tokens=1000"]
    settings += [
        "training.validation.keep_start=true",
        "training.keep_best=3",
        "training.updates=1",
        "data.clean.overlap=false",
    ]
    stage = tune(None, corpus, tmp_path, *settings)

    english, german = ((corpus / f"valid.{language}").read_text().splitlines() for language in ("en", "de"))
    student = Model.load(stage / "best" / "00000000")
    p, q = logits(student, english, german), logits(Model.load(teacher), english, german)
    target = torch.tensor([piece for y in student.vocabulary.encode(german) for piece in (*y, EOS)])
    divergence = 4 * F.kl_div((p / 2).log_softmax(1), (q / 2).softmax(1), reduction="batchmean")
    (line,) = log(stage)
    assert line["kl"] == pytest.approx(divergence.item(), rel=1e-5)
    assert line["loss"] == pytest.approx((0.3 * F.cross_entropy(p, target) + 0.7 * divergence).item(), rel=1e-5)


def test_a_teacher_may_move_but_not_change(teacher, trained, corpus, tmp_path, monkeypatch):
    settings = [*STUDENT, "training.precision=bf16", "stages.tuned.distill_beta=0.5", "training.terms.alignment=1"]
    unbroken = tune(None, corpus, tmp_path / "unbroken", *settings, *taught_by(teacher))
    out = tmp_path / "broken"
    with interrupted(monkeypatch, after=3):
        tune(None, corpus, out, *settings, *taught_by(teacher))

    other = taught_by(trained / "second")
    with pytest.raises(MnmtError, match=r"the weights of stages\.tuned\.teacher.*--allow-changes"):
        tune(None, corpus, out, *settings, *other)
    changed = tune(None, corpus, shutil.copytree(out, tmp_path / "changed"), *settings, *other, allow_changes=True)
    assert not torch.equal(state(changed), state(unbroken))

    emulated_graphs.Card().install(monkeypatch)
    moved = shutil.copytree(teacher, tmp_path / "moved")
    assert torch.equal(state(tune(None, corpus, out, *settings, *taught_by(moved))), state(unbroken))


def test_an_earlier_stage_teaches(teacher, corpus, tmp_path):
    """The student starts as its teacher, and has no dropout, so at first they agree."""
    stages = "stages={tuned={updates=1}, next={start_from='tuned', objective='distill', teacher='tuned'}}"
    settings = [stages, "model.dropout=0"]
    with pytest.raises(MnmtError, match="distils tuned, which has not finished; train that first"):
        tune(teacher, corpus, tmp_path, *settings, stages=["next"])
    tune(teacher, corpus, tmp_path, *settings)
    first, *_, last = log(tmp_path / "next")
    assert first["kl"] < 1e-6 < last["kl"]


def test_a_new_student_takes_its_teachers_vocabulary_and_tags(teacher, corpus, tmp_path, monkeypatch):
    """A kernel that fails for the teacher alone must not leave it with batches that are laid out for that kernel."""
    card = read_card(teacher)
    settings = card.model.model_copy(update={"tags": "mbart50", "learned_positions": 42})
    theirs = Model.new(card.model_copy(update={"model": settings}), Vocabulary.load(teacher))
    theirs.save(tmp_path / "teacher")
    verdicts = iter([Backends("cpu", "cpu"), Backends("cpu", "torch")])
    monkeypatch.setattr(startup, "checked_backends", lambda *_: next(verdicts))

    overrides = [*STUDENT, *taught_by(tmp_path / "teacher"), "training.updates=1"]
    with pytest.raises(MnmtError, match=r"teacher has 42 positions, so data.max_length can be 40 "):
        tune(None, corpus, tmp_path / "run", *overrides, "data.max_length=41")
    student = Model.load(tune(None, corpus, tmp_path / "run", *overrides))
    assert student.card.model.tags == "mbart50"
    assert student.vocabulary.pieces == theirs.vocabulary.pieces


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["stages.tuned.objective=distill"], "stages.tuned needs a teacher"),
        (["stages.tuned.teacher=x"], 'sets teacher, which objective = "ce" does not use'),
        (taught_by("tuned"), 'not an earlier stage; write a folder as "./tuned"'),
        (taught_by("./tuned"), "teacher is not an earlier stage, and .*/tuned is not a model"),
        ([*taught_by("x"), "stages.tuned.alpha=5"], "it is 1 at most"),
        (taught_by(MBART), 'teacher has model.tags = "mbart.*", and its student "target"'),
        (taught_by(MBART.parent / "run" / "only"), "teacher has another vocabulary than its student"),
    ],
)
def test_a_teacher_that_does_not_fit_is_refused(teacher, corpus, tmp_path, overrides, message):
    with pytest.raises(MnmtError, match=message):
        tune(teacher, corpus, tmp_path, *overrides)
    assert not (tmp_path / "tuned").exists()
