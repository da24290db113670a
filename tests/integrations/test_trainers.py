"""The three trainers, against the real host with small random models."""

from pathlib import Path

import pytest
import torch
import transformers
from by_hand import METHODS, textbook
from one_update import TRAINERS, check_evaluation, check_one_update, make_case, make_trainer
from small_models import CAUSAL_LMS, ENCODER_DECODERS, collate, flat, make_examples, make_model, make_teacher

from forked import run_python
from mnmt.integrations.transformers import CrossConSTTrainer
from mnmt_kernels.loss.in_bytes import choice

pytestmark = pytest.mark.filterwarnings("error:mnmt:RuntimeWarning")
IN_THREE_BATCHES = {"per_device_train_batch_size": 3, "gradient_accumulation_steps": 3}


@pytest.mark.parametrize(
    ("method", "family", "lora"),
    [
        *(("crossconst", family, False) for family in ENCODER_DECODERS),
        *((method, family, False) for method in ("rdrop", "distillation") for family in ("mbart-50", "t5")),
        *((method, family, lora) for method in METHODS for family in CAUSAL_LMS for lora in (False, True)),
    ],
)
def test_accumulation_gives_one_large_batch(tmp_path, method, family, lora):
    model, options = make_case(method, family, lora)
    check_one_update(tmp_path, method, model, make_examples(family, 8), options, **IN_THREE_BATCHES)


@pytest.mark.parametrize("family", ["t5", "gemma2"])
def test_one_batch_with_activation_checkpointing(tmp_path, family):
    model, options = make_case("crossconst", family)
    check_one_update(tmp_path, "crossconst", model, make_examples(family, 8), options, gradient_checkpointing=True)


def test_two_processes_give_one_large_batch(tmp_path):
    result = run_python(Path(__file__).with_name("two_ranks.py"), tmp_path, ranks=2)
    assert result.stdout.count("checked on 2 processes") == 2, result.stderr


@pytest.mark.parametrize(
    ("method", "family"),
    [*(("crossconst", family) for family in ENCODER_DECODERS), *((method, "gemma2") for method in METHODS)],
)
def test_evaluation_is_plain_cross_entropy(tmp_path, method, family):
    check_evaluation(tmp_path, method, family, make_examples(family, 4))


def test_the_logged_terms_add_up_to_the_loss_over_several_updates(tmp_path):
    model, options = make_case("crossconst", "llama")
    every_other = {"max_steps": 5, "logging_steps": 2, "eval_strategy": "steps", "eval_steps": 3, "learning_rate": 0.1}
    trainer = make_trainer(
        tmp_path, "crossconst", model, make_examples("llama", 8), options, per_device_train_batch_size=3, **every_other
    )
    for _ in range(2):  # the fifth update is never logged, and must not count in the next run
        trainer.train()
        logs = [line for line in trainer.state.log_history if "ce" in line]
        assert [line["step"] for line in logs] == [2, 4]
        for line in logs:
            assert line["loss"] == pytest.approx(line["ce"] + 0.7 * line["kl"], rel=1e-5)


def test_a_causal_lms_first_label_is_not_counted(tmp_path):
    """Nothing predicts it. Plain language modelling labels every token."""
    examples = [{"input_ids": each["input_ids"], "labels": each["input_ids"]} for each in make_examples("llama", 8)]
    model, options = make_case("distillation", "llama")
    shifted = [example | {"labels": [-100, *example["labels"][1:]]} for example in examples]
    wanted = textbook("distillation", model, shifted, **options).loss.item()
    trainer = make_trainer(tmp_path, "distillation", model, examples, options, **IN_THREE_BATCHES)
    assert trainer.train().training_loss == pytest.approx(wanted, rel=1e-5)


def test_an_update_with_no_labels_changes_nothing(tmp_path):
    examples = [each | {"labels": [-100] * len(each["labels"])} for each in make_examples("llama", 2)]
    model, options = make_case("crossconst", "llama")
    before = flat(model.parameters())
    trainer = make_trainer(tmp_path, "crossconst", model, examples, options)
    trainer.train()
    assert [trainer.state.log_history[0][name] for name in ("loss", "ce", "kl")] == [0, 0, 0]
    assert torch.equal(flat(model.parameters()), before)


@pytest.mark.parametrize("method", METHODS)
def test_mixed_precision(tmp_path, method):
    model, options = make_case(method, "gemma2")
    examples = make_examples("gemma2", 4)
    wanted = textbook(method, model, examples, **options).loss.item()
    trainer = make_trainer(tmp_path, method, model, examples, options, bf16=True)
    assert trainer.train().training_loss == pytest.approx(wanted, rel=0.02)


@pytest.mark.parametrize("method", METHODS)
def test_dense_reaches_the_loss(tmp_path, monkeypatch, method):
    asked = []
    monkeypatch.setattr(choice, "can_run", lambda problem: asked.append(problem.dense))
    model, options = make_case(method, "llama")
    make_trainer(tmp_path, method, model, make_examples("llama", 2), options | {"dense": True}).train()
    assert asked == [True]


def test_mixed_precision_and_generation(tmp_path):
    model, options = make_case("crossconst", "t5")
    examples = make_examples("t5", 4)
    wanted = textbook("crossconst", model, examples, **options).loss.item()
    trainer = make_trainer(tmp_path, "crossconst", model, examples, options, bf16=True, predict_with_generate=True)
    assert trainer.train().training_loss == pytest.approx(wanted, rel=0.02)
    generated = model.eval().generate(torch.tensor([examples[0]["input_ids"]]), max_length=5)
    assert trainer.predict(examples[:1], max_length=5).predictions[0, :5].tolist() == generated[0].tolist()


def test_a_run_resumes_from_a_checkpoint_that_holds_only_the_student(tmp_path):
    def train(**resume):
        model, options = make_case("distillation", "llama")
        saving = {"max_steps": 2, "save_strategy": "steps", "save_steps": 1, "per_device_train_batch_size": 4}
        make_trainer(tmp_path, "distillation", model, make_examples("llama", 8), options, **saving).train(**resume)
        assert torch.equal(flat(options["teacher"].parameters()), flat(make_teacher("llama").parameters()))
        return flat(model.parameters())

    whole = train()
    saved = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "checkpoint-2")
    assert torch.equal(flat(saved.parameters()), whole)
    assert torch.equal(train(resume_from_checkpoint=str(tmp_path / "checkpoint-1")), whole)


def test_the_collators_tokenizer_is_saved(tmp_path):
    model = make_model("t5")
    collator = transformers.DataCollatorForSeq2Seq(transformers.T5Tokenizer(extra_ids=0), model)
    arguments = transformers.Seq2SeqTrainingArguments(tmp_path, use_cpu=True, report_to=[])
    CrossConSTTrainer(model, arguments, collator).save_model()
    assert (tmp_path / "tokenizer_config.json").exists()


@pytest.mark.parametrize("method", METHODS)
def test_bad_arguments_are_refused_before_training(tmp_path, method):
    model, options = make_case(method, "llama")
    arguments = transformers.TrainingArguments(tmp_path, use_cpu=True, report_to=[])
    with pytest.raises(ValueError, match="alpha"):
        TRAINERS[method](model, arguments, collate, **(options | {"alpha": -1.0}))
    with pytest.raises(ValueError, match="would not call compute_loss_func"):
        TRAINERS[method](model, arguments, collate, compute_loss_func=print, **options)
    with pytest.raises(TypeError, match="LlamaModel is not one"):
        TRAINERS[method](model.model, arguments, collate, **options)
