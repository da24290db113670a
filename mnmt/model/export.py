"""Writes a model in CTranslate2's format."""

from pathlib import Path
from typing import Any

import torch
from torch import nn

from mnmt import storage
from mnmt.errors import MnmtError, import_extra
from mnmt.model.folder import Model
from mnmt.model.transformer import sinusoids

_POSITIONS = 1024  # CTranslate2 takes inputs this long by default, and fails on a position that has no row


def export(folder: Path, out: Path, quantization: str | None = None) -> None:
    import_extra("ctranslate2", "export")
    storage.refuse_to_overwrite(out)
    model = Model.load(folder)
    spec = specification(model.network, model.vocabulary.pieces, model.vocabulary.never_output())
    try:
        spec.optimize(quantization=quantization)
    except ValueError as error:
        raise MnmtError(str(error)) from None
    with storage.replacing(out) as partial:
        partial.mkdir()
        spec.save(str(partial))
        model.vocabulary.save(partial)


def specification(network: Any, pieces: list[str], never_output: list[int]) -> Any:
    ctranslate2, settings = import_extra("ctranslate2", "export"), network.requires_grad_(False).settings
    spec = ctranslate2.specs.TransformerSpec.from_config(
        (settings.encoder_layers, settings.decoder_layers),
        settings.heads,
        pre_norm=settings.norm == "pre",
        activation=getattr(ctranslate2.specs.Activation, settings.activation.upper()),
        layernorm_embedding=settings.embedding_norm,
    )

    embedding = network.embedding.weight.numpy()
    spec.encoder.embeddings[0].weight = spec.decoder.embeddings.weight = spec.decoder.projection.weight = embedding
    # The bias rules out the pieces that our own search never outputs. It stays finite in float16.
    never = torch.tensor(never_output)
    bias = network.output_bias if settings.output_bias else torch.zeros(len(embedding))
    spec.decoder.projection.bias = bias.index_fill(0, never, -1e4).numpy()
    for stack, entry, layers, norm in (
        (spec.encoder, network.encoder_input, network.encoder, network.encoder_norm),
        (spec.decoder, network.decoder_input, network.decoder, network.decoder_norm),
    ):
        rows = torch.arange(max(len(entry.positions), _POSITIONS)).clamp(max=len(entry.positions) - 1)
        table = entry.positions[rows] if settings.learned_positions else sinusoids(len(rows), settings.width)
        stack.position_encodings.encodings, stack.scale_embeddings = table.numpy(), settings.scale_embedding
        if settings.embedding_norm:
            _copy_norm(stack.layernorm_embedding, entry.norm)
        if settings.norm == "pre":
            _copy_norm(stack.layer_norm, norm)
        for to, layer in zip(stack.layer, layers, strict=True):
            _copy_block(to.self_attention, to.self_attention.linear, layer.attention, [layer.attention.qkv])
            _copy_block(to.ffn, [to.ffn.linear_0, to.ffn.linear_1], layer.ffn, [layer.ffn.up])
            if stack is spec.decoder:
                _copy_block(to.attention, to.attention.linear, layer.cross, [layer.cross.q, layer.cross.kv])

    spec.register_source_vocabulary(pieces)
    spec.register_target_vocabulary(pieces)
    spec.config.bos_token = "</s>"
    # With mBART's tags the caller places the source's </s>, and gives the target's tag as a prefix.
    spec.config.decoder_start_token = None if settings.tags == "mbart25" else "</s>"
    spec.config.add_source_eos = settings.tags == "target"
    spec.config.layer_norm_epsilon = network.encoder[0].ffn.norm.eps
    spec.validate()
    return spec


def _copy_block(to: Any, linears: list[Any], block: Any, inputs: list[nn.Linear]) -> None:
    _copy_norm(to.layer_norm, block.norm)
    for spec, linear in zip(linears, [*inputs, block.out], strict=True):
        spec.weight, spec.bias = linear.weight.numpy(), linear.bias.numpy()


def _copy_norm(to: Any, norm: nn.LayerNorm) -> None:
    to.gamma, to.beta = norm.weight.numpy(), norm.bias.numpy()
