"""The forward: one pass over both rows, in parts, and then a small kernel that merges each row's parts."""

import triton
import triton.language as tl

from mnmt_kernels.loss.gpu_results import is_counted, is_in_range, is_kept, row_results, store_results
from mnmt_kernels.loss.gpu_sums import LOWEST, Summary, Sums, Target, read_target, scan_row, total
from mnmt_kernels.loss.gpu_tiles import INF, UNSPECIALISED, find_row

# What `summarize` stores of a part: the `Sums` of a and of b, and then single numbers.
SUMS_A = tl.constexpr(0)
SUMS_B = tl.constexpr(6)
COLUMNS = tl.constexpr(12)
EARLIER = tl.constexpr(13)
TARGET_WEIGHT = tl.constexpr(14)
TARGET_A = tl.constexpr(15)
TARGET_B = tl.constexpr(16)
PART_WIDTH = tl.constexpr(17)


@triton.jit
def _store_sums(at, sums):
    for field in tl.static_range(SUMS_B - SUMS_A):
        tl.store(at + field, sums[field])


@triton.jit
def _load_sums(at, mask):
    return Sums(
        top=tl.load(at, mask=mask, other=LOWEST),
        exp=tl.load(at + 1, mask=mask, other=0.0),
        soft_exp=tl.load(at + 2, mask=mask, other=0.0),
        shifted=tl.load(at + 3, mask=mask, other=0.0),
        cross=tl.load(at + 4, mask=mask, other=0.0),
        moment=tl.load(at + 5, mask=mask, other=0.0),
    )


@triton.jit(do_not_specialize=[*UNSPECIALISED, "parts"], do_not_specialize_on_alignment=["targets", "class_weight"])
def summarize(
    a, a_outer: tl.int64, a_inner: tl.int64, a_column: tl.int64,
    b, b_outer: tl.int64, b_inner: tl.int64, b_column: tl.int64,
    targets, ignore_index, class_weight, summaries, terms, inner: tl.int32, vocab: tl.int32, parts: tl.int32,
    WORK: tl.constexpr, LANES: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    """The one pass over the logits. Each program takes one part of one row."""
    index = tl.program_id(0) // parts
    part = tl.program_id(0) % parts
    column = tl.load(targets + index)
    counted = is_kept(column, ignore_index) & is_in_range(column, vocab, WORK)
    if counted:
        row_a = find_row(a, index, inner, a_outer, a_inner, a_column)
        row_b = find_row(b, index, inner, b_outer, b_inner, b_column)
        target = read_target(row_a, row_b, column, counted, class_weight, terms, vocab, WORK)
        summary = scan_row(row_a, row_b, target, class_weight, terms, vocab, part, parts, WORK, LANES, WIDTH)

        at = summaries + tl.program_id(0).to(tl.int64) * PART_WIDTH
        _store_sums(at + SUMS_A, summary.a)
        _store_sums(at + SUMS_B, summary.b)
        tl.store(at + COLUMNS, summary.columns)
        tl.store(at + EARLIER, summary.earlier)
        tl.store(at + TARGET_WEIGHT, target.weight)
        tl.store(at + TARGET_A, target.a)
        tl.store(at + TARGET_B, target.b)


@triton.jit(debug=True, do_not_specialize=["parts"], do_not_specialize_on_alignment=["targets", "losses", "saved"])
def finish(
    summaries, targets, ignore_index, losses, saved, terms, vocab: tl.int32, parts: tl.int32,
    WORK: tl.constexpr, MAX_PARTS: tl.constexpr,
):  # fmt: skip
    """Merges one row's parts into its loss and its `Saved` columns."""
    index = tl.program_id(0).to(tl.int64)
    column = tl.load(targets + index)
    counted = is_counted(column, ignore_index, vocab, WORK)

    first = summaries + index * parts * PART_WIDTH
    each = first + tl.arange(0, MAX_PARTS) * PART_WIDTH
    exists = tl.arange(0, MAX_PARTS) < tl.where(counted, parts, 0)
    of_parts = Summary(
        a=_load_sums(each + SUMS_A, exists),
        b=_load_sums(each + SUMS_B, exists),
        columns=tl.load(each + COLUMNS, mask=exists, other=0.0),
        earlier=tl.load(each + EARLIER, mask=exists, other=-INF),
    )
    target = Target(
        column=column,
        is_here=column < vocab,
        weight=tl.load(first + TARGET_WEIGHT, mask=counted, other=0.0),
        a=tl.load(first + TARGET_A, mask=counted, other=0.0),
        b=tl.load(first + TARGET_B, mask=counted, other=0.0),
    )
    loss, kept = row_results(total(of_parts, terms, WORK), target, terms, vocab, WORK)
    store_results(losses, saved, index, counted, loss, kept)
