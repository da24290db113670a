"""Small random transformers models of each family, data in their formats, and the loss written out by hand."""

import torch
import torch.nn.functional as F
import transformers
from torch.nn.utils.rnn import pad_sequence

VOCAB, PAD, EOS, LANGUAGE, TAG = 48, 1, 2, 46, 47
_BART = {
    "d_model": 16, "encoder_layers": 1, "decoder_layers": 1, "encoder_attention_heads": 2, "decoder_attention_heads": 2,
    "encoder_ffn_dim": 32, "decoder_ffn_dim": 32, "dropout": 0.0, "attention_dropout": 0.0, "encoder_layerdrop": 0.0,
    "decoder_layerdrop": 0.0, "init_std": 0.3, "max_position_embeddings": 64,
}  # fmt: skip
_T5 = {"d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2, "dropout_rate": 0.0}
CONFIGS = {
    "mbart-25": (transformers.MBartConfig, _BART),
    "mbart-50": (transformers.MBartConfig, _BART),
    "m2m100": (transformers.M2M100Config, _BART | {"decoder_start_token_id": EOS}),
    "marian": (transformers.MarianConfig, _BART | {"decoder_start_token_id": PAD, "decoder_vocab_size": VOCAB}),
    "t5": (transformers.T5Config, _T5 | {"decoder_start_token_id": PAD}),
    "t5-v1.1": (transformers.T5Config, _T5 | {"decoder_start_token_id": PAD, "tie_word_embeddings": False}),
    "mt5": (transformers.MT5Config, _T5 | {"decoder_start_token_id": PAD}),
}
LANGUAGE_FIRST = ("mbart-50", "m2m100")


def make_model(family):
    torch.manual_seed(1)
    config, settings = CONFIGS[family]
    model = transformers.AutoModelForSeq2SeqLM.from_config(
        config(vocab_size=VOCAB, pad_token_id=PAD, eos_token_id=EOS, **settings)
    )
    if hasattr(model, "final_logits_bias"):
        model.final_logits_bias.normal_()
    return model.train()


def make_examples(family, count):
    generator = torch.Generator().manual_seed(2)
    examples = []
    for i in range(count):
        x, y, y_as_source = (
            torch.randint(4, 40, (n,), generator=generator).tolist() for n in (2 + i % 3, 1 + 3 * i % 7, 2 + i % 5)
        )
        example = {"input_ids": [TAG, *x, EOS]}
        if family == "mbart-25":
            example["labels"] = [*y, EOS, LANGUAGE]
        elif family in LANGUAGE_FIRST:
            example["labels"] = [LANGUAGE, *y, EOS]
        else:
            example |= {"labels": [*y, EOS], "copy_input_ids": [TAG, *y_as_source, EOS]}
        examples.append(example)
    return examples


def collate(examples):
    """Like DataCollatorForSeq2Seq, it cannot pad a column that it does not know."""
    assert all(set(example) == {"input_ids", "labels"} for example in examples)
    source, labels = (
        pad_sequence([torch.tensor(example[key]) for example in examples], batch_first=True, padding_value=fill)
        for key, fill in (("input_ids", PAD), ("labels", -100))
    )
    return {"input_ids": source, "attention_mask": (source != PAD).long(), "labels": labels}


def textbook(model, family, examples, alpha=0.25, label_smoothing=0.0, detach_paired=False):
    """One sentence at a time, with no padding, through the model's own handling of labels."""
    total = 0
    for example in examples:
        labels = torch.tensor([example["labels"]], device=model.device)
        log_p, log_q = (
            model(input_ids=torch.tensor([source], device=model.device), labels=labels).logits[0].log_softmax(-1)
            for source in (example["input_ids"], example.get("copy_input_ids", example["labels"]))
        )
        kl = (log_p.exp() * (log_p - (log_q.detach() if detach_paired else log_q))).sum(-1)
        total += F.cross_entropy(log_p, labels[0], label_smoothing=label_smoothing, reduction="sum")
        total += alpha * kl[int(family in LANGUAGE_FIRST) :].sum()
    return total / sum(len(example["labels"]) for example in examples)


def flat(tensors):
    return torch.cat([tensor.detach().flatten() for tensor in tensors])


def trainable(model):
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def gradient(model, loss):
    return flat(torch.autograd.grad(loss, trainable(model), materialize_grads=True))
