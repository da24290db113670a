"""The families of transformers' models that mnmt can be: each is a network and a tokenizer."""

import dataclasses
from typing import Literal

from mnmt.data.vocabulary_extras import Style
from mnmt.model.tags import Scheme
from mnmt.support.settings import Settings

#: Our settings, and the one or two keys of their configuration that each stands for, in every family.
CONFIG_KEYS = {
    "width": ["d_model"],
    "heads": ["encoder_attention_heads", "decoder_attention_heads"],
    "ffn": ["encoder_ffn_dim", "decoder_ffn_dim"],
    "encoder_layers": ["encoder_layers"],
    "decoder_layers": ["decoder_layers"],
    "dropout": ["dropout"],
    "activation": ["activation_function"],
    "scale_embedding": ["scale_embedding"],
}


@dataclasses.dataclass(frozen=True)
class Network:
    """What one of their model classes fixes."""

    model_type: str  # in config.json
    architecture: str  # the class
    norm: Literal["pre", "post"]
    embedding_norm: bool
    #: "learned" is a trained table. "frozen" is a table too, which has Marian's sinusoids unless the checkpoint says
    #: otherwise. "fairseq" is that library's sinusoids, which are never stored.
    positions: Literal["learned", "frozen", "fairseq"]
    unused_positions: int = 0  # at the start of its tables
    has_output_bias: bool = True


@dataclasses.dataclass(frozen=True)
class Family:
    """A network, with the tokenizer that gives it its pieces and tags."""

    name: str
    network: Network
    tokenizer: str  # the class
    style: Style
    schemes: tuple[Scheme, ...]  # where its tags can go. A checkpoint has the first, unless it says otherwise


_MBART = Network("mbart", "MBartForConditionalGeneration", "pre", True, "learned", unused_positions=2)
_M2M100 = Network("m2m_100", "M2M100ForConditionalGeneration", "pre", False, "fairseq", has_output_bias=False)
_MARIAN = Network("marian", "MarianMTModel", "post", False, "frozen")
_PEGASUS = Network("pegasus", "PegasusForConditionalGeneration", "pre", False, "frozen")

FAMILIES = [
    Family("mBART-25", _MBART, "MBartTokenizer", "mbart", ("mbart25",)),
    Family("mBART-50", _MBART, "MBart50Tokenizer", "mbart", ("mbart50",)),
    Family("NLLB", _M2M100, "NllbTokenizer", "nllb", ("mbart50",)),
    Family("M2M100", _M2M100, "M2M100Tokenizer", "m2m100", ("mbart50",)),
    # mnmt's own models go out as one of these three. Marian's tokenizer runs any sentencepiece model as it is.
    Family("Marian", _MARIAN, "MarianTokenizer", "marian", ("marian", "target", "mbart50")),
    Family("Pegasus", _PEGASUS, "MarianTokenizer", "marian", ("marian", "target", "mbart50")),
    Family("mBART", _MBART, "MarianTokenizer", "marian", ("target", "mbart50")),
]


class Remarks(Settings):
    """What an export adds to config.json under the key "mnmt", since transformers has no place for it."""

    tags: Scheme | None = None
    directions: list[str] | None = None
    untagged: str | None = None
