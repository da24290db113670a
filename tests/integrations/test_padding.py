"""The side that a batch is padded on changes no loss, whatever a model makes of positions."""

import functools

import pytest
import torch
from by_hand import METHODS, assert_same_loss, compute, textbook
from one_update import make_case, make_trainer
from small_models import PAD, collate, make_examples, make_model

from mnmt.integrations.transformers import CopyCollator, compute_crossconst_loss
from oracle import assert_near

pytestmark = pytest.mark.filterwarnings("error:mnmt:RuntimeWarning")
on_the_left = CopyCollator(functools.partial(collate, side="left"))


@pytest.mark.parametrize("family", ["llama", "gpt2", "bart-decoder", "mbart-25", "m2m100", "marian", "t5"])
@pytest.mark.parametrize("method", METHODS)
def test_each_example_gets_the_loss_that_it_would_alone(method, family):
    model, options = make_case(method, family)
    examples = make_examples(family, 5)
    assert_same_loss(method, model, examples, batch=on_the_left(examples), **options)


@pytest.mark.parametrize("fuse", [True, False])
def test_a_copy_prompt_that_is_the_prompt_gives_no_kl(fuse):
    examples = make_examples("gpt2", 5)
    for example in examples:
        example["copy_prompt_ids"] = example["input_ids"][: example["labels"].count(-100)]
    model = make_model("gpt2", initializer_range=0.3)
    _, stats = compute_crossconst_loss(model, on_the_left(examples), fuse=fuse, return_stats=True)
    assert abs(stats.kl) < 1e-5


@pytest.mark.parametrize("made_by", ["the collator", "hand"])
def test_the_decoders_inputs_and_the_copy_may_be_padded_on_the_left_too(made_by):
    model = make_model("marian")
    examples = make_examples("marian", 4)
    batch = on_the_left(examples)
    batch["decoder_input_ids"] = model.prepare_decoder_input_ids_from_labels(batch["labels"])
    if made_by == "hand":  # Marian starts with the padding token, so this one shows that the inputs are not made again
        model.config.decoder_start_token_id = 3
        real = batch["labels"] != -100
        batch["decoder_input_ids"][real & (real.cumsum(1) == 1)] = 3
        batch["decoder_attention_mask"] = real
    copies = [{"input_ids": each["copy_input_ids"], "labels": [PAD]} for each in examples]
    batch["copy_input_ids"] = collate(copies, side="left")["input_ids"]
    assert_same_loss("crossconst", model, examples, batch=batch)


def test_labels_may_skip_a_prefix_that_the_decoder_reads():
    model, options = make_case("distillation", "marian")
    batch = collate([{name: each[name] for name in ("input_ids", "labels")} for each in make_examples("marian", 4)])
    batch["decoder_input_ids"] = model.prepare_decoder_input_ids_from_labels(batch["labels"])
    batch["labels"][:, 0] = -100
    assert_near(compute("distillation", model, batch, **options | {"alpha": 0}), model(**batch).loss, 5e-6)


@pytest.mark.parametrize("family", ["gpt2", "marian"])
@pytest.mark.parametrize("method", METHODS)
def test_each_tokens_results_are_where_the_batch_has_it(method, family):
    model, options = make_case(method, family)
    examples = make_examples(family, 3)
    options |= {"reduction": "none", "return_stats": "tokens"}
    losses, stats = compute(method, model, on_the_left(examples), **options)
    for row, example in enumerate(examples):
        alone, stats_alone = compute(method, model, on_the_left([example]), **options)
        padding = (losses.shape[1] - alone.shape[1], 0)
        assert_near(losses[row], torch.nn.functional.pad(alone[0], padding), 1e-5)
        assert_near(stats.nll[row], torch.nn.functional.pad(stats_alone.nll[0], padding), 1e-5)


def test_padding_predicts_no_first_token_and_the_trainer_counts_none(tmp_path):
    """Plain language modelling labels every token."""
    examples = [{"input_ids": each["input_ids"], "labels": each["input_ids"]} for each in make_examples("gpt2", 6)]
    model, options = make_case("distillation", "gpt2")
    shifted = [example | {"labels": [-100, *example["labels"][1:]]} for example in examples]
    wanted = textbook("distillation", model, shifted, **options).loss.item()
    trainer = make_trainer(tmp_path, "distillation", model, examples, options)
    trainer.data_collator = on_the_left
    assert trainer.train().training_loss == pytest.approx(wanted, rel=1e-5)


@pytest.mark.parametrize("generates", [False, True])
@pytest.mark.parametrize("family", ["gpt2", "bart-decoder", "marian"])
def test_evaluation(tmp_path, family, generates):
    model = make_model(family)
    examples = make_examples(family, 4)
    wanted = textbook("crossconst", model, examples).ce.item()
    trainer = make_trainer(tmp_path, "crossconst", model, examples, {})
    trainer.args.predict_with_generate = generates
    trainer.data_collator = on_the_left
    predicted = trainer.predict(examples, max_length=16)
    assert predicted.metrics["test_loss"] == pytest.approx(wanted, rel=1e-5)
    if family == "gpt2" and not generates:
        alone = model(torch.tensor([examples[0]["input_ids"]])).logits[0]
        assert_near(torch.tensor(predicted.predictions[0, -len(alone) :]), alone, 1e-5)
