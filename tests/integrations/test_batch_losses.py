"""The `compute_*_loss` functions give the textbook's loss and gradient, for each family of model."""

import functools
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from by_hand import METHODS, assert_same_loss, collate_with_copies, compute, kl, textbook
from one_update import make_case
from small_models import (
    CAUSAL_LMS,
    ENCODER_DECODERS,
    gradient,
    make_examples,
    make_model,
    make_teacher,
)

from mnmt.integrations.transformers import compute_crossconst_loss, compute_rdrop_loss
from oracle import assert_near

pytestmark = pytest.mark.filterwarnings("error:mnmt:RuntimeWarning")


@pytest.mark.parametrize("fuse", [True, False])
@pytest.mark.parametrize("family", [*ENCODER_DECODERS, *CAUSAL_LMS])
@pytest.mark.parametrize("method", METHODS)
def test_each_family(method, family, fuse):
    model, options = make_case(method, family)
    assert_same_loss(method, model, make_examples(family, 5), fuse=fuse, label_smoothing=0.1, **options)


@pytest.mark.parametrize("family", ["granite", "phi", "gpt2"])
def test_other_heads_are_fused_with_no_table_of_families(family):
    assert_same_loss("crossconst", make_model(family), make_examples(family, 5))


@pytest.mark.parametrize("fuse", [True, False])
@pytest.mark.parametrize("family", ["mbart-50", "marian", "t5", "gemma2"])
def test_the_copy_can_be_detached(family, fuse):
    assert_same_loss("crossconst", make_model(family), make_examples(family, 5), fuse=fuse, detach_paired=True)


@pytest.mark.parametrize("method", METHODS)
def test_lora_in_an_encoder_decoder(method):
    model, options = make_case(method, "t5", lora=True)
    assert_same_loss(method, model, make_examples("t5", 5), **options)


def test_a_completion_with_unlabelled_tokens_and_a_model_with_no_pad_token():
    """As a chat template's newline after the end of a turn, or a later turn of the user's."""
    examples = make_examples("llama", 5)[1:]
    for example in examples:
        example["labels"][-2] = -100
        example["input_ids"].append(5)
        example["labels"].append(-100)
    assert_same_loss("crossconst", make_model("llama", pad_token_id=None), examples)


def test_one_example_needs_no_attention_mask():
    examples = make_examples("llama", 3)[2:]
    batch = collate_with_copies(examples) | {"attention_mask": None}
    assert_same_loss("crossconst", make_model("llama"), examples, batch=batch)


def test_a_copy_prompt_that_is_the_prompt_gives_no_kl():
    examples = make_examples("gemma2", 5)
    for example in examples:
        example["copy_prompt_ids"] = example["input_ids"][: example["labels"].count(-100)]
    model = make_model("gemma2")
    batch = collate_with_copies(examples)
    loss, stats = compute_crossconst_loss(model, batch, return_stats=True)
    assert abs(stats.kl) < 1e-5
    del batch["copy_prompt_ids"]
    assert_near(loss, model(**batch).loss, 5e-6)


@pytest.mark.parametrize("language_first", [True, False])
@pytest.mark.parametrize("family", ["mbart-25", "mbart-50", "t5"])
def test_the_language_token_can_be_stated(family, language_first):
    assert_same_loss("crossconst", make_model(family), make_examples(family, 3), language_first=language_first)


def test_given_decoder_inputs_and_activation_checkpointing():
    model = make_model("marian")
    examples = make_examples("marian", 4)
    wanted = gradient(model, textbook("crossconst", model, examples).loss)
    batch = collate_with_copies(examples)
    batch["decoder_input_ids"] = model.prepare_decoder_input_ids_from_labels(batch["labels"])
    batch["decoder_attention_mask"] = batch["labels"] != -100
    model.gradient_checkpointing_enable()
    assert_near(gradient(model, compute_crossconst_loss(model, batch)), wanted, 2e-5)


def test_rdrop_draws_the_dropout_that_the_doubled_batch_would():
    """So the check of the head, which runs the model first, has left the generator as it was."""
    model = make_model("llama", attention_dropout=0.3)
    batch = collate_with_copies(make_examples("llama", 5))
    torch.manual_seed(5)
    loss = compute_rdrop_loss(model, batch, alpha=2.0)

    torch.manual_seed(5)
    logits = model(batch["input_ids"].repeat(2, 1), batch["attention_mask"].repeat(2, 1)).logits
    target = batch["labels"][:, 1:]
    p, q = (half[:, :-1][target != -100] for half in logits.chunk(2))
    ce = sum(F.cross_entropy(side, target[target != -100]) for side in (p, q))
    assert_near(loss, ce + (kl(p, q) + kl(q, p)).mean(), 5e-6)


@pytest.mark.parametrize("beta", [0.0, 1.0])
@pytest.mark.parametrize(("student", "teacher"), [("cohere", "gemma2"), ("gemma2", "cohere"), ("llama", "phi")])
def test_a_teacher_of_another_family(student, teacher, beta):
    model = make_model(student)
    assert_same_loss("distillation", model, make_examples(student, 5), teacher=make_teacher(teacher), beta=beta)


@pytest.mark.parametrize("fuse", [True, False])
def test_a_teacher_in_bfloat16_keeps_its_mode_and_gets_no_gradient(fuse):
    model = make_model("llama")
    teacher = make_teacher("llama").bfloat16()
    examples = make_examples("llama", 5)
    loss = compute("distillation", model, collate_with_copies(examples), teacher=teacher, fuse=fuse)
    assert_near(loss, textbook("distillation", model, examples, teacher=teacher).loss, 2**-8)
    loss.backward()
    assert all(weight.grad is None for weight in teacher.parameters())
    assert all(module.training for module in teacher.modules())


def test_distillation_of_examples_packed_into_one_row():
    examples = make_examples("llama", 5)
    batch = {key: torch.tensor([[n for each in examples for n in each[key]]]) for key in ("input_ids", "labels")}
    batch["position_ids"] = torch.cat([torch.arange(len(each["labels"])) for each in examples])[None]
    model, options = make_case("distillation", "llama")
    assert_same_loss("distillation", model, examples, batch=batch, **options)


@pytest.mark.parametrize("method", METHODS)
def test_a_loss_for_each_token(method):
    model, options = make_case(method, "gemma2")
    examples = make_examples("gemma2", 3)
    losses = compute(method, model, collate_with_copies(examples), reduction="none", **options)
    last = examples[-1]
    labelled = [t for t, label in enumerate(last["labels"][1:]) if label != -100]
    assert losses[-1].nonzero().flatten().tolist() == labelled
    wanted = textbook(method, model, [last], **options).loss
    assert_near(gradient(model, losses[-1, labelled].mean()), gradient(model, wanted), 2e-5)


@pytest.mark.parametrize("fuse", [True, False])
def test_a_routers_loss_is_added_as_the_model_adds_it(fuse):
    model = make_model("mixtral")
    batch = collate_with_copies(make_examples("mixtral", 5))
    del batch["copy_prompt_ids"]
    own = model(**batch)
    assert own.aux_loss > 0.1
    only_ce = functools.partial(
        compute, "distillation", model, batch, teacher=make_teacher("llama"), alpha=0, fuse=fuse
    )
    assert_near(only_ce(), own.loss, 5e-6)
    assert_near(gradient(model, only_ce()), gradient(model, own.loss), 2e-5)

    tokens = (batch["labels"] != -100).sum()
    assert_near(only_ce(normalizer=2 * tokens), own.loss / 2, 5e-6)
    assert_near(only_ce(reduction="sum"), own.loss * tokens, 5e-6)
    assert_near(only_ce(reduction="none").sum(), own.loss * tokens, 5e-6)


def test_hosts_are_imported_only_when_used():
    code = (
        "import sys, mnmt.integrations.fairseq; assert not {'transformers', 'fairseq'} & set(sys.modules); "
        "sys.modules['transformers'] = None; import mnmt.integrations.transformers"
    )
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert 'needs the "transformers" extra' in result.stderr
