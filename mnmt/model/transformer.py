"""An encoder-decoder Transformer with one embedding for source, target and output. States are [tokens, width]."""

import math
from collections.abc import Callable
from typing import Literal

import torch
import torch.nn.functional as F
from pydantic import Field, NonNegativeInt, PositiveInt, model_validator
from torch import Tensor, nn

from mnmt.model.attention import cross_attention, self_attention
from mnmt.model.dropout import dropout
from mnmt.model.linear import Linear, linear
from mnmt.model.packing import Packed
from mnmt.model.tags import Scheme
from mnmt.settings import Settings


class ModelSettings(Settings):
    width: PositiveInt = 512
    heads: PositiveInt = 8
    ffn: PositiveInt = 2048
    encoder_layers: PositiveInt = 6
    decoder_layers: PositiveInt = 6
    norm: Literal["pre", "post"] = "pre"
    dropout: float = Field(default=0.1, ge=0, lt=1)
    activation: Literal["relu", "gelu"] = "relu"
    learned_positions: NonNegativeInt = 0  # the rows of each stack's table. 0: sinusoids
    scale_embedding: bool = True
    embedding_norm: bool = False
    output_bias: bool = False
    tags: Scheme = "target"

    @model_validator(mode="after")
    def _check(self) -> "ModelSettings":
        if self.width % self.heads or self.width % 2:
            raise ValueError(f"width = {self.width} must be even, and a multiple of heads = {self.heads}")
        return self


class Block(nn.Module):
    """A residual branch with its norm, before the branch or after the sum."""

    def __init__(self, settings: ModelSettings, inputs: int) -> None:
        super().__init__()
        self.settings = settings
        self.norm = nn.LayerNorm(settings.width)
        self.out = Linear(inputs, settings.width)

    def residual(self, x: Tensor, branch: Callable[[Tensor], Tensor]) -> Tensor:
        pre = self.settings.norm == "pre"
        x = dropout(self.out(branch(self.norm(x) if pre else x)), self.settings.dropout * self.training, plus=x)
        return x if pre else self.norm(x)


class SelfAttention(Block):
    def __init__(self, settings: ModelSettings) -> None:
        super().__init__(settings, settings.width)
        self.qkv = Linear(settings.width, 3 * settings.width)

    def forward(self, x: Tensor, packed: Packed, causal: bool) -> Tensor:
        return self.residual(x, lambda x: self_attention(self.qkv(x), packed, self.settings.heads, causal))


class CrossAttention(Block):
    def __init__(self, settings: ModelSettings) -> None:
        super().__init__(settings, settings.width)
        self.q = Linear(settings.width, settings.width)
        self.kv = Linear(settings.width, 2 * settings.width)

    def forward(self, x: Tensor, target: Packed, memory: Tensor, source: Packed) -> Tensor:
        return self.residual(
            x, lambda x: cross_attention(self.q(x), self.kv(memory), target, source, self.settings.heads)
        )


class FeedForward(Block):
    def __init__(self, settings: ModelSettings) -> None:
        super().__init__(settings, settings.ffn)
        self.up = Linear(settings.width, settings.ffn)

    def forward(self, x: Tensor) -> Tensor:
        return self.residual(x, lambda x: self.up(x, self.settings.activation))


class Input(nn.Module):
    """What a stack does to its tokens' embeddings."""

    positions: Tensor

    def __init__(self, settings: ModelSettings, max_length: int) -> None:
        super().__init__()
        self.settings, self.scale = settings, math.sqrt(settings.width) if settings.scale_embedding else 1.0
        if settings.learned_positions:
            self.positions = nn.Parameter(torch.randn(settings.learned_positions, settings.width) * 0.02 * self.scale)
        else:
            self.register_buffer("positions", sinusoids(max_length + 2, settings.width), persistent=False)
        self.norm = nn.LayerNorm(settings.width) if settings.embedding_norm else nn.Identity()

    def forward(self, embedded: Tensor, places: Tensor | int) -> Tensor:
        positions = self.positions[places] if isinstance(places, int) else F.embedding(places, self.positions)
        x = self.norm(torch.add(positions, embedded, alpha=self.scale))
        return dropout(x, self.settings.dropout * self.training)


class EncoderLayer(nn.Module):
    def __init__(self, settings: ModelSettings) -> None:
        super().__init__()
        self.attention, self.ffn = SelfAttention(settings), FeedForward(settings)

    def forward(self, x: Tensor, source: Packed) -> Tensor:
        return self.ffn(self.attention(x, source, causal=False))


class DecoderLayer(nn.Module):
    def __init__(self, settings: ModelSettings) -> None:
        super().__init__()
        self.attention, self.cross, self.ffn = SelfAttention(settings), CrossAttention(settings), FeedForward(settings)

    def forward(self, x: Tensor, target: Packed, memory: Tensor, source: Packed) -> Tensor:
        return self.ffn(self.cross(self.attention(x, target, causal=True), target, memory, source))

    def step(self, x: Tensor, to_past: Callable[[Tensor], Tensor], to_source: Callable[[Tensor], Tensor]) -> Tensor:
        """One token of each beam. The two functions attend, with cached keys and values."""
        x = self.attention.residual(x, lambda x: to_past(self.attention.qkv(x)))
        return self.ffn(self.cross.residual(x, lambda x: to_source(self.cross.q(x))))


class Transformer(nn.Module):
    def __init__(self, settings: ModelSettings, vocab_size: int, max_length: int) -> None:
        """`max_length` is a sentence's most pieces, without its tag and `</s>`."""
        super().__init__()
        self.settings, self.max_length = settings, max_length
        self.embedding = nn.Embedding(vocab_size, settings.width)
        self.encoder = nn.ModuleList(EncoderLayer(settings) for _ in range(settings.encoder_layers))
        self.decoder = nn.ModuleList(DecoderLayer(settings) for _ in range(settings.decoder_layers))
        self.encoder_norm, self.decoder_norm = (
            nn.LayerNorm(settings.width) if settings.norm == "pre" else nn.Identity() for _ in range(2)
        )
        self.encoder_input, self.decoder_input = Input(settings, max_length), Input(settings, max_length)
        self.output_bias = nn.Parameter(torch.zeros(vocab_size)) if settings.output_bias else None

        nn.init.normal_(self.embedding.weight, std=settings.width**-0.5)
        for module in self.modules():
            if isinstance(module, nn.Linear):
                nn.init.xavier_uniform_(module.weight)
                nn.init.zeros_(module.bias)

    @property
    def device(self) -> torch.device:
        return self.embedding.weight.device

    def logits(self, states: Tensor) -> Tensor:
        return linear(states, self.embedding.weight, self.output_bias)

    def encode(self, source: Packed) -> Tensor:
        x = self.encoder_input(self.embedding(source.tokens), source.positions)
        for layer in self.encoder:
            x = layer(x, source)
        return self.encoder_norm(x)

    def forward(self, source: Packed, previous: Packed) -> Tensor:
        """The decoder's last states. Their `logits` are left to the loss, which never holds them all."""
        memory, x = self.encode(source), self.decoder_input(self.embedding(previous.tokens), previous.positions)
        for layer in self.decoder:
            x = layer(x, previous, memory, source)
        return self.decoder_norm(x)


def sinusoids(length: int, width: int) -> Tensor:
    """Sines in the first half of the width, and cosines in the second."""
    angles = torch.arange(length, dtype=torch.float64)[:, None] * 10_000 ** (
        -torch.arange(0, width, 2, dtype=torch.float64) / width
    )
    return torch.cat([angles.sin(), angles.cos()], 1).float()
