"""Our weights under their names, and theirs under ours. All the families name their layers alike."""

from collections.abc import Iterator, Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

from mnmt.conversion.descriptions import Network
from mnmt.model.transformer import ModelSettings, Transformer

EMBEDDING = "model.shared.weight"
#: Their other uses of the embedding, which a checkpoint does not store where they are tied.
EMBEDDING_COPIES = ("model.encoder.embed_tokens", "model.decoder.embed_tokens", "lm_head")
OUTPUT_BIAS = "final_logits_bias"  # [1, V]
#: Their table of positions, by the name of our stack.
POSITIONS = {stack: f"model.{stack}.embed_positions.weight" for stack in ("encoder", "decoder")}

#: The modules of one of our layers, and those of theirs that each is the concatenation of.
_LAYER = {
    "attention.norm": ["self_attn_layer_norm"],
    "attention.qkv": ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
    "attention.out": ["self_attn.out_proj"],
    "ffn.norm": ["final_layer_norm"],
    "ffn.up": ["fc1"],
    "ffn.out": ["fc2"],
}
_CROSS_ATTENTION = {
    "cross.norm": ["encoder_attn_layer_norm"],
    "cross.q": ["encoder_attn.q_proj"],
    "cross.kv": ["encoder_attn.k_proj", "encoder_attn.v_proj"],
    "cross.out": ["encoder_attn.out_proj"],
}


def as_ours(theirs: Mapping[str, Tensor], kind: Network, settings: ModelSettings, rows: list[int]) -> dict[str, Tensor]:
    """Their state dict as ours. `rows` has their row for each of our pieces."""
    ours = {}
    for name, keys in _weight_names(settings):
        ours[name] = torch.cat([theirs[key] for key in keys])
    ours["embedding.weight"] = theirs[EMBEDDING][rows]
    if settings.output_bias:
        ours["output_bias"] = theirs[OUTPUT_BIAS][0, rows]
    if settings.learned_positions:
        for stack, key in POSITIONS.items():
            ours[f"{stack}_input.positions"] = theirs[key][kind.unused_positions :]
    return ours


def as_theirs(network: Transformer, kind: Network, rows: list[int]) -> dict[str, Tensor]:
    """What their checkpoint stores of this network. `rows` has our row for each of their pieces."""
    ours = network.state_dict()
    theirs: dict[str, Tensor] = {}
    for name, keys in _weight_names(network.settings):
        parts = [part.clone() for part in ours[name].chunk(len(keys))]  # safetensors takes no views
        theirs.update(zip(keys, parts, strict=True))
    theirs[EMBEDDING] = ours["embedding.weight"][rows]
    if kind.has_output_bias:
        theirs[OUTPUT_BIAS] = ours.get("output_bias", torch.zeros(len(rows)))[None, rows]
    if kind.positions != "fairseq":
        for stack, key in POSITIONS.items():
            table = getattr(network, f"{stack}_input").positions.detach()
            theirs[key] = F.pad(table, (0, 0, kind.unused_positions, 0))
    return theirs


def _weight_names(settings: ModelSettings) -> Iterator[tuple[str, list[str]]]:
    """Each weight and bias of our norms and linear layers, with those of theirs that it is the concatenation of."""
    stacks = {
        "encoder": _module_names("encoder", settings, settings.encoder_layers, _LAYER),
        "decoder": _module_names("decoder", settings, settings.decoder_layers, _LAYER | _CROSS_ATTENTION),
    }
    for stack, modules in stacks.items():
        for ours, keys in modules.items():
            for kind in ("weight", "bias"):
                yield f"{ours}.{kind}", [f"model.{stack}.{key}.{kind}" for key in keys]


def _module_names(
    stack: str, settings: ModelSettings, layers: int, of_a_layer: dict[str, list[str]]
) -> dict[str, list[str]]:
    """Our norms and linear layers in one stack, by their whole names, with theirs, by their names within the stack."""
    modules = {}
    if settings.embedding_norm:
        modules[f"{stack}_input.norm"] = ["layernorm_embedding"]
    if settings.norm == "pre":
        modules[f"{stack}_norm"] = ["layer_norm"]
    for layer in range(layers):
        for ours, keys in of_a_layer.items():
            modules[f"{stack}.{layer}.{ours}"] = [f"layers.{layer}.{key}" for key in keys]
    return modules
