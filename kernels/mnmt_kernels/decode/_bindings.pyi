# What csrc/decode/bindings.cpp adds to `_native`.
import enum

from mnmt_kernels._native import Isa

class Activation(enum.Enum):
    relu = ...
    gelu = ...
    swish = ...

class PackedLinear:
    def __init__(
        self, isa: Isa, threads: int, weight: int, bias: int, outputs: int, inputs: int, is_int8: bool
    ) -> None: ...
    def multiply(self, threads: int, rows: int, inputs: int, inputs_stride: int, out: int, out_stride: int) -> None: ...

class PackedNorm:
    def __init__(self, gain: int, shift: int) -> None: ...

class PackedAttention:
    def __init__(
        self, norm: PackedNorm, query: PackedLinear, key_value: PackedLinear, out: PackedLinear, has_residual: bool
    ) -> None: ...

class PackedFeedForward:
    def __init__(self, norm: PackedNorm, up: PackedLinear, out: PackedLinear) -> None: ...

class PackedLayer:
    def __init__(self, attention: PackedAttention, cross: PackedAttention | None, ffn: PackedFeedForward) -> None: ...

class PackedStack:
    def __init__(
        self, positions: int, first_norm: PackedNorm, layers: list[PackedLayer], last_norm: PackedNorm
    ) -> None: ...

class SearchBatch:
    def __init__(self, threads: int, sources: list[list[int]], prefix: list[int], banned: list[int]) -> None: ...

class SearchSampling:
    def __init__(self, temperature: float, top_k: int, top_p: float) -> None: ...

class SearchRules:
    def __init__(
        self, end: int, beam: int, keep: int, length_penalty: float, no_repeat: int, sampling: SearchSampling | None
    ) -> None: ...

class SearchEnded:
    tokens: list[int]
    log_prob: float
    score: float

class SearchFound:
    hypotheses: list[SearchEnded]
    is_cut: bool

class PackedNetwork:
    def __init__(
        self,
        isa: Isa,
        width: int,
        heads: int,
        is_post_norm: bool,
        activation: Activation,
        embedding: int,
        embedding_scale: float,
        encoder: PackedStack,
        decoder: PackedStack,
        output: PackedLinear,
    ) -> None: ...
    def search(
        self, batch: SearchBatch, rules: SearchRules, limits: list[int], keys: list[int]
    ) -> list[SearchFound]: ...
    def score(self, batch: SearchBatch, targets: list[list[int]]) -> list[list[float]]: ...
