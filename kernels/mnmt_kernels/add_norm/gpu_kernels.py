"""The Triton kernels. A tile is one row, padded to BLOCK columns. A tensor that is None is compiled out.

They use no `tl.dot`, so they suit a V100 too.
"""

import triton
import triton.language as tl

from mnmt_kernels.add_norm import reference

EPSILON = tl.constexpr(reference.EPSILON)
STRIDE = tl.constexpr(reference.STRIDE)

#: These are not specialised, so that one compiled kernel serves every layer.
UNSPECIALISED = ["site", "threshold"]


@triton.jit
def _word(value: tl.constexpr):
    return tl.full([], value, tl.uint32)


@triton.jit
def _mix(x):
    x = (x ^ (x >> 16)) * _word(0x85EBCA6B)
    x = (x ^ (x >> 13)) * _word(0xC2B2AE35)
    return x ^ (x >> 16)


@triton.jit
def _drop(x, key, columns, site, threshold, scale):
    """Dropout, which is its own derivative. It multiplies, so that a value that is not finite stays so."""
    row_start = _mix(key.to(tl.uint32) + site.to(tl.uint32) * _word(STRIDE))
    draws = _mix(row_start + columns.to(tl.uint32) * _word(STRIDE)) >> 8
    return x * tl.where(draws.to(tl.int32) >= threshold, scale, 0.0)


@triton.jit
def _load(pointers, mask):
    return tl.load(pointers, mask=mask, other=0.0).to(tl.float32)


@triton.jit
def _standardise(x, mask, WIDTH: tl.constexpr):
    centred = tl.where(mask, x - tl.sum(x, 0) / WIDTH, 0.0)
    inverse_deviation = tl.rsqrt(tl.sum(centred * centred, 0) / WIDTH + EPSILON)
    return centred * inverse_deviation, inverse_deviation


@triton.jit(do_not_specialize=UNSPECIALISED, do_not_specialize_on_alignment=["keys"])
def forward_rows(
    branch, bias, residual, gain, shift, keys, total, normed, wide,
    site: tl.int32, threshold: tl.int32, scale, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0)
    columns = tl.arange(0, BLOCK)
    offsets = row.to(tl.int64) * WIDTH + columns
    mask = columns < WIDTH

    x = _load(branch + offsets, mask)
    if bias is not None:
        x += _load(bias + columns, mask)
    if keys is not None:
        x = _drop(x, tl.load(keys + row), columns, site, threshold, scale)
    if residual is not None:
        x += _load(residual + offsets, mask)
    tl.store(total + offsets, x, mask)
    if gain is not None:
        standard, _ = _standardise(x, mask, WIDTH)
        x = standard * _load(gain + columns, mask) + _load(shift + columns, mask)
    tl.store(normed + offsets, x, mask)
    if wide is not None:
        tl.store(wide + offsets, x, mask)


@triton.jit(do_not_specialize=[*UNSPECIALISED, "rows"], do_not_specialize_on_alignment=["keys"])
def backward_rows(
    total, gain, keys, grad_total, grad_normed, grad_wide, grad_branch, grad_residual, parts, rows: tl.int32,
    site: tl.int32, threshold: tl.int32, scale, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Each program takes every n-th row, and leaves its sums of the parameters' gradients in `parts` [n, 3, WIDTH]."""
    columns = tl.arange(0, BLOCK)
    mask = columns < WIDTH
    grad_bias = tl.zeros([BLOCK], tl.float32)
    grad_gain = tl.zeros([BLOCK], tl.float32)
    grad_shift = tl.zeros([BLOCK], tl.float32)

    for row in range(tl.program_id(0), rows, tl.num_programs(0)):
        offsets = tl.cast(row, tl.int64) * WIDTH + columns
        # All of a row's loads come before its sums, so that they are in flight together.
        grad = tl.zeros([BLOCK], tl.float32)
        around_norm = tl.zeros([BLOCK], tl.float32)
        if grad_normed is not None:
            grad += _load(grad_normed + offsets, mask)
        if grad_wide is not None:
            grad += _load(grad_wide + offsets, mask)
        if grad_total is not None:
            around_norm = _load(grad_total + offsets, mask)
        if gain is not None:
            # With u the standardised total and g = grad·gain, the total's is (g − mean(g) − u·mean(g·u)) / deviation.
            g = grad * _load(gain + columns, mask)
            u, inverse_deviation = _standardise(_load(total + offsets, mask), mask, WIDTH)
            grad_gain += grad * u
            grad_shift += grad
            grad = (g - tl.sum(g, 0) / WIDTH - u * (tl.sum(g * u, 0) / WIDTH)) * inverse_deviation
        grad += around_norm
        if grad_residual is not None:
            tl.store(grad_residual + offsets, grad, mask)
        if keys is not None:
            grad = _drop(grad, tl.load(keys + row), columns, site, threshold, scale)
        tl.store(grad_branch + offsets, grad, mask)
        grad_bias += grad

    part = parts + tl.program_id(0) * 3 * WIDTH + columns
    tl.store(part, grad_bias, mask)
    tl.store(part + WIDTH, grad_gain, mask)
    tl.store(part + 2 * WIDTH, grad_shift, mask)
