"""Writes a model in CTranslate2's format."""

from pathlib import Path
from typing import Any

import torch
from torch import nn

from mnmt.data.vocabulary import PAD
from mnmt.model.folder import Model
from mnmt.model.positions import sinusoids
from mnmt.model.tags import tags_source
from mnmt.model.transformer import ModelSettings
from mnmt.support import storage
from mnmt.support.errors import MnmtError, import_extra

_POSITIONS = 1024  # CTranslate2 takes inputs this long by default, and fails on a position that has no row
_RULED_OUT = -1e4  # the bias of a piece that our own search never outputs. It stays finite in float16


def export(folder: Path, out: Path, quantization: str | None = None) -> None:
    """Converts the model in `folder`. `quantization` is one of CTranslate2's types, such as int8."""
    import_extra("ctranslate2", "export")
    storage.check_output_folder(out)
    model = Model.load(folder)
    spec = specification(model.network, model.vocabulary.pieces, model.never_output())
    try:
        spec.optimize(quantization=quantization)
    except ValueError as error:
        raise MnmtError(str(error)) from None
    with storage.replacing(out) as partial:
        partial.mkdir()
        spec.save(str(partial))
        vocabulary = model.vocabulary.for_export()
        vocabulary.save(partial)
        if vocabulary.splitters is not None:  # then vocabulary.model only lists the pieces
            (partial / "source.spm").write_bytes(vocabulary.splitters.source)
            (partial / "target.spm").write_bytes(vocabulary.splitters.target)


def specification(network: Any, pieces: list[str], never_output: list[int]) -> Any:
    """CTranslate2's description of the network, with its weights. It freezes the network's parameters."""
    ctranslate2 = import_extra("ctranslate2", "export")
    network.requires_grad_(False)  # or its weights have no .numpy()
    settings = network.settings
    if settings.dispos:
        raise MnmtError(f"the model has dispos = {settings.dispos}, but every layer of CTranslate2 has its residual")
    spec = ctranslate2.specs.TransformerSpec.from_config(
        (settings.encoder_layers, settings.decoder_layers),
        settings.heads,
        pre_norm=settings.norm == "pre",
        activation=getattr(ctranslate2.specs.Activation, settings.activation.upper()),
        layernorm_embedding=settings.embedding_norm,
    )

    embedding = network.embedding.weight.numpy()
    spec.encoder.embeddings[0].weight = embedding
    spec.decoder.embeddings.weight = embedding
    spec.decoder.projection.weight = embedding
    never = torch.tensor(never_output)
    bias = network.output_bias if settings.output_bias else torch.zeros(len(embedding))
    spec.decoder.projection.bias = bias.index_fill(0, never, _RULED_OUT).numpy()

    _copy_stack(spec.encoder, settings, entry=network.encoder_input, layers=network.encoder, norm=network.encoder_norm)
    _copy_stack(spec.decoder, settings, entry=network.decoder_input, layers=network.decoder, norm=network.decoder_norm)
    for to, layer in zip(spec.decoder.layer, network.decoder, strict=True):
        _copy_block(to.attention, to.attention.linear, layer.cross, [layer.cross.q, layer.cross.kv])

    spec.register_source_vocabulary(pieces)
    spec.register_target_vocabulary(pieces)
    spec.config.bos_token = "</s>"
    # With mBART's tags the caller places the source's </s>, and gives the target's tag as a prefix.
    spec.config.decoder_start_token = {"mbart25": None, "marian": pieces[PAD]}.get(settings.tags, "</s>")
    spec.config.add_source_eos = not tags_source(settings.tags)
    spec.config.layer_norm_epsilon = network.encoder[0].ffn.norm.eps
    spec.validate()
    return spec


def _copy_stack(stack: Any, settings: ModelSettings, *, entry: Any, layers: Any, norm: nn.LayerNorm) -> None:
    """Copies what the encoder and the decoder both have: positions, norms, self-attention and feed-forward blocks."""
    length = max(len(entry.positions), _POSITIONS)
    if settings.learned_positions:
        rows = torch.arange(length).clamp(max=len(entry.positions) - 1)  # the last row repeats
        table = entry.positions[rows]
    else:
        table = sinusoids(length, settings.width, settings.sinusoids)
    stack.position_encodings.encodings = table.numpy()
    stack.scale_embeddings = settings.scale_embedding

    if settings.embedding_norm:
        _copy_norm(stack.layernorm_embedding, entry.norm)
    if settings.norm == "pre":
        _copy_norm(stack.layer_norm, norm)
    for to, layer in zip(stack.layer, layers, strict=True):
        _copy_block(to.self_attention, to.self_attention.linear, layer.attention, [layer.attention.qkv])
        _copy_block(to.ffn, [to.ffn.linear_0, to.ffn.linear_1], layer.ffn, [layer.ffn.up])


def _copy_block(to: Any, linears: list[Any], block: Any, inputs: list[nn.Linear]) -> None:
    """Copies a block's norm into `to`, and its `inputs` and then its `out` layer into `linears`."""
    _copy_norm(to.layer_norm, block.norm)
    for spec, linear in zip(linears, [*inputs, block.out], strict=True):
        spec.weight = linear.weight.numpy()
        spec.bias = linear.bias.numpy()


def _copy_norm(to: Any, norm: nn.LayerNorm) -> None:
    to.gamma = norm.weight.numpy()
    to.beta = norm.bias.numpy()
