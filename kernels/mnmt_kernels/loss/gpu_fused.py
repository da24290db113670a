"""The forward and the backward of a row in one kernel, for a caller that owns its logits and knows the upstream.

One program reads a row for its sums, and reads it again for its gradient while it is still in the L2 cache. So 4·N·V
elements cross the memory bus, where the two kernels move 6·N·V.
"""

import triton
import triton.language as tl

from mnmt_kernels.loss.gpu_backward import row_constants, write_body, write_edge
from mnmt_kernels.loss.gpu_forward import is_counted, row_results, scan_row, store_results
from mnmt_kernels.loss.gpu_tiles import PAIRED, head_and_body


@triton.jit(
    debug=True,
    do_not_specialize=["row_stride"],
    do_not_specialize_on_alignment=["targets", "upstream", "losses", "saved"],
)
def loss_and_gradients(
    a, b, grad_a, grad_b, row_stride: tl.int64, targets, ignore_index, upstream, losses, saved, terms, vocab: tl.int32,
    WORK: tl.constexpr, TRAINED: tl.constexpr, THREADS: tl.constexpr, LANES: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    """A gradient is None or its own logits. TRAINED is WORK without the sums that only the stats ask for."""
    index = tl.program_id(0).to(tl.int64)
    offset = index * row_stride
    target = tl.load(targets + index)
    counted = is_counted(target, ignore_index, vocab)
    a_target = tl.load(a + offset + target, mask=counted, other=0.0).to(tl.float32)
    b_target = tl.load(b + offset + target, mask=counted, other=0.0).to(tl.float32) if PAIRED & WORK else 0.0
    column = target.to(tl.int32)

    side_a = (a, offset, 1)
    side_b = (b, offset, 1)
    read = tl.where(counted, vocab, 0)  # an ignored row is not read
    sums_a, sums_b, _, beaten = scan_row(side_a, side_b, column, a_target, read, 0, 1, WORK, LANES, WIDTH)
    loss, kept = row_results(sums_a, sums_b, a_target, b_target, beaten, terms, vocab, WORK)
    store_results(losses, saved, index, counted, loss, kept)
    tl.debug_barrier()  # no thread may write before all have read

    row = row_constants(kept, counted, tl.load(upstream + index), column, terms, vocab)
    _, body = head_and_body(offset, vocab, WIDTH)
    tiles = tl.cdiv(body, LANES * WIDTH)
    for done in range(tiles):
        tile = tiles - 1 - done  # backwards, so that what was read last is read again first
        write_body(side_a, side_b, grad_a, offset, grad_b, offset, row, tile, vocab, TRAINED, LANES * WIDTH, WIDTH)
    if WIDTH > 1:
        write_edge(side_a, side_b, grad_a, offset, grad_b, offset, row, vocab, TRAINED, THREADS, WIDTH)
