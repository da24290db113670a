"""Small random checkpoints that transformers saves, laid out as the published ones are."""

import functools
import io
import json

import sentencepiece
import torch
import transformers
from transformers.models.nllb.tokenization_nllb import FAIRSEQ_LANGUAGE_CODES as NLLB_CODES
from transformers.tokenization_utils_base import generate_merges

from mnmt.data.vocabulary_extras import model_proto

FAIRSEQ_FIRST = ["<s>", "<pad>", "</s>", "<unk>"]
SHAPE = {
    "d_model": 16,
    "encoder_layers": 2,
    "decoder_layers": 3,
    "encoder_attention_heads": 2,
    "decoder_attention_heads": 2,
    "encoder_ffn_dim": 24,
    "decoder_ffn_dim": 24,
    "max_position_embeddings": 48,
    "scale_embedding": True,
}


@functools.cache
def learn(corpus, languages, kind, normalization="nmt_nfkc"):
    """A sentencepiece model's bytes."""
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        input=[str(corpus / f"train.{language}") for language in languages.split()],
        model_writer=model,
        model_type=kind,
        normalization_rule_name=normalization,
        vocab_size=200,
        hard_vocab_limit=False,
        num_threads=1,
        minloglevel=2,
    )
    return model.getvalue()


def pieces_of(serialized):
    return [each.piece for each in model_proto(serialized).pieces[3:]]


def numbered(pieces):
    return {piece: number for number, piece in enumerate(pieces)}


def edit_json(path, **changes):
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | changes))


def save(config, folder, has_bias, **generation):
    torch.manual_seed(0)
    model = transformers.AutoModelForSeq2SeqLM.from_config(config)
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:  # Marian's positions do not
                parameter += 0.3 * torch.randn_like(parameter)
        if has_bias:
            model.final_logits_bias += 0.3 * torch.randn_like(model.final_logits_bias)
    model.generation_config.update(**generation)
    model.save_pretrained(folder)


def mbart(corpus, folder, tokenizer_class):
    """The tokenizer is a sentencepiece model alone."""
    (folder / "sentencepiece.bpe.model").write_bytes(learn(corpus, "en de fr", "unigram"))
    edit_json(folder / "tokenizer_config.json", tokenizer_class=tokenizer_class)
    is_50 = "50" in tokenizer_class
    rows = len(getattr(transformers, tokenizer_class).from_pretrained(folder))
    shape = SHAPE | {"scale_embedding": is_50, "activation_function": "relu" if is_50 else "gelu"}
    save(transformers.MBartConfig(vocab_size=rows, **shape), folder, has_bias=is_50)


def nllb(corpus, folder):
    """The embedding has two rows more than the tokenizer has pieces."""
    model = learn(corpus, "en de fr", "bpe")
    learnt = FAIRSEQ_FIRST + pieces_of(model)
    tokenizer = transformers.NllbTokenizer(
        vocab=numbered([*learnt, *NLLB_CODES, "<mask>"]),
        merges=generate_merges(numbered(learnt)),
        _spm_precompiled_charsmap=model_proto(model).normalizer_spec.precompiled_charsmap,
    )
    tokenizer.save_pretrained(folder)
    save(transformers.M2M100Config(vocab_size=len(tokenizer) + 2, **SHAPE), folder, has_bias=False)


def m2m100(corpus, folder):
    """vocab.json has an order of its own, lacks some pieces, and has some of U+0000. Tags and 8 spare rows follow."""
    model = learn(corpus, "en de fr", "bpe", "identity")
    pieces = FAIRSEQ_FIRST + sorted(piece for number, piece in enumerate(pieces_of(model)) if number % 30 != 20)
    pieces.insert(9, "\0")
    pieces.append("\0\0\0")
    (folder / "sentencepiece.bpe.model").write_bytes(model)
    edit_json(folder / "vocab.json", **numbered(pieces))
    config = transformers.M2M100Config(vocab_size=len(pieces) + 108, **SHAPE)
    save(config, folder, has_bias=False, num_beams=3)


def marian(corpus, folder, is_tagged):
    """Each side has its own sentencepiece model. One piece has no row, and a character that neither knows has one.

    The bilingual one starts with `</s>`, as the older published models do. The other is in alphabetical order.
    """
    source = learn(corpus, "de fr" if is_tagged else "de", "unigram", "identity" if is_tagged else "nmt_nfkc")
    target = learn(corpus, "en fr" if is_tagged else "en", "unigram", "identity" if is_tagged else "nmt_nfkc")
    (folder / "source.spm").write_bytes(source)
    (folder / "target.spm").write_bytes(target)
    pieces = ["</s>", "<unk>", "☃", *dict.fromkeys(pieces_of(source) + pieces_of(target))]
    pieces.remove(pieces_of(source)[5])
    languages = {"source_lang": "de", "target_lang": "en"}
    if is_tagged:
        pieces = sorted([*pieces, "<s>", ">>eng<<", ">>fra<<", ">>deu<<"])
        languages = {"source_lang": "deu+fra", "target_lang": "mul"}
    ids = numbered([*pieces, "<pad>"])
    edit_json(folder / "vocab.json", **ids)
    edit_json(folder / "tokenizer_config.json", **languages)
    config = transformers.MarianConfig(
        vocab_size=len(ids),
        activation_function="relu" if is_tagged else "swish",
        pad_token_id=ids["<pad>"],
        decoder_start_token_id=ids["<pad>"],
        eos_token_id=ids["</s>"],
        forced_eos_token_id=ids["</s>"],
        **SHAPE,
    )
    save(config, folder, has_bias=True, num_beams=4, bad_words_ids=[[ids["<pad>"]]])


WRITERS = {
    "mbart25": functools.partial(mbart, tokenizer_class="MBartTokenizer"),
    "mbart50": functools.partial(mbart, tokenizer_class="MBart50Tokenizer"),
    "nllb": nllb,
    "m2m100": m2m100,
    "marian": functools.partial(marian, is_tagged=False),
    "tagged marian": functools.partial(marian, is_tagged=True),
}
