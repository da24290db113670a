"""Our Transformer and transformers' at the same sizes, for the training and decoding benchmarks."""

import dataclasses
from collections.abc import Sequence

import numpy as np
import torch
import transformers
from torch.nn.utils.rnn import pad_sequence

from measure import DEVICE
from mnmt.data.vocabulary import EOS, PAD
from mnmt.model.transformer import ModelSettings, Transformer

MAX_LENGTH = 126
torch.backends.cuda.enable_cudnn_sdp(False)  # it compiles each new shape, which would hold the peer back on an H100


@dataclasses.dataclass(frozen=True)
class Size:
    settings: ModelSettings
    vocab: int
    mean_length: int  # pieces in a sentence


SIZES = {
    "Multi30k size": Size(ModelSettings(width=128, heads=4, ffn=512, encoder_layers=3, decoder_layers=2), 4000, 17),
    "Transformer-base": Size(ModelSettings(norm="post"), 32_000, 24),
}


def nllb(layers: int = 12, width: int = 1024, ffn: int = 4096, vocab: int = 256_206) -> Size:
    """By default NLLB-600M's."""
    return Size(ModelSettings(width=width, heads=16, ffn=ffn, encoder_layers=layers, decoder_layers=layers), vocab, 24)


MBART = ModelSettings(
    width=1024, heads=16, ffn=4096, encoder_layers=12, decoder_layers=1, activation="gelu", learned_positions=1024,
    embedding_norm=True, tags="mbart25",
)  # fmt: skip
#: Only the encoders run, so mBART's decoder and vocabulary are left small.
ENCODER_SIZES = {"Multi30k size": SIZES["Multi30k size"], "mBART": Size(MBART, 4000, 24)}


def padded(rows: list[tuple[Sequence[int], ...]], fill: int = PAD) -> torch.Tensor:
    """For the peer. Each row is given in parts."""
    return pad_sequence([torch.from_numpy(np.concatenate(row)) for row in rows], True, fill).to(DEVICE)


def make_models(size: Size) -> tuple[Transformer, transformers.PreTrainedModel]:
    return make_network(size), make_peer(size)


def make_network(size: Size) -> Transformer:
    return Transformer(size.settings, size.vocab, MAX_LENGTH).to(DEVICE)


def make_peer(size: Size) -> transformers.PreTrainedModel:
    """M2M100 is transformers' pre-norm model with sinusoidal positions, and Marian its post-norm one."""
    s = size.settings
    kind = transformers.M2M100Config if s.norm == "pre" else transformers.MarianConfig
    kind = transformers.MBartConfig if s.learned_positions else kind
    config = kind(
        vocab_size=size.vocab, d_model=s.width, encoder_layers=s.encoder_layers, decoder_layers=s.decoder_layers,
        encoder_attention_heads=s.heads, decoder_attention_heads=s.heads, encoder_ffn_dim=s.ffn, decoder_ffn_dim=s.ffn,
        activation_function=s.activation, dropout=s.dropout, attention_dropout=0.0, encoder_layerdrop=0.0,
        decoder_layerdrop=0.0, scale_embedding=True, pad_token_id=PAD, eos_token_id=EOS, decoder_start_token_id=EOS,
    )  # fmt: skip
    return transformers.AutoModelForSeq2SeqLM.from_config(config, attn_implementation="sdpa").to(DEVICE)
