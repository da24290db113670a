"""Small random transformers models of each family, and data in their formats."""

import peft
import torch
import transformers
from torch import nn
from torch.nn.utils.rnn import pad_sequence

VOCAB, PAD, EOS, LANGUAGE, TAG = 48, 1, 2, 46, 47
_BART = {
    "d_model": 16, "encoder_layers": 1, "decoder_layers": 1, "encoder_attention_heads": 2, "decoder_attention_heads": 2,
    "encoder_ffn_dim": 32, "decoder_ffn_dim": 32, "dropout": 0.0, "attention_dropout": 0.0, "encoder_layerdrop": 0.0,
    "decoder_layerdrop": 0.0, "init_std": 0.3, "max_position_embeddings": 64,
}  # fmt: skip
_T5 = {"d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2, "dropout_rate": 0.0}
ENCODER_DECODERS = {
    "mbart-25": ("mbart", _BART),
    "mbart-50": ("mbart", _BART),
    "m2m100": ("m2m_100", _BART | {"decoder_start_token_id": EOS}),
    "marian": ("marian", _BART | {"decoder_start_token_id": PAD, "decoder_vocab_size": VOCAB}),
    "t5": ("t5", _T5 | {"decoder_start_token_id": PAD}),
    "t5-v1.1": ("t5", _T5 | {"decoder_start_token_id": PAD, "tie_word_embeddings": False}),
    "mt5": ("mt5", _T5 | {"decoder_start_token_id": PAD}),
}
LANGUAGE_FIRST = ("mbart-50", "m2m100")

_LLAMA = {
    "hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2,
    "num_key_value_heads": 1, "head_dim": 8, "initializer_range": 0.3,
}  # fmt: skip
CAUSAL_LMS = {
    "llama": ("llama", _LLAMA),
    "qwen": ("qwen2", _LLAMA | {"tie_word_embeddings": True}),
    "gemma2": ("gemma2", _LLAMA | {"final_logit_softcapping": 2.0}),  # low enough to bend these logits
    "cohere": ("cohere", _LLAMA | {"logit_scale": 0.4}),
}
_OTHERS = {
    "granite": ("granite", _LLAMA | {"logits_scaling": 3.0}),  # divides
    "phi": ("phi", _LLAMA),  # its output layer has a bias
    "gpt2": ("gpt2", {"n_embd": 16, "n_layer": 1, "n_head": 2, "resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}),
    "bart-decoder": ("bart", _BART),  # its positions are learned, and it takes no position_ids
    "mixtral": ("mixtral", _LLAMA | {"output_router_logits": True, "router_aux_loss_coef": 0.5}),
    "nllb-moe": ("nllb-moe", _BART | {"num_experts": 2, "encoder_sparse_step": 1, "decoder_sparse_step": 1}),
}  # fmt: skip
_FAMILIES = ENCODER_DECODERS | CAUSAL_LMS | _OTHERS


def is_causal(family):
    return family not in (*ENCODER_DECODERS, "nllb-moe")


def make_model(family, seed=1, **changes):
    """It has no dropout, unless `changes` give it some."""
    torch.manual_seed(seed)
    model_type, settings = _FAMILIES[family]
    tokens = {"vocab_size": VOCAB, "pad_token_id": PAD, "eos_token_id": EOS, "bos_token_id": 0}
    config = transformers.AutoConfig.for_model(model_type, **(tokens | settings | changes))
    auto = transformers.AutoModelForCausalLM if is_causal(family) else transformers.AutoModelForSeq2SeqLM
    model = auto.from_config(config)
    for bias in (getattr(model, "final_logits_bias", None), model.lm_head.bias):
        if bias is not None:
            nn.init.normal_(bias)
    return model.train()


def make_teacher(family, **changes):
    """Of another width than `make_model`'s, and with dropout that distillation must turn off."""
    if family in ("gpt2", "bart-decoder"):
        return make_model(family, seed=3, **changes)
    if is_causal(family):
        return make_model(family, seed=3, hidden_size=32, head_dim=16, attention_dropout=0.5, **changes)
    dropout = "dropout_rate" if "t5" in family else "dropout"
    return make_model(family, seed=3, d_model=24, **{dropout: 0.5}, **changes)


def with_lora(model, modules="all-linear", **settings):
    """The adapters are random, so that they change the model and all get a gradient."""
    task = "SEQ_2_SEQ_LM" if model.config.is_encoder_decoder else "CAUSAL_LM"
    config = peft.LoraConfig(task_type=task, target_modules=modules, **({"init_lora_weights": False} | settings))
    return peft.get_peft_model(model, config)


def with_fixed_dropout(model):
    """The second half of every batch loses the same features, so R-Drop has one right value however it is batched."""

    def drop(_module, _inputs, embedded):
        mask = torch.ones_like(embedded)
        mask[len(mask) // 2 :, :, ::4] = 0
        return embedded * mask

    for module in model.modules():
        if isinstance(module, nn.Embedding) and module.num_embeddings == VOCAB:
            module.register_forward_hook(drop)
    return model


def make_examples(family, count):
    """The source, the target and the copy's source all vary in length, each its own way."""
    generator = torch.Generator().manual_seed(2)
    examples = []
    for i in range(count):
        x, y, y_as_source = (
            torch.randint(4, 40, (n,), generator=generator).tolist() for n in (2 + i % 3, 1 + 3 * i % 7, 1 + 2 * i % 5)
        )
        example = {"input_ids": [TAG, *x, EOS]}
        if is_causal(family):
            prompt = [TAG, *x, LANGUAGE]
            example = {
                "input_ids": [*prompt, *y, EOS],
                "labels": [-100] * len(prompt) + [*y, EOS],
                "copy_prompt_ids": [TAG, *y_as_source, LANGUAGE],
            }
        elif family == "mbart-25":
            example["labels"] = [*y, EOS, LANGUAGE]
        elif family in LANGUAGE_FIRST:
            example["labels"] = [LANGUAGE, *y, EOS]
        else:
            example |= {"labels": [*y, EOS], "copy_input_ids": [TAG, *y_as_source, EOS]}
        examples.append(example)
    return examples


def collate(examples, side="right"):
    """Like DataCollatorForSeq2Seq, it cannot pad a column that it does not know."""
    assert all(set(example) == {"input_ids", "labels"} for example in examples)

    def padded(key, fill):
        rows = [torch.tensor(example[key]) for example in examples]
        return pad_sequence(rows, batch_first=True, padding_value=fill, padding_side=side)

    source = padded("input_ids", PAD)
    return {"input_ids": source, "attention_mask": (source != PAD).long(), "labels": padded("labels", -100)}


def flat(tensors):
    return torch.cat([tensor.detach().flatten() for tensor in tensors])


def trainable(model):
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def gradient(model, loss):
    return flat(torch.autograd.grad(loss, trainable(model), materialize_grads=True))
