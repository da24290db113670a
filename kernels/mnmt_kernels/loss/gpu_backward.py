"""The backward: element-wise, one tile of both gradients to a program."""

import triton
import triton.language as tl

from mnmt_kernels.loss.gpu_tiles import (
    KL_AB,
    KL_BA,
    PAIRED,
    UNSPECIALISED,
    body_pointers,
    edge_columns,
    fast_exp,
    head_and_body,
    load_tile,
    row_offset,
    times_or_zero,
)
from mnmt_kernels.loss.terms import Saved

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
def _gradients(a, b, mask, columns, row, WORK: tl.constexpr):
    """Both gradients at these pointers, which are to these columns. The compiler drops one that is not stored."""
    side_a, side_b, target, on_target, off_target, _ = row
    log_p = load_tile(a, mask) - side_a[0] - side_a[1]
    log_q = load_tile(b, mask) - side_b[0] - side_b[1] if PAIRED & WORK else log_p
    s = tl.where(columns == target, on_target, off_target)
    return (
        _side_gradient(log_p, log_q, s, side_a, side_b[4], KL_AB & WORK, KL_BA & WORK),
        _side_gradient(log_q, log_p, s, side_b, side_a[4], KL_BA & WORK, KL_AB & WORK),
    )


@triton.jit
def _side(kept, columns: tl.constexpr, counted, w0, k0):
    maximum = tl.where(counted, kept[columns[0]], 0.0)
    log_sum = tl.where(counted, kept[columns[1]], 0.0)
    kl = tl.where(counted, kept[columns[2]], 0.0)
    return maximum, log_sum, kl, w0, k0


@triton.jit
def row_constants(kept, counted, upstream, target, terms, vocab):
    """What `_gradients` needs of a row. `kept` is its `Saved` columns, as far as the KLs.

    An ignored row is not read, so p = q = 0; with a scale of 0 its gradient is 0 whatever came from upstream."""
    w0, w1, k0, k1, smoothing = terms
    scale = tl.where(counted, upstream, 0.0)
    side_a = _side(kept, SAVED_A, counted, scale * w0, scale * k0)
    side_b = _side(kept, SAVED_B, counted, scale * w1, scale * k1)
    return side_a, side_b, target, 1 - smoothing + smoothing / vocab, smoothing / vocab, counted


@triton.jit
def write_body(
    side_a, side_b, grad_a, out_a, grad_b, out_b, row, tile, vocab,
    WORK: tl.constexpr, BLOCK: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    """One tile of both gradients, whose rows start at `out_a` and `out_b`. The sides are as in `scan_row`."""
    head, body = head_and_body(side_a[1], vocab, WIDTH)
    columns = tile * BLOCK + tl.arange(0, BLOCK)
    from_a = body_pointers(side_a[0], side_a[1], side_a[2], columns, WIDTH)
    from_b = body_pointers(side_b[0], side_b[1], side_b[2], columns, WIDTH)
    of_a, of_b = _gradients(from_a, from_b, columns < tl.where(row[5], body, 0), columns + head, row, WORK)
    if grad_a is not None:
        tl.store(body_pointers(grad_a, out_a, 1, columns, WIDTH), of_a, columns < body)
    if grad_b is not None:
        tl.store(body_pointers(grad_b, out_b, 1, columns, WIDTH), of_b, columns < body)


@triton.jit
def write_edge(
    side_a, side_b, grad_a, out_a, grad_b, out_b, row, vocab,
    WORK: tl.constexpr, THREADS: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    """One lane to a thread. Several warps would hold copies of a narrower tile, and in place one could read what
    another has already written."""
    head, body = head_and_body(side_a[1], vocab, WIDTH)
    lanes = tl.arange(0, THREADS)
    edge = edge_columns(lanes, head, body)
    read = lanes < tl.where(row[5], vocab - body, 0)
    of_a, of_b = _gradients(side_a[0] + side_a[1] + edge, side_b[0] + side_b[1] + edge, read, edge, row, WORK)
    if grad_a is not None:
        tl.store(grad_a + out_a + edge, of_a, lanes < vocab - body)
    if grad_b is not None:
        tl.store(grad_b + out_b + edge, of_b, lanes < vocab - body)


@triton.jit(do_not_specialize=UNSPECIALISED, do_not_specialize_on_alignment=["targets", "saved", "upstream"])
def gradients(
    a, a_outer: tl.int64, a_inner: tl.int64, a_column: tl.int64,
    b, b_outer: tl.int64, b_inner: tl.int64, b_column: tl.int64,
    grad_a, grad_b, targets, saved, upstream, terms, inner: tl.int32, vocab: tl.int32,
    WORK: tl.constexpr, INPLACE: tl.constexpr, THREADS: tl.constexpr, BLOCK: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    """A gradient is None, or contiguous, or with INPLACE its own logits."""
    tiles = tl.cdiv(vocab, BLOCK)
    index = tl.program_id(0) // tiles
    tile = tl.program_id(0) % tiles
    side_a = (a, row_offset(index, inner, a_outer, a_inner), a_column)
    side_b = (b, row_offset(index, inner, b_outer, b_inner), b_column)
    out_a = side_a[1] if INPLACE else index.to(tl.int64) * vocab
    out_b = side_b[1] if INPLACE else out_a

    at = saved + index.to(tl.int64) * SAVED_WIDTH
    kept = (tl.load(at), tl.load(at + 1), tl.load(at + 2), tl.load(at + 3), tl.load(at + 4), tl.load(at + 5))
    counted = tl.load(at + COUNTED) != 0
    row = row_constants(kept, counted, tl.load(upstream + index), tl.load(targets + index).to(tl.int32), terms, vocab)

    write_body(side_a, side_b, grad_a, out_a, grad_b, out_b, row, tile, vocab, WORK, BLOCK, WIDTH)
    if WIDTH > 1:  # noqa: SIM102 (the first test is made while compiling, the second while running)
        if tile == 0:
            write_edge(side_a, side_b, grad_a, out_a, grad_b, out_b, row, vocab, WORK, THREADS, WIDTH)
