"""The engine of a CPU: it hands a network's weights to the C++ decoder, which then needs no Python until it is done."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from mnmt.model.transformer import Block, DecoderLayer, Input, Transformer
from mnmt_kernels.decode import cpu


def native_engine(network: Transformer, *, int8: bool) -> cpu.Network:
    """Packs the network's weights as they are now."""
    settings = network.settings
    packer = cpu.Packer(int8=int8)
    packed = cpu.PackedNetwork(
        isa=packer.isa,
        width=settings.width,
        heads=settings.heads,
        is_post_norm=settings.norm == "post",
        activation=getattr(cpu.Activation, settings.activation),
        embedding=packer.address(network.embedding.weight),
        embedding_scale=network.encoder_input.scale,
        encoder=_stack(packer, network.encoder_input, network.encoder, network.encoder_norm),
        decoder=_stack(packer, network.decoder_input, network.decoder, network.decoder_norm),
        output=packer.linear(network.embedding.weight, network.output_bias),
    )
    places = len(network.decoder_input.positions)
    return cpu.Network(packed, packer, vocab_size=network.embedding.num_embeddings, places=places)


def _stack(packer: cpu.Packer, entry: Input, layers: Iterable[nn.Module], last_norm: nn.Module) -> cpu.Stack:
    return cpu.Stack(
        positions=packer.address(entry.positions),
        first_norm=_norm(packer, entry.norm),
        layers=[_layer(packer, layer) for layer in layers],
        last_norm=_norm(packer, last_norm),
    )


def _layer(packer: cpu.Packer, layer: Any) -> cpu.Layer:
    """Of the encoder or of the decoder."""

    def packed(linear: nn.Linear, outputs: slice = slice(None)) -> cpu.Linear:
        weight: Tensor = linear.weight[outputs]
        return packer.linear(weight, linear.bias[outputs])

    def attention(block: Block, query: cpu.Linear, key_value: cpu.Linear) -> cpu.Attention:
        norm = _norm(packer, block.norm)
        out = packed(block.out)
        return cpu.Attention(norm=norm, query=query, key_value=key_value, out=out, has_residual=block.has_residual)

    qkv = layer.attention.qkv
    width = qkv.in_features
    cross = None
    if isinstance(layer, DecoderLayer):
        cross = attention(layer.cross, packed(layer.cross.q), packed(layer.cross.kv))
    return cpu.Layer(
        attention=attention(layer.attention, packed(qkv, slice(width)), packed(qkv, slice(width, None))),
        cross=cross,
        ffn=cpu.FeedForward(norm=_norm(packer, layer.ffn.norm), up=packed(layer.ffn.up), out=packed(layer.ffn.out)),
    )


def _norm(packer: cpu.Packer, norm: nn.Module) -> cpu.Norm:
    if isinstance(norm, nn.LayerNorm):
        return packer.norm(norm.weight, norm.bias)
    return packer.norm(None, None)
