"""The backward: element-wise, one tile of both gradients to a program."""

import triton
import triton.language as tl

from mnmt_kernels.gpu.tiles import (
    KL_AB,
    KL_BA,
    PAIRED,
    THREADS,
    UNSPECIALISED,
    body_pointers,
    edge_columns,
    fast_exp,
    head_and_body,
    load_tile,
    row_offset,
    times_or_zero,
)
from mnmt_kernels.terms import Saved

SAVED_WIDTH, COUNTED = tl.constexpr(Saved.WIDTH), tl.constexpr(Saved.COUNTED)
SAVED_A = tl.constexpr((Saved.MAX_A, Saved.LOG_SUM_A, Saved.KL_AB))
SAVED_B = tl.constexpr((Saved.MAX_B, Saved.LOG_SUM_B, Saved.KL_BA))


@triton.jit
def _side_gradient(log_p, log_q, s, side, k1, own_kl: tl.constexpr, other_kl: tl.constexpr):
    """∂loss/∂a. With the sides swapped it is ∂loss/∂b."""
    _, _, kl, w0, k0 = side
    p = fast_exp(log_p)
    gradient = w0 * (p - s)
    if own_kl:
        gradient += times_or_zero(p, k0 * (log_p - log_q - kl))
    if other_kl:
        gradient += k1 * (p - fast_exp(log_q))
    return gradient


@triton.jit
def _gradients(a, b, mask, is_target, row, WORK: tl.constexpr):
    """Both gradients at these pointers. The compiler drops one that is not stored."""
    side_a, side_b, on_target, off_target = row
    log_p = load_tile(a, mask) - side_a[0] - side_a[1]
    log_q = load_tile(b, mask) - side_b[0] - side_b[1] if PAIRED & WORK else log_p
    s = tl.where(is_target, on_target, off_target)
    return (
        _side_gradient(log_p, log_q, s, side_a, side_b[4], KL_AB & WORK, KL_BA & WORK),
        _side_gradient(log_q, log_p, s, side_b, side_a[4], KL_BA & WORK, KL_AB & WORK),
    )


@triton.jit
def _side(saved, columns: tl.constexpr, w0, k0):
    return tl.load(saved + columns[0]), tl.load(saved + columns[1]), tl.load(saved + columns[2]), w0, k0


@triton.jit(do_not_specialize=UNSPECIALISED, do_not_specialize_on_alignment=["targets", "saved", "upstream"])
def gradients(
    a, a_outer: tl.int64, a_inner: tl.int64, a_column: tl.int64,
    b, b_outer: tl.int64, b_inner: tl.int64, b_column: tl.int64,
    grad_a, grad_b, targets, saved, upstream, terms, inner: tl.int32, vocab: tl.int32,
    WORK: tl.constexpr, INPLACE: tl.constexpr, BLOCK: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    """A gradient is None, or contiguous, or with INPLACE its own logits."""
    tiles = tl.cdiv(vocab, BLOCK)
    index, tile = tl.program_id(0) // tiles, tl.program_id(0) % tiles
    offset_a, offset_b = (row_offset(index, inner, a_outer, a_inner), row_offset(index, inner, b_outer, b_inner))
    out_a = offset_a if INPLACE else index.to(tl.int64) * vocab
    out_b = offset_b if INPLACE else out_a
    head, body = head_and_body(offset_a, vocab, WIDTH)

    # An ignored row is not read, so p = q = 0; with a scale of 0 its gradient is 0 whatever came from upstream.
    saved += index.to(tl.int64) * SAVED_WIDTH
    counted = tl.load(saved + COUNTED) != 0
    scale = tl.where(counted, tl.load(upstream + index), 0.0)
    target = tl.load(targets + index).to(tl.int32)
    w0, w1, k0, k1, smoothing = terms
    side_a, side_b = (_side(saved, SAVED_A, scale * w0, scale * k0), _side(saved, SAVED_B, scale * w1, scale * k1))
    row = (side_a, side_b, 1 - smoothing + smoothing / vocab, smoothing / vocab)

    columns = tile * BLOCK + tl.arange(0, BLOCK)
    from_a = body_pointers(a, offset_a, a_column, columns, WIDTH)
    from_b = body_pointers(b, offset_b, b_column, columns, WIDTH)
    of_a, of_b = _gradients(from_a, from_b, columns < tl.where(counted, body, 0), columns == target - head, row, WORK)
    if grad_a is not None:
        tl.store(body_pointers(grad_a, out_a, 1, columns, WIDTH), of_a, columns < body)
    if grad_b is not None:
        tl.store(body_pointers(grad_b, out_b, 1, columns, WIDTH), of_b, columns < body)

    if WIDTH > 1:  # noqa: SIM102 (the first test is made while compiling, the second while running)
        if tile == 0:
            # One lane to a thread. Several warps would hold copies of a narrower tile, and in place one could read
            # what another has already written.
            lanes = tl.arange(0, THREADS)
            edge, read = edge_columns(lanes, head, body), lanes < tl.where(counted, vocab - body, 0)
            edge_a, edge_b = _gradients(a + offset_a + edge, b + offset_b + edge, read, edge == target, row, WORK)
            if grad_a is not None:
                tl.store(grad_a + out_a + edge, edge_a, lanes < vocab - body)
            if grad_b is not None:
                tl.store(grad_b + out_b + edge, edge_b, lanes < vocab - body)
