"""The transformers drop-in, against the real host with small random models."""

import subprocess
import sys
import types
from pathlib import Path

import peft
import pytest
import torch
import transformers
from one_update import check_one_update, make_trainer
from small_models import CONFIGS, collate, gradient, make_examples, make_model, textbook

from mnmt.integrations.transformers import CopyCollator, CrossConSTTrainer, compute_crossconst_loss
from oracle import assert_near

pytestmark = pytest.mark.filterwarnings("error:mnmt:RuntimeWarning")
collate_with_copies = CopyCollator(collate)


def assert_same_loss(model, family, wrapped=None, fuse=True, **options):
    examples = make_examples(family, 5)
    loss = compute_crossconst_loss(
        model if wrapped is None else wrapped, collate_with_copies(examples), fuse=fuse, **options
    )
    wanted = textbook(model, family, examples, **options)
    assert_near(loss, wanted, 5e-6)
    assert_near(gradient(model, loss), gradient(model, wanted), 2e-5)


@pytest.mark.parametrize("fuse", [True, False])
@pytest.mark.parametrize("detach_paired", [False, True])
@pytest.mark.parametrize("family", CONFIGS)
def test_each_family(family, fuse, detach_paired):
    assert_same_loss(make_model(family), family, fuse=fuse, alpha=2.0, label_smoothing=0.1, detach_paired=detach_paired)


def test_the_models_own_output_layer_projects_nothing():
    model, shapes = make_model("mbart-50"), []
    with torch.nn.modules.module.register_module_forward_hook(
        lambda module, _, output: shapes.append(output.shape) if module is model.lm_head else None
    ):
        compute_crossconst_loss(model, collate(make_examples("mbart-50", 3)))
    assert shapes == [(6, 0, 48)]
    assert not model.lm_head._forward_pre_hooks


def test_the_language_token_can_be_stated():
    model, examples = make_model("mbart-50"), make_examples("mbart-50", 3)
    with_kl = compute_crossconst_loss(model, collate(examples), language_first=False)
    assert_near(with_kl, textbook(model, "mbart-25", examples), 5e-6)
    assert compute_crossconst_loss(model, collate(examples), language_first=True) < with_kl


def test_given_decoder_inputs_and_activation_checkpointing():
    model, examples = make_model("marian"), make_examples("marian", 4)
    wanted = gradient(model, textbook(model, "marian", examples))
    batch = collate_with_copies(examples)
    batch["decoder_input_ids"] = model.prepare_decoder_input_ids_from_labels(batch["labels"])
    batch["decoder_attention_mask"] = batch["labels"] != -100
    model.gradient_checkpointing_enable()
    assert_near(gradient(model, compute_crossconst_loss(model, batch)), wanted, 2e-5)


def with_lora(model, modules):
    return peft.get_peft_model(
        model, peft.LoraConfig(task_type="SEQ_2_SEQ_LM", target_modules=modules, init_lora_weights=False)
    )


def test_lora_elsewhere_is_fused():
    assert_same_loss(with_lora(make_model("t5"), ["q", "v"]), "t5")


@pytest.mark.filterwarnings("ignore:.*tie_word_embeddings")
def test_lora_on_the_output_layer_gets_the_logits_loss():
    with pytest.warns(RuntimeWarning, match="its lm_head is a peft"):
        assert_same_loss(with_lora(make_model("mbart-50"), ["q_proj", "lm_head"]), "mbart-50")


def test_whatever_may_change_the_logits_gets_the_logits_loss():
    class Tempered(transformers.T5ForConditionalGeneration):
        def forward(self, **inputs):
            output = super().forward(**inputs)
            output.logits = output.logits / 2
            return output

    model = make_model("t5")
    with pytest.warns(RuntimeWarning, match="Tempered has a forward of its own"):
        assert_same_loss(Tempered(model.config), "t5")
    patched = make_model("t5")
    patched.forward = lambda **inputs: types.SimpleNamespace(logits=type(patched).forward(patched, **inputs).logits / 2)
    with pytest.warns(RuntimeWarning, match="has a forward of its own"):
        assert_same_loss(patched, "t5")
    with pytest.warns(RuntimeWarning, match="it is compiled"):
        assert_same_loss(model, "t5", wrapped=torch.compile(model, backend="eager"))
    if not torch.cuda.is_available():
        with pytest.warns(RuntimeWarning, match="wrapped in DataParallel"):
            assert_same_loss(model, "t5", wrapped=torch.nn.DataParallel(model))
    model.lm_head.register_forward_hook(lambda _, __, logits: logits.tanh())
    with pytest.warns(RuntimeWarning, match="a hook"):
        assert_same_loss(model, "t5")


def test_what_it_cannot_handle_is_refused():
    examples = make_examples("mbart-50", 2)
    with pytest.raises(TypeError, match="second pass for Linear"):
        compute_crossconst_loss(torch.nn.Linear(2, 2), collate(examples))
    prompted = peft.get_peft_model(
        make_model("t5"), peft.PromptTuningConfig(task_type="SEQ_2_SEQ_LM", num_virtual_tokens=2)
    )
    with pytest.raises(TypeError, match="prompt learning"):
        compute_crossconst_loss(prompted, collate(examples))
    with pytest.raises(ValueError, match="T5ForConditionalGeneration needs copy_input_ids"):
        compute_crossconst_loss(make_model("t5"), collate(examples))
    with pytest.raises(ValueError, match="missing or unknown: labels, inputs_embeds"):
        compute_crossconst_loss(make_model("mbart-50"), collate(examples) | {"labels": None, "inputs_embeds": 1})


@pytest.mark.parametrize(("family", "batch_size", "accumulation"), [("t5", 8, 1), *((name, 3, 3) for name in CONFIGS)])
def test_accumulation_gives_one_large_batch(tmp_path, family, batch_size, accumulation):
    trainer = check_one_update(tmp_path, family, batch_size, accumulation)
    assert trainer.state.global_step == 1


def test_two_processes_give_one_large_batch(tmp_path):
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    launch += [
        "--rdzv-endpoint=127.0.0.1:0",
        "--local-addr=127.0.0.1",
        Path(__file__).with_name("one_update.py"),
        tmp_path,
    ]
    result = subprocess.run(launch, capture_output=True, text=True, timeout=300)
    assert result.stdout.count("checked on 2 processes") == 2, result.stderr


def test_mixed_precision_and_generation(tmp_path):
    model, examples = make_model("t5"), make_examples("t5", 4)
    wanted = textbook(model, "t5", examples, alpha=0.7).item()
    trainer = make_trainer(tmp_path, model, examples, bf16=True, predict_with_generate=True)
    assert trainer.train().training_loss == pytest.approx(wanted, rel=0.02)
    generated = model.eval().generate(
        collate([{"input_ids": examples[0]["input_ids"], "labels": [2]}])["input_ids"], max_length=5
    )
    assert trainer.predict(examples[:1], max_length=5).predictions[0, :5].tolist() == generated[0].tolist()


def test_the_collators_tokenizer_is_saved(tmp_path):
    model, tokenizer = make_model("t5"), transformers.T5Tokenizer(extra_ids=0)
    arguments = transformers.Seq2SeqTrainingArguments(tmp_path, use_cpu=True, report_to=[])
    CrossConSTTrainer(model, arguments, transformers.DataCollatorForSeq2Seq(tokenizer, model)).save_model()
    assert (tmp_path / "tokenizer_config.json").exists()


def test_hosts_are_imported_only_when_used():
    code = (
        "import sys, mnmt.integrations.fairseq; assert not {'transformers', 'fairseq'} & set(sys.modules); "
        "sys.modules['transformers'] = None; import mnmt.integrations.transformers"
    )
    assert (
        'needs the "transformers" extra'
        in subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    )
