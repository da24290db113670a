"""The one pass over a row's logits, and the running sums that it keeps.

A tile is [LANES, WIDTH], and a thread holds whole lanes. Each lane keeps its own sums, so the loop needs no barrier
and no shuffle. The compiler drops the sums that nothing stores.

Throughout, x = gain_a·(a − max a) and y = gain_b·(b − max b). The divergences see x' = soften·x.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from mnmt_kernels.loss.gpu_tiles import (
    ENTROPY,
    INF,
    KL_AB,
    PAIRED,
    SMOOTH_A,
    STATS,
    TEMPERED,
    WEIGHTED,
    body_pointers,
    edge_columns,
    edge_pointers,
    fast_exp,
    head_and_body,
    load_logits,
    scaled,
    seen_from_b,
    softened,
    times_or_zero,
)

LOWEST = tl.constexpr(-3.4028234663852886e38)  # where maxima start: never -inf, so that x is not NaN


class Sums(NamedTuple):
    """Over some columns of a's row. Those of b swap x' and y."""

    top: Any  # max a
    exp: Any  # Σ eˣ
    soft_exp: Any  # Σ exp(x')
    shifted: Any  # Σ x, each times its class weight if there are any
    cross: Any  # Σ exp(x')·(x' − y)
    moment: Any  # Σ eˣ·x


class Summary(NamedTuple):
    """Of some columns of a row. Each number is one for each lane, or one for them all."""

    a: Sums
    b: Sums
    columns: Any  # how many, or the sum of their class weights
    earlier: Any  # max a, over those before the target's column. It settles a tie for the argmax


class Target(NamedTuple):
    """A row at its target. If that is in another slice, `weight` is 0 and the logits are −inf."""

    column: Any
    is_here: Any
    weight: Any  # the class's, or 1 without class weights
    a: Any
    b: Any


@triton.jit
def read_target(a, b, column, counted, class_weight, terms, vocab, WORK: tl.constexpr):
    is_here = counted & (column < vocab)
    weight = tl.where(is_here, 1.0, 0.0)
    if WEIGHTED & WORK:
        weight = tl.load(class_weight + column, mask=is_here, other=0.0)
    of_a = load_logits(a.tensor + a.offset + column * a.column_stride, is_here, terms.squash_a, WORK)
    of_b = of_a
    if PAIRED & WORK:
        of_b = load_logits(b.tensor + b.offset + column * b.column_stride, is_here, terms.squash_b, seen_from_b(WORK))
    return Target(column.to(tl.int32), is_here, weight, of_a, of_b)


@triton.jit
def _rebase_side(sums, columns, top, rise, soft_rise, other_rise, WORK: tl.constexpr):
    """The rises are how far x, x' and y fall."""
    scale = fast_exp(-rise)
    soft_scale = fast_exp(-soft_rise)
    exp = sums.exp * scale
    soft_exp = sums.soft_exp * soft_scale if TEMPERED & WORK else exp
    shifted = sums.shifted - times_or_zero(columns, rise)
    cross = times_or_zero(soft_scale, sums.cross) + times_or_zero(soft_exp, other_rise - soft_rise)
    moment = times_or_zero(scale, sums.moment) - times_or_zero(exp, rise)
    return Sums(top, exp, soft_exp, shifted, cross, moment)


@triton.jit
def _rebase(summary, top_a, top_b, terms, WORK: tl.constexpr):
    """Restates both sides' sums against larger maxima."""
    rise_a = scaled(top_a - summary.a.top, terms.gain_a, WORK)
    rise_b = scaled(top_b - summary.b.top, terms.gain_b, WORK)
    soft_rise_a = softened(rise_a, terms.soften, WORK)
    a = _rebase_side(summary.a, summary.columns, top_a, rise_a, soft_rise_a, rise_b, WORK)
    b = _rebase_side(summary.b, summary.columns, top_b, rise_b, rise_b, soft_rise_a, seen_from_b(WORK))
    return a, b


@triton.jit
def _add_tile(sums, x, soft_x, gap, weights, live, WORK: tl.constexpr):
    exp_x = fast_exp(x)
    exp_soft_x = fast_exp(soft_x)
    exp = sums.exp + tl.sum(exp_x, 1)
    soft_exp = sums.soft_exp + tl.sum(exp_soft_x, 1)
    shifted = sums.shifted
    cross = sums.cross
    moment = sums.moment
    if SMOOTH_A & WORK:
        weighted = times_or_zero(weights, x) if WEIGHTED & WORK else x
        shifted += tl.where(live, tl.sum(weighted, 1), 0.0)
    if KL_AB & WORK:
        cross += tl.sum(times_or_zero(exp_soft_x, gap), 1)
    if ENTROPY & WORK:
        moment += tl.sum(times_or_zero(exp_x, x), 1)
    return Sums(sums.top, exp, soft_exp, shifted, cross, moment)


@triton.jit
def _absorb(summary, at_a, at_b, columns, live, is_earlier, class_weight, terms, WORK: tl.constexpr):
    """Adds the tile at these pointers, which are to these columns, to the sums of each `live` lane.

    A lane `is_earlier` if all of its columns come before the target's.
    """
    a = load_logits(at_a, live[:, None], terms.squash_a, WORK)
    b = load_logits(at_b, live[:, None], terms.squash_b, seen_from_b(WORK)) if PAIRED & WORK else a
    if WEIGHTED & WORK:
        weights = tl.load(class_weight + columns, mask=live[:, None], other=0.0)
        count = tl.sum(weights, 1)
    else:
        weights = 1.0
        count = tl.where(live, 1.0 * a.shape[1], 0.0)

    top_of_tile = tl.max(a, 1)
    top_a = tl.maximum(summary.a.top, top_of_tile)
    top_b = tl.maximum(summary.b.top, tl.max(b, 1))
    x = scaled(a - top_a[:, None], terms.gain_a, WORK)
    y = scaled(b - top_b[:, None], terms.gain_b, WORK)
    soft_x = softened(x, terms.soften, WORK)
    sums_a, sums_b = _rebase(summary, top_a, top_b, terms, WORK)
    gap = soft_x - y
    opposite_gap = gap * -1.0  # costs no instruction, where -gap is a subtraction from 0
    sums_a = _add_tile(sums_a, x, soft_x, gap, weights, live, WORK)
    sums_b = _add_tile(sums_b, y, y, opposite_gap, weights, live, seen_from_b(WORK))

    earlier = summary.earlier
    if STATS & WORK:
        earlier = tl.where(is_earlier, tl.maximum(earlier, top_of_tile), earlier)
    return Summary(sums_a, sums_b, summary.columns + count, earlier)


@triton.jit
def _top_just_before(a, target, terms, WORK: tl.constexpr, WIDTH: tl.constexpr):
    """max a, over the columns before the target's that may share its load, which the loop has passed over."""
    columns = tl.where(target.is_here, target.column, 0) - 1 - tl.arange(0, WIDTH)
    return tl.max(load_logits(edge_pointers(a, columns), columns >= 0, terms.squash_a, WORK), 0)


@triton.jit
def _total_side(sums, WORK: tl.constexpr):
    """A sum that the work does not ask for becomes 0, so that the compiler drops all that leads to it."""
    exp = tl.sum(sums.exp, 0)
    soft_exp = tl.sum(sums.soft_exp, 0) if TEMPERED & WORK else exp
    shifted = tl.sum(sums.shifted, 0) if SMOOTH_A & WORK else 0.0
    cross = tl.sum(sums.cross, 0) if KL_AB & WORK else 0.0
    moment = tl.sum(sums.moment, 0) if ENTROPY & WORK else 0.0
    return Sums(sums.top, exp, soft_exp, shifted, cross, moment)


@triton.jit
def total(summary, terms, WORK: tl.constexpr):
    """Merges a vector of summaries into one. Without a pair, a's sums stand in for b's."""
    a, b = _rebase(summary, tl.max(summary.a.top, 0), tl.max(summary.b.top, 0), terms, WORK)
    a = _total_side(a, WORK)
    b = _total_side(b, seen_from_b(WORK)) if PAIRED & WORK else a
    earlier = tl.max(summary.earlier, 0) if STATS & WORK else 0.0
    return Summary(a, b, tl.sum(summary.columns, 0), earlier)


@triton.jit
def scan_row(
    a, b, target, class_weight, terms, vocab, part, parts,
    WORK: tl.constexpr, LANES: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    """The `Summary` of every `parts`-th tile of the rows a and b. Part 0 has the edge too."""
    head, body = head_and_body(a, vocab, WIDTH)
    lanes = tl.arange(0, LANES)
    zeros = tl.zeros([LANES], tl.float32)
    empty = Sums(zeros + LOWEST, zeros, zeros, zeros, zeros, zeros)
    summary = Summary(empty, empty, zeros, zeros - INF)

    if WIDTH > 1:
        edge = edge_columns(lanes, head, body)
        in_edge = lanes < tl.where(part == 0, vocab - body, 0)
        edge_a = edge_pointers(a, edge[:, None])
        edge_b = edge_pointers(b, edge[:, None])
        edge_is_earlier = edge < target.column
        summary = _absorb(summary, edge_a, edge_b, edge[:, None], in_edge, edge_is_earlier, class_weight, terms, WORK)
    for tile in range(part, tl.cdiv(body, LANES * WIDTH), parts):
        starts = (tile * LANES + lanes) * WIDTH
        columns = starts[:, None] + tl.arange(0, WIDTH)[None, :]
        at_a = body_pointers(a, columns, WIDTH)
        at_b = body_pointers(b, columns, WIDTH)
        is_earlier = starts <= target.column - head - WIDTH
        summary = _absorb(summary, at_a, at_b, head + columns, starts < body, is_earlier, class_weight, terms, WORK)

    whole = total(summary, terms, WORK)
    earlier = whole.earlier
    if STATS & WORK and WIDTH > 1:
        earlier = tl.maximum(earlier, _top_just_before(a, target, terms, WORK, WIDTH))
    return Summary(whole.a, whole.b, whole.columns, earlier)
