"""Attention between packed sentences: as they lie, by the CPU's kernel; or padded, by torch's fused ones."""

import contextlib

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from mnmt.model.packing import Packed
from mnmt_kernels import attention as native

# Not cuDNN's, which torch prefers on an H100 and which compiles each new shape; nor flash, whose batch ends at 65,535.
_GPU_BACKENDS = [SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def is_native(x: Tensor, *batches: Packed) -> bool:
    return x.is_cpu and x.itemsize <= 4 and all(each.mask.shape[1] <= native.MAX_LENGTH for each in batches)


def self_attention(qkv: Tensor, packed: Packed, heads: int, causal: bool) -> Tensor:
    """[T, 3·width] → [T, width]."""
    if is_native(qkv, packed):
        return native.attend(qkv, None, heads, native.Groups(packed.spans, packed.spans, causal=causal))
    query, key, value = split_heads(packed.pad(qkv), 3, heads)
    # Padding is on the right, so a causal mask hides it too.
    return packed.unpad(padded_attention(query, key, value, None if causal else packed.mask, causal))


def cross_attention(q: Tensor, kv: Tensor, target: Packed, source: Packed, heads: int) -> Tensor:
    """[T, width] and [S, 2·width] → [T, width]."""
    if is_native(q, target, source):
        return native.attend(q, kv, heads, native.Groups(target.spans, source.spans))
    (query,), (key, value) = split_heads(target.pad(q), 1, heads), split_heads(source.pad(kv), 2, heads)
    return target.unpad(padded_attention(query, key, value, source.mask))


def split_heads(padded: Tensor, parts: int, heads: int) -> Tensor:
    """[B, L, parts·width] → [parts, B, heads, L, d]."""
    return padded.unflatten(2, (parts, heads, -1)).permute(2, 0, 3, 1, 4)


def padded_attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, causal: bool = False) -> Tensor:
    """[B, heads, L, d] each → [B, L, width]."""
    if query.is_cpu and query.requires_grad and query.itemsize < 4:
        with torch.autocast("cpu", enabled=False):  # torch's half-precision backward is several times slower
            return padded_attention(query.float(), key.float(), value.float(), mask, causal).to(query.dtype)
    mask = None if mask is None else mask[:, None, None, :]
    with sdpa_kernel(_GPU_BACKENDS) if query.is_cuda else contextlib.nullcontext():
        return F.scaled_dot_product_attention(query, key, value, mask, is_causal=causal).transpose(1, 2).flatten(2)
