"""What the source of a score function calls.

A table's gradient has copies side by side, of which a row of scores adds to one, so that atomics seldom meet.
"""

import triton
import triton.language as tl

# The backward passes. Rows are queries in the first, and keys in the others. `FUSED` is the only pass of a
# function that learns nothing but terms of the keys and of the heads.
BY_QUERIES, BY_KEYS, FUSED = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)
_MOST_BINS = tl.constexpr(32)
_TWICE_LOG2_E = tl.constexpr(2 * 1.4426950408889634)


@triton.jit
def tanh(x: tl.tensor, ROUGH: tl.constexpr) -> tl.tensor:
    if ROUGH:  # 11 bits are enough for half types.
        return tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [x], tl.float32, is_pure=True, pack=1)
    else:
        # Near zero the exponential form cancels, and the series does not.
        square = x * x
        series = -17 / 315 + square * (62 / 2835 + square * (-1382 / 155925 + square * (21844 / 6081075)))
        series = x + x * square * (-1 / 3 + square * (2 / 15 + square * series))
        size = 1 - 2 / (tl.exp2(tl.abs(x) * _TWICE_LOG2_E) + 1)
        return tl.where(square < 0.16, series, tl.where(x < 0, -size, size))


@triton.jit
def divided(a: tl.tensor, b: tl.tensor, ROUGH: tl.constexpr) -> tl.tensor:
    return a / b if ROUGH else tl.div_rn(tl.cast(a, tl.float32), b)


@triton.jit
def quotient(x: tl.tensor, factor: tl.tensor, shift: tl.tensor) -> tl.tensor:
    sign = x >> 31
    high = tl.umulhi(((x ^ sign) << 1).to(tl.uint32), factor.to(tl.uint32))
    return (high >> shift.to(tl.uint32)).to(tl.int32) ^ sign


@triton.jit
def exists(index: tl.tensor, size: tl.tensor) -> tl.tensor:
    return index.to(tl.uint32) < size.to(tl.uint32)


@triton.jit
def limited(index: tl.tensor, size: tl.tensor) -> tl.tensor:
    """For an index that should not be negative. If it is, it is taken for a large one."""
    if index.dtype == tl.int64:
        return tl.minimum(tl.maximum(index, 0), size - 1).to(size.dtype)
    else:
        return tl.minimum(index.to(tl.uint32), (size - 1).to(tl.uint32)).to(tl.int32)


@triton.jit
def wrapped(index: tl.tensor, size: tl.tensor) -> tl.tensor:
    return limited(tl.where(index < 0, tl.maximum(index + size, 0), index), size)


@triton.jit
def _row_places(sums: tl.tuple, offset: tl.tensor, rows: tl.tensor, live: tl.tensor) -> tl.tensor:
    """Negative for a row past the end.

    It is a vector because in a tensor core's layout, Triton 3.6 repeats an atomic on a column for each register.
    """
    return tl.max(tl.where(live, offset + (rows & (sums[1] - 1)), -1), 1)


@triton.jit
def add_rows(sums: tl.tuple, offset: tl.tensor, grad: tl.tensor, rows: tl.tensor, live: tl.tensor) -> None:
    """For an element that a whole row reads."""
    total, places = tl.sum(grad, 1), _row_places(sums, offset, rows, live)
    tl.atomic_add(sums[0] + places, total, (places >= 0) & (total != 0), sem="relaxed")


@triton.jit
def add_each(
    sums: tl.tuple, offset: tl.tensor, grad: tl.tensor, rows: tl.tensor, live: tl.tensor, more: tl.tensor
) -> None:
    tl.atomic_add(sums[0] + (offset + (rows & (sums[1] - 1))) + more, grad, live & (grad != 0), sem="relaxed")


@triton.jit
def add_bins(
    sums: tl.tuple,
    offset: tl.tensor,
    grad: tl.tensor,
    rows: tl.tensor,
    live: tl.tensor,
    bins: tl.tensor,
    stride: tl.tensor,
) -> None:
    """Where each row reads a few neighbouring elements, as of relative positions, it sums for each of them first."""
    least = tl.min(bins, 1)[:, None]
    above, offset = bins - least, offset + least * stride
    count = tl.max(tl.max(above, 1), 0) + 1
    if count <= _MOST_BINS:
        places = _row_places(sums, offset, rows, live)
        for number in range(count.to(tl.int32)):
            total = tl.sum(tl.where(above == number, grad, 0.0), 1)
            tl.atomic_add(sums[0] + places + number * stride, total, (places >= 0) & (total != 0), sem="relaxed")
    else:
        add_each(sums, offset, grad, rows, live, above * stride)
