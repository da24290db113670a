"""How the kernels address a row, and the arithmetic that they share.

A row is read in 16-byte loads of WIDTH elements. It may start anywhere: the few columns before its first 16-byte
boundary and after its last are its *edge*, and are read one by one. The rest is its *body*.
"""

import triton
import triton.language as tl

from mnmt_kernels.loss.terms import Work

PAIRED, STATS = tl.constexpr(Work.PAIRED), tl.constexpr(Work.STATS)
SMOOTH_A, SMOOTH_B = tl.constexpr(Work.SMOOTH_A), tl.constexpr(Work.SMOOTH_B)
KL_AB, KL_BA = tl.constexpr(Work.KL_AB), tl.constexpr(Work.KL_BA)
MINUS_INF = tl.constexpr(float("-inf"))

#: Arguments that change with the batch. None is specialised, so a new number of rows compiles nothing.
UNSPECIALISED = ["inner", *(f"{side}_{axis}" for side in "ab" for axis in ("outer", "inner", "column"))]


@triton.jit
def fast_exp(x):
    return tl.exp2(x * 1.4426950408889634)  # one instruction; tl.exp adds three to keep denormal results


@triton.jit
def times_or_zero(weight, value):
    """A masked class or an unweighted term adds nothing, though its value is not finite."""
    return weight * tl.where(weight == 0, 0.0, value)


@triton.jit
def row_offset(row, inner, outer_stride, inner_stride):
    return (row // inner).to(tl.int64) * outer_stride + (row % inner).to(tl.int64) * inner_stride


@triton.jit
def head_and_body(offset, vocab, WIDTH: tl.constexpr):
    """How many columns lie before the row's first aligned one, and how many whole loads cover from there."""
    head = tl.minimum((-offset & (WIDTH - 1)).to(tl.int32), vocab)
    return head, (vocab - head) // WIDTH * WIDTH


@triton.jit
def edge_columns(index, head, body):
    """The edge's columns, for an `index` that counts from 0 to at least 2·WIDTH. The first vocab − body exist."""
    return tl.where(index < head, index, body + index)


@triton.jit
def body_pointers(base, offset, column_stride, columns, WIDTH: tl.constexpr):
    """Pointers to columns counted from the row's first aligned one. WIDTH > 1 implies unit column stride."""
    if WIDTH > 1:
        pointers = base + (offset + (WIDTH - 1)) // WIDTH * WIDTH + columns
    else:
        pointers = base + offset + columns.to(tl.int64) * column_stride
    return pointers


@triton.jit
def load_tile(pointers, mask):
    return tl.load(pointers, mask=mask, other=MINUS_INF).to(tl.float32)
