"""The forward and the backward of a row in one kernel, for a caller that owns its logits and knows the upstream.

One program reads a row for its sums, and reads it again for its gradient. Where the rows in flight fit the L2 cache,
4·N·V elements of a pair cross the memory bus. Where they do not, up to 6·N·V do, as with the two kernels.
"""

import triton
import triton.language as tl

from mnmt_kernels.loss.gpu_backward import row_constants, write_body, write_edge
from mnmt_kernels.loss.gpu_results import is_counted, row_results, store_results
from mnmt_kernels.loss.gpu_sums import read_target, scan_row
from mnmt_kernels.loss.gpu_tiles import Row, head_and_body


@triton.jit(
    debug=True,
    do_not_specialize=["row_stride"],
    do_not_specialize_on_alignment=["targets", "class_weight", "upstream", "losses", "saved"],
)
def loss_and_gradients(
    logits_a, logits_b, row_stride: tl.int64, targets, ignore_index, class_weight, upstream, losses, saved, terms,
    vocab: tl.int32, WORK: tl.constexpr, TRAINED: tl.constexpr, WRITE_A: tl.constexpr, WRITE_B: tl.constexpr,
    THREADS: tl.constexpr, LANES: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    """The gradients go over their own logits. TRAINED is WORK without what only the stats ask for."""
    index = tl.program_id(0).to(tl.int64)
    offset = index * row_stride
    a = Row(logits_a, offset, 1)
    b = Row(logits_b, offset, 1)
    column = tl.load(targets + index)
    counted = is_counted(column, ignore_index, vocab, WORK)
    target = read_target(a, b, column, counted, class_weight, terms, vocab, WORK)

    read = tl.where(counted, vocab, 0)  # an ignored row is not read
    summary = scan_row(a, b, target, class_weight, terms, read, 0, 1, WORK, LANES, WIDTH)
    loss, kept = row_results(summary, target, terms, vocab, WORK)
    store_results(losses, saved, index, counted, loss, kept)
    tl.debug_barrier()  # no thread may write before all have read

    row = row_constants(kept, counted, tl.load(upstream + index), target.column, terms, vocab, TRAINED)
    _, body = head_and_body(a, vocab, WIDTH)
    tiles = tl.cdiv(body, LANES * WIDTH)
    for done in range(tiles):
        tile = tiles - 1 - done  # backwards, so that what was read last is read again first
        write_body(a, b, a, b, row, class_weight, terms, tile, vocab, TRAINED, WRITE_A, WRITE_B, LANES * WIDTH, WIDTH)
    if WIDTH > 1:
        write_edge(a, b, a, b, row, class_weight, terms, vocab, TRAINED, WRITE_A, WRITE_B, THREADS, WIDTH)
