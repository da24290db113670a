"""The forward: one pass over both rows, then a small kernel that merges each row's parts.

A tile is [LANES, WIDTH], and a thread holds whole lanes. Each lane keeps its own running sums, so the loop needs
no barrier and no shuffle. With x = a − max and y the same for the other row, they are (max, Σeˣ, Σx, Σeˣ·(x−y)).
"""

import triton
import triton.language as tl

from mnmt_kernels.loss.gpu_tiles import (
    KL_AB,
    KL_BA,
    PAIRED,
    SMOOTH_A,
    SMOOTH_B,
    STATS,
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

SAVED_WIDTH = tl.constexpr(Saved.WIDTH)
LOWEST = tl.constexpr(-3.4028234663852886e38)  # where maxima start: never -inf, so that x is not NaN

# A part's summary: 0-3 and 4-7 the sums of a and b, 8 its column count, 9 whether it beats the target, and
# 10-11 the two logits at the target.
PART_WIDTH = tl.constexpr(12)


@triton.jit
def _rebase(sums, count, new_max, other_rise):
    """Restates sums over `count` columns against a larger maximum, while the other row's grows too."""
    old_max, exp, shifted, cross = sums
    rise = new_max - old_max
    scale = fast_exp(-rise)
    exp *= scale
    cross = times_or_zero(scale, cross) + times_or_zero(exp, other_rise - rise)
    return new_max, exp, shifted - times_or_zero(count, rise), cross


@triton.jit
def _add_tile(sums, x, y, live, smooth: tl.constexpr, kl: tl.constexpr):
    top, exp, shifted, cross = sums
    exp_x = fast_exp(x)
    if smooth:
        shifted += tl.where(live, tl.sum(x, 1), 0.0)
    if kl:
        cross += tl.sum(times_or_zero(exp_x, x - y), 1)
    return top, exp + tl.sum(exp_x, 1), shifted, cross


@triton.jit
def _absorb(state, a, b, live, past_target, at_target, WORK: tl.constexpr):
    """Adds a tile to the sums of each `live` lane; the others hold -inf.

    The compiler drops the sums that nothing stores."""
    sums_a, sums_b, count, beaten = state
    max_a, max_b = tl.maximum(sums_a[0], tl.max(a, 1)), tl.maximum(sums_b[0], tl.max(b, 1))
    rise_a, rise_b = max_a - sums_a[0], max_b - sums_b[0]
    x, y = a - max_a[:, None], b - max_b[:, None]
    sums_a = _add_tile(_rebase(sums_a, count, max_a, rise_b), x, y, live, SMOOTH_A & WORK, KL_AB & WORK)
    sums_b = _add_tile(_rebase(sums_b, count, max_b, rise_a), y, x, live, SMOOTH_B & WORK, KL_BA & WORK)
    if STATS & WORK:  # as in argmax, the first of equal logits wins
        beats = (a > at_target) | ((a == at_target) & (past_target < 0))
        beaten = tl.maximum(beaten, tl.max(tl.where(beats, 1.0, 0.0), 1))
    return sums_a, sums_b, count + tl.where(live, 1.0 * a.shape[1], 0.0), beaten


@triton.jit
def _total(sums, other_sums, count):
    """Merges a vector of sums into one."""
    top = tl.max(sums[0], 0)
    _, exp, shifted, cross = _rebase(sums, count, top, tl.max(other_sums[0], 0) - other_sums[0])
    return top, tl.sum(exp, 0), tl.sum(shifted, 0), tl.sum(cross, 0)


@triton.jit
def _store_sums(to, sums, smooth: tl.constexpr, kl: tl.constexpr):
    tl.store(to, sums[0])
    tl.store(to + 1, sums[1])
    tl.store(to + 2, sums[2] if smooth else 0.0)
    tl.store(to + 3, sums[3] if kl else 0.0)


@triton.jit
def _load_sums(at, mask):
    return (
        tl.load(at, mask=mask, other=LOWEST),
        tl.load(at + 1, mask=mask, other=0.0),
        tl.load(at + 2, mask=mask, other=0.0),
        tl.load(at + 3, mask=mask, other=0.0),
    )


@triton.jit
def _is_kept(target, ignore_index):
    return target == target if ignore_index is None else target != ignore_index


@triton.jit
def is_counted(target, ignore_index, vocab):
    """The assertion holds only in a kernel with debug=True."""
    kept = _is_kept(target, ignore_index)
    in_range = (target >= 0) & (target < vocab)
    tl.device_assert(in_range | ~kept, "mnmt: a target is outside the vocabulary and is not ignore_index")
    return kept & in_range


@triton.jit
def scan_row(
    side_a, side_b, target, a_target, vocab, part, parts, WORK: tl.constexpr, LANES: tl.constexpr, WIDTH: tl.constexpr
):
    """Reads every `parts`-th tile of a row. A side is its tensor, the row's offset and the column stride.

    Returns both sides' sums, how many columns were read, and whether any of them beats the target."""
    a, offset_a, a_column = side_a
    b, offset_b, b_column = side_b
    head, body = head_and_body(offset_a, vocab, WIDTH)
    zeros = tl.zeros([LANES], tl.float32)
    empty = (zeros + LOWEST, zeros, zeros, zeros)
    state = (empty, empty, zeros, zeros)
    lanes = tl.arange(0, LANES)

    if WIDTH > 1:
        edge = edge_columns(lanes, head, body)[:, None]
        in_edge = lanes < tl.where(part == 0, vocab - body, 0)
        edge_a = load_tile(a + offset_a + edge, in_edge[:, None])
        edge_b = load_tile(b + offset_b + edge, in_edge[:, None]) if PAIRED & WORK else edge_a
        state = _absorb(state, edge_a, edge_b, in_edge, edge - target, a_target, WORK)
    for tile in range(part, tl.cdiv(body, LANES * WIDTH), parts):
        starts = (tile * LANES + lanes) * WIDTH
        columns = starts[:, None] + tl.arange(0, WIDTH)[None, :]
        live = starts < body
        tile_a = load_tile(body_pointers(a, offset_a, a_column, columns, WIDTH), live[:, None])
        tile_b = tile_a
        if PAIRED & WORK:
            tile_b = load_tile(body_pointers(b, offset_b, b_column, columns, WIDTH), live[:, None])
        state = _absorb(state, tile_a, tile_b, live, columns + (head - target), a_target, WORK)

    sums_a, sums_b, count, beaten = state
    return _total(sums_a, sums_b, count), _total(sums_b, sums_a, count), tl.sum(count, 0), tl.max(beaten, 0)


@triton.jit(do_not_specialize=[*UNSPECIALISED, "parts"], do_not_specialize_on_alignment=["targets"])
def summarize(
    a, a_outer: tl.int64, a_inner: tl.int64, a_column: tl.int64,
    b, b_outer: tl.int64, b_inner: tl.int64, b_column: tl.int64,
    targets, ignore_index, summaries, inner: tl.int32, vocab: tl.int32, parts: tl.int32,
    WORK: tl.constexpr, LANES: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    """The one pass over the logits. Each program takes one part of one row."""
    row = tl.program_id(0) // parts
    part = tl.program_id(0) % parts
    target = tl.load(targets + row)
    if _is_kept(target, ignore_index) & (target >= 0) & (target < vocab):
        offset_a = row_offset(row, inner, a_outer, a_inner)
        offset_b = row_offset(row, inner, b_outer, b_inner)
        a_target = tl.load(a + offset_a + target * a_column).to(tl.float32)
        side_a = (a, offset_a, a_column)
        side_b = (b, offset_b, b_column)
        sums_a, sums_b, count, beaten = scan_row(
            side_a, side_b, target.to(tl.int32), a_target, vocab, part, parts, WORK, LANES, WIDTH
        )

        summary = summaries + tl.program_id(0).to(tl.int64) * PART_WIDTH
        _store_sums(summary, sums_a, SMOOTH_A & WORK, KL_AB & WORK)
        tl.store(summary + 8, count)
        tl.store(summary + 10, a_target)
        if STATS & WORK:
            tl.store(summary + 9, beaten)
        if PAIRED & WORK:
            _store_sums(summary + 4, sums_b, SMOOTH_B & WORK, KL_BA & WORK)
            tl.store(summary + 11, tl.load(b + offset_b + target * b_column).to(tl.float32))


@triton.jit
def _nll_and_ce(sums, at_target, smoothing, vocab):
    log_sum = tl.log(sums[1])
    nll = log_sum + (sums[0] - at_target)
    return nll, (1 - smoothing) * nll + times_or_zero(smoothing, log_sum - sums[2] / vocab)


@triton.jit
def _kl(sums, other_sums):
    return sums[3] / sums[1] + tl.log(other_sums[1] / sums[1])


@triton.jit
def row_results(a, b, a_target, b_target, beaten, terms, vocab, WORK: tl.constexpr):
    """From a whole row's sums, its loss and its `Saved` columns."""
    w0, w1, k0, k1, smoothing = terms
    a = (a[0], a[1], a[2] if SMOOTH_A & WORK else 0.0, a[3])  # so that the compiler drops a sum that has no weight
    b = (b[0], b[1], b[2] if SMOOTH_B & WORK else 0.0, b[3])
    nll, ce = _nll_and_ce(a, a_target, smoothing, vocab)
    kl_ab = _kl(a, b) if KL_AB & WORK else 0.0
    kl_ba = _kl(b, a) if KL_BA & WORK else 0.0
    loss = times_or_zero(w0, ce) + times_or_zero(k0, kl_ab) + times_or_zero(k1, kl_ba)
    of_b = (0.0, 0.0)
    if PAIRED & WORK:
        loss += times_or_zero(w1, _nll_and_ce(b, b_target, smoothing, vocab)[1])
        of_b = (b[0], tl.log(b[1]))
    stats = (0.0, 0.0, 0.0)
    if STATS & WORK:
        stats = (nll, ce, tl.where(nll == nll, 1 - beaten, 0.0))
    return loss, (a[0], tl.log(a[1]), of_b[0], of_b[1], kl_ab, kl_ba, stats[0], stats[1], stats[2], 1.0)


@triton.jit
def store_results(losses, saved, row, counted, loss, columns):
    tl.store(losses + row, tl.where(counted, loss, 0.0))
    for i in tl.static_range(SAVED_WIDTH):
        tl.store(saved + row * SAVED_WIDTH + i, tl.where(counted, columns[i], 0.0))


@triton.jit(debug=True, do_not_specialize=["parts"], do_not_specialize_on_alignment=["targets", "losses", "saved"])
def finish(
    summaries, targets, ignore_index, losses, saved, terms, vocab: tl.int32, parts: tl.int32,
    WORK: tl.constexpr, MAX_PARTS: tl.constexpr,
):  # fmt: skip
    """Merges one row's parts into its loss and its `Saved` columns."""
    row = tl.program_id(0).to(tl.int64)
    counted = is_counted(tl.load(targets + row), ignore_index, vocab)

    first = summaries + row * parts * PART_WIDTH
    each = first + tl.arange(0, MAX_PARTS) * PART_WIDTH
    mask = tl.arange(0, MAX_PARTS) < tl.where(counted, parts, 0)
    count = tl.load(each + 8, mask=mask, other=0.0)
    parts_a = _load_sums(each, mask)
    parts_b = _load_sums(each + 4, mask) if PAIRED & WORK else parts_a
    a = _total(parts_a, parts_b, count)
    b = _total(parts_b, parts_a, count)

    a_target = tl.load(first + 10, mask=counted, other=0.0)
    b_target = tl.load(first + 11, mask=counted, other=0.0) if PAIRED & WORK else 0.0
    beaten = tl.max(tl.load(each + 9, mask=mask, other=0.0), 0) if STATS & WORK else 0.0
    loss, columns = row_results(a, b, a_target, b_target, beaten, terms, vocab, WORK)
    store_results(losses, saved, row, counted, loss, columns)
