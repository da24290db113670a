"""An encoder-decoder Transformer with one embedding for source, target and output. States are [tokens, width]."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Literal, NamedTuple, cast

import torch
import torch.nn.functional as F
from pydantic import Field, NonNegativeInt, PositiveInt, model_validator
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from mnmt.model.attention import attend
from mnmt.model.linear import Linear, linear
from mnmt.model.packing import Packed
from mnmt.model.positions import Sinusoids, sinusoids
from mnmt.model.tags import ADDED_TOKENS, Scheme
from mnmt.support.settings import Settings
from mnmt_kernels.add_norm.op import add_norm
from mnmt_kernels.add_norm.reference import Dropout, Inputs

# Of the first weights that copy: the source's gain in the decoder's stream, and that of everything else.
_LOUD = 2.0
_QUIET = 0.3


class ModelSettings(Settings):
    """The network's architecture. The defaults are the sizes of Transformer-base, which a recipe may have fitted."""

    width: PositiveInt = 512
    """Of the states"""
    heads: PositiveInt = 8
    """Of each attention"""
    ffn: PositiveInt = 2048
    """The width of the feed-forward blocks"""
    encoder_layers: PositiveInt = 6
    """The encoder's depth"""
    decoder_layers: PositiveInt = 6
    """The decoder's depth"""
    norm: Literal["pre", "post"] = "pre"
    """Layer norm before each branch, or after each residual sum"""
    dropout: float = Field(default=0.1, ge=0, lt=1)
    """On the embeddings and on each residual branch. It alone may differ from an `initial_model`'s"""
    activation: Literal["relu", "gelu", "swish"] = "relu"
    """Of the feed-forward blocks"""
    learned_positions: NonNegativeInt = 0
    """The rows of each stack's table, at least `max_length` + 2. With 0, positions are sinusoids"""
    sinusoids: Sinusoids = "marian"
    """NLLB and M2M100 have fairseq's: other wavelengths, and positions from 2"""
    scale_embedding: bool = True
    """Multiply the embedding by √width"""
    embedding_norm: bool = False
    """Normalise the embedding with its position"""
    output_bias: bool = False
    """Give the logits a bias. One embedding serves source, target and output"""
    tags: Scheme = "target"
    """Where a language's tag stands. The other values are those of imported models"""
    dispos: NonNegativeInt = 0
    """The encoder layer, from 1, that has no residual around its self-attention. 0 is none"""

    @model_validator(mode="after")
    def _check(self) -> "ModelSettings":
        if self.width % self.heads != 0 or self.width % 2 != 0:
            raise ValueError(f"width = {self.width} must be even, and a multiple of heads = {self.heads}")
        if self.dispos > self.encoder_layers:
            raise ValueError(f"dispos = {self.dispos} must be one of the {self.encoder_layers} encoder_layers, or 0")
        return self


class Backends(NamedTuple):
    """Of the layers' kernels: "cpu", "triton" or "torch". "auto" is "cpu" on a CPU, and "torch" elsewhere.

    So Triton serves only a trainer that has checked it on its card.
    """

    add_norm: str = "auto"
    attention: str = "auto"


class Block(nn.Module):
    """A residual branch. Calling it gives the input of its `out` layer; `Transformer._stack` does the rest."""

    def __init__(self, settings: ModelSettings, inputs: int) -> None:
        super().__init__()
        self.settings = settings
        self.has_residual = True
        self.norm = nn.LayerNorm(settings.width)
        self.out = Linear(inputs, settings.width)


#: A block, and the function from its input to the input of its `out` layer.
Branch = tuple[Block, Callable[[Tensor], Tensor]]


class SelfAttention(Block):
    """Attention of each sentence to itself."""

    def __init__(self, settings: ModelSettings) -> None:
        super().__init__(settings, settings.width)
        self.qkv = Linear(settings.width, 3 * settings.width)

    def forward(self, x: Tensor, packed: Packed, causal: bool, backend: str) -> Tensor:
        """[T, width] → [T, width]."""
        return attend(self.qkv(x), None, packed, packed, heads=self.settings.heads, causal=causal, backend=backend)


class CrossAttention(Block):
    """Attention of each target sentence to its source."""

    def __init__(self, settings: ModelSettings) -> None:
        super().__init__(settings, settings.width)
        self.q = Linear(settings.width, settings.width)
        self.kv = Linear(settings.width, 2 * settings.width)

    def forward(self, x: Tensor, target: Packed, memory: Tensor, source: Packed, backend: str) -> Tensor:
        """The target's states, [T, width], and the encoder's `memory`, [S, width] → [T, width]."""
        heads = self.settings.heads
        return attend(self.q(x), self.kv(memory), target, source, heads=heads, causal=False, backend=backend)


class FeedForward(Block):
    """The position-wise network: `up`, the activation, and then `out`."""

    def __init__(self, settings: ModelSettings) -> None:
        super().__init__(settings, settings.ffn)
        self.up = Linear(settings.width, settings.ffn)

    def forward(self, x: Tensor) -> Tensor:
        """[T, width] → [T, ffn]."""
        return self.up(x, self.settings.activation)


class Input(nn.Module):
    """What a stack does to its tokens' embeddings."""

    positions: Tensor

    def __init__(self, settings: ModelSettings, max_length: int) -> None:
        super().__init__()
        self.scale = math.sqrt(settings.width) if settings.scale_embedding else 1.0
        if settings.learned_positions:
            self.positions = nn.Parameter(torch.randn(settings.learned_positions, settings.width) * 0.02 * self.scale)
        else:
            table = sinusoids(max_length + ADDED_TOKENS, settings.width, settings.sinusoids)
            self.register_buffer("positions", table, persistent=False)
        self.norm = nn.LayerNorm(settings.width) if settings.embedding_norm else nn.Identity()

    def forward(self, embedded: Tensor, places: Tensor) -> Tensor:
        """Scales [T, width] and adds positions. `places` is each row's position, [T], or one for all, [1]."""
        positions = F.embedding(places, self.positions)
        return self.norm(torch.add(positions, embedded, alpha=self.scale))


class EncoderLayer(nn.Module):
    """Self-attention, then a feed-forward block."""

    def __init__(self, settings: ModelSettings) -> None:
        super().__init__()
        self.attention = SelfAttention(settings)
        self.ffn = FeedForward(settings)

    def branches(self, source: Packed, backend: str) -> list[Branch]:
        """The blocks in order, bound to this batch."""
        return [
            (self.attention, functools.partial(self.attention, packed=source, causal=False, backend=backend)),
            (self.ffn, self.ffn),
        ]


class DecoderLayer(nn.Module):
    """Causal self-attention, attention to the source, then a feed-forward block."""

    def __init__(self, settings: ModelSettings) -> None:
        super().__init__()
        self.attention = SelfAttention(settings)
        self.cross = CrossAttention(settings)
        self.ffn = FeedForward(settings)

    def branches(self, target: Packed, memory: Tensor, source: Packed, backend: str) -> list[Branch]:
        """The blocks in order, bound to this batch."""
        return [
            (self.attention, functools.partial(self.attention, packed=target, causal=True, backend=backend)),
            (self.cross, functools.partial(self.cross, target=target, memory=memory, source=source, backend=backend)),
            (self.ffn, self.ffn),
        ]

    def cached_branches(
        self, to_past: Callable[[Tensor], Tensor], to_source: Callable[[Tensor], Tensor]
    ) -> list[Branch]:
        """For one token of each beam. The two functions attend, with cached keys and values."""
        return [
            (self.attention, lambda x: to_past(self.attention.qkv(x))),
            (self.cross, lambda x: to_source(self.cross.q(x))),
            (self.ffn, self.ffn),
        ]


class Transformer(nn.Module):
    """The whole network. Its layers only list their branches, and `_stack` runs them."""

    def __init__(self, settings: ModelSettings, vocab_size: int, max_length: int) -> None:
        """`max_length` is a sentence's most pieces, without its tag and `</s>`."""
        super().__init__()
        self.settings = settings
        self.max_length = max_length
        self.backends = Backends()
        self.recomputes = False  # True: the backward computes each layer again from its input
        self.embedding = nn.Embedding(vocab_size, settings.width)
        self.encoder = nn.ModuleList(EncoderLayer(settings) for _ in range(settings.encoder_layers))
        if settings.dispos:
            cast(EncoderLayer, self.encoder[settings.dispos - 1]).attention.has_residual = False
        self.decoder = nn.ModuleList(DecoderLayer(settings) for _ in range(settings.decoder_layers))
        self.encoder_norm = _last_norm(settings)
        self.decoder_norm = _last_norm(settings)
        self.encoder_input = Input(settings, max_length)
        self.decoder_input = Input(settings, max_length)
        self.output_bias = nn.Parameter(torch.zeros(vocab_size)) if settings.output_bias else None

        nn.init.normal_(self.embedding.weight, std=settings.width**-0.5)
        for module in self.modules():
            if isinstance(module, nn.Linear):
                nn.init.xavier_uniform_(module.weight)
                nn.init.zeros_(module.bias)

    @torch.no_grad()
    def start_by_copying(self) -> None:
        """Changes fresh weights, so that the decoder at first attends to what is like its own state, and copies that.

        The output layer is the embedding, so from the first update a word draws near to the words of its source.
        """
        width = self.settings.width
        identity = torch.eye(width, device=self.device)
        if self.settings.scale_embedding:
            self.embedding.weight.mul_(_QUIET)
        for block in self.modules():
            if isinstance(block, CrossAttention):
                block.kv.weight.copy_(torch.cat([block.q.weight, identity]))
                block.out.weight.copy_(_LOUD * identity)
            elif isinstance(block, Block):
                block.out.weight.mul_(_QUIET)

    @property
    def device(self) -> torch.device:
        """Where the weights are."""
        return self.embedding.weight.device

    @property
    def product_dtype(self) -> torch.dtype:
        """Of the layers' matrix products: autocast's, or else that of their weights."""
        if torch.is_autocast_enabled(self.device.type):
            return torch.get_autocast_dtype(self.device.type)
        return cast(EncoderLayer, self.encoder[0]).ffn.out.weight.dtype

    def factor_names(self) -> list[str]:
        """The parameters that matrix products read. A block's last bias is not one: `add_norm` adds it, in float32."""
        names = ["embedding.weight"]
        if self.output_bias is not None:
            names.append("output_bias")
        last_layers = [block.out for block in self.modules() if isinstance(block, Block)]
        for name, layer in self.named_modules():
            if isinstance(layer, nn.Linear):
                names.append(f"{name}.weight")
                if layer not in last_layers:
                    names.append(f"{name}.bias")
        return names

    def matrix_shapes(self) -> dict[str, tuple[int, int]]:
        """Of the layers' weights. Those of attention are one, two or three square matrices, one below the other."""
        square = (self.settings.width, self.settings.width)
        return {
            f"{name}.weight": (layer.out_features, layer.in_features) if ".ffn." in name else square
            for name, layer in self.named_modules()
            if isinstance(layer, nn.Linear)
        }

    def logits(self, states: Tensor) -> Tensor:
        """[T, width] → [T, V], by the embedding."""
        return linear(states, self.embedding.weight, self.output_bias)

    def encode(self, source: Packed, dtype: torch.dtype | None = None) -> Tensor:
        """The encoder's last states, in `dtype` or else the embedding's."""
        layers = [each.branches(source, self.backends.attention) for each in cast(Sequence[EncoderLayer], self.encoder)]
        x = self.encoder_input(self.embedding(source.tokens), source.positions)
        return self._stack(x, layers, self.encoder_norm, keys=source.dropout_keys, last_dtype=dtype or x.dtype)

    def decode(self, previous: Packed, memory: Tensor, source: Packed) -> Tensor:
        """The decoder's last states. Their `logits` are left to the loss, which never holds them all."""
        decoder = cast(Sequence[DecoderLayer], self.decoder)
        layers = [each.branches(previous, memory, source, self.backends.attention) for each in decoder]
        x = self.decoder_input(self.embedding(previous.tokens), previous.positions)
        return self._stack(x, layers, self.decoder_norm, keys=previous.dropout_keys, last_dtype=self.product_dtype)

    def decode_step(self, tokens: Tensor, position: Tensor, branches: Sequence[Branch]) -> Tensor:
        """`decode` for one token of each beam, all at one `position`, [1], through the layers' `cached_branches`."""
        x = self.decoder_input(self.embedding(tokens), position)
        return self._stack(x, [branches], self.decoder_norm, keys=None, last_dtype=self.product_dtype)

    def forward(self, source: Packed, previous: Packed) -> Tensor:
        """The decoder's last states, [T, width]. `previous` holds the token before each target token."""
        memory = self.encode(source, self.product_dtype)
        return self.decode(previous, memory, source)

    def _stack(
        self,
        x: Tensor,
        layers: Sequence[Sequence[Branch]],
        last_norm: nn.Module,
        keys: Tensor | None,
        last_dtype: torch.dtype,
    ) -> Tensor:
        """Takes the embeddings `x` through the layers' branches.

        One kernel joins each branch to the residual stream, which is float32, and makes the next branch's input. So
        with pre-norm it applies the next block's norm, and with post-norm its own block's.
        """
        branches = [branch for layer in layers for branch in layer]
        is_post = self.settings.norm == "post"
        # Site 0 takes the embeddings, and site i follows branch i. Each site has a norm and an output dtype.
        norms: list[nn.Module] = [block.norm for block, _ in branches]
        norms = [last_norm, *norms] if is_post else [*norms, last_norm]  # with post-norm, `last_norm` is the identity
        dtypes = [self.product_dtype] * len(branches) + [last_dtype]
        backend = self.backends.add_norm
        if backend == "auto":
            backend = "cpu" if x.is_cpu and x.itemsize <= 4 else "torch"

        def join(site: int, branch: Tensor, stream: Tensor | None) -> tuple[Tensor, Tensor]:
            """The next branch's input, and the stream."""
            block = branches[site - 1][0] if site else None
            bias = block.out.bias if block else None
            residual = stream if block and block.has_residual else None
            norm = norms[site]
            if isinstance(norm, nn.LayerNorm):
                inputs = Inputs(branch, bias, residual, gain=norm.weight, shift=norm.bias, keys=keys)
            else:
                inputs = Inputs(branch, bias, residual, keys=keys)
            dropout = Dropout.of(self.settings.dropout, site)
            outputs = add_norm(inputs, dropout, dtypes[site], wants_wide=is_post, backend=backend)
            if is_post:
                return outputs.normed, cast(Tensor, outputs.wide)
            return outputs.normed, outputs.total

        def through(sites: range, x: Tensor, stream: Tensor | None) -> tuple[Tensor, Tensor | None]:
            """One layer. It ends with a product, whose result no backward needs, so that is not computed again."""
            for site in sites:
                x, stream = join(site, x, stream)
                block, branch = branches[site]
                x = linear(branch(x), block.out.weight)  # `join` adds the bias
            return x, stream

        run: Callable[..., tuple[Tensor, Tensor | None]] = through
        if self.recomputes and torch.is_grad_enabled():  # dropout follows from the keys, and draws no random number
            constants = [each for each in self.parameters() if not each.requires_grad]  # perhaps only for this pass
            run = functools.partial(
                checkpoint,
                through,
                use_reentrant=False,
                preserve_rng_state=False,
                context_fn=lambda: (contextlib.nullcontext(), as_constants(constants)),
            )
        stream = None
        first = 0
        for layer in layers:
            x, stream = run(range(first, first + len(layer)), x, stream)
            first += len(layer)
        return join(first, x, stream)[0]


@contextlib.contextmanager
def as_constants(parameters: Iterable[Tensor]) -> Iterator[None]:
    """What is computed within it gives these parameters no gradient, and its backward skips those products."""
    trained = [parameter for parameter in parameters if parameter.requires_grad]
    for parameter in trained:
        parameter.requires_grad_(False)
    try:
        yield
    finally:
        for parameter in trained:
            parameter.requires_grad_(True)


def _last_norm(settings: ModelSettings) -> nn.Module:
    """What ends a stack. With post-norm, its last block has normalised the states already."""
    return nn.LayerNorm(settings.width) if settings.norm == "pre" else nn.Identity()
