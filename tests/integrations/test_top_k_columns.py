"""Distillation from columns of a teacher's best classes. With every class, it must be that from the teacher itself."""

import functools

import pytest
import torch
from by_hand import textbook
from one_update import make_trainer
from small_models import VOCAB, collate, flat, gradient, make_examples, make_model, make_teacher, trainable

from mnmt.integrations.transformers import TopKCollator, compute_distillation_loss, compute_top_k
from oracle import assert_near

pytestmark = pytest.mark.filterwarnings("error:mnmt:RuntimeWarning")
OPTIONS = {"alpha": 0.7, "temperature": 2.0, "beta": 0.3}


def plain_examples(family, count):
    return [{key: each[key] for key in ("input_ids", "labels")} for each in make_examples(family, count)]


def with_columns(teacher, examples, k=VOCAB, side="right", **options):
    columns = compute_top_k(teacher, collate(examples, side), k, temperature=OPTIONS["temperature"], **options)
    return [example | more for example, more in zip(examples, columns, strict=True)]


@pytest.mark.parametrize(
    ("family", "side", "fuse"),
    [("gemma2", "right", True), ("cohere", "left", True), ("marian", "left", True), ("llama", "left", False)],
)
def test_the_columns_stand_in_for_the_teacher(family, side, fuse):
    model, teacher, examples = make_model(family), make_teacher(family), plain_examples(family, 4)
    batch = TopKCollator(functools.partial(collate, side=side))(with_columns(teacher, examples, side=side, fuse=fuse))
    loss = compute_distillation_loss(model, batch, fuse=fuse, **OPTIONS)
    wanted = textbook("distillation", model, examples, teacher=teacher, **OPTIONS).loss
    assert_near(loss, wanted, 5e-6)
    assert_near(gradient(model, loss), gradient(model, wanted), 2e-5)
    assert teacher.training


def test_the_trainer_accumulates_and_evaluates_with_no_teacher(tmp_path):
    model, teacher, examples = make_model("llama"), make_teacher("llama"), plain_examples("llama", 5)
    wanted = textbook("distillation", model, examples, teacher=teacher, **OPTIONS)
    wanted_step = gradient(model, wanted.loss)
    before = flat(trainable(model))
    batches = {"per_device_train_batch_size": 3, "gradient_accumulation_steps": 2}
    trainer = make_trainer(tmp_path, "distillation", model, with_columns(teacher, examples), OPTIONS, **batches)
    assert trainer.evaluate()["eval_loss"] == pytest.approx(wanted.ce.item(), rel=1e-5)
    trainer.train()
    assert_near(before - flat(trainable(model)), wanted_step, 2e-5)
    assert trainer.state.log_history[0]["kl"] == pytest.approx(wanted.kl.item(), rel=1e-5)


def test_lists_of_any_lengths_as_a_server_returns_them():
    model = make_model("llama")
    examples = with_columns(make_teacher("llama"), plain_examples("llama", 3), k=4)
    examples[2] |= {"labels": [-100] * len(examples[2]["labels"]), "teacher_indices": [], "teacher_log_probs": []}
    as_lists = [{key: torch.as_tensor(value).tolist() for key, value in each.items()} for each in examples]
    for key in ("teacher_indices", "teacher_log_probs"):
        del as_lists[1][key][0][2:]
    examples[1]["teacher_indices"][0, 2:] = -1
    first, second = (compute_distillation_loss(model, TopKCollator(collate)(each)) for each in (examples, as_lists))
    assert first == second


def test_columns_that_are_missing_or_do_not_fit_the_labels():
    model, teacher = make_model("llama"), make_teacher("llama")
    examples = [each | {"labels": each["input_ids"]} for each in plain_examples("llama", 2)]
    with pytest.raises(ValueError, match=r"needs a teacher, or the columns .* that compute_top_k makes"):
        compute_distillation_loss(model, collate(examples))
    examples = with_columns(teacher, examples, k=4)
    assert len(examples[0]["teacher_indices"]) == len(examples[0]["labels"]) - 1
    assert compute_distillation_loss(model, TopKCollator(collate)(examples)).isfinite()
    examples[0] |= {key: examples[0][key][1:] for key in ("teacher_indices", "teacher_log_probs")}
    with pytest.raises(ValueError, match="example 0 of the batch trains 5 tokens, but has teacher_indices for 4"):
        compute_distillation_loss(model, TopKCollator(collate)(examples))
