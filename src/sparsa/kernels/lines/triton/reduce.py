"""Row and column reductions, and their adjoint, in Triton."""

import triton
import triton.language as tl
from torch import Tensor

from sparsa.kernels.lines.triton.walk import (
    EXP,
    MAX,
    SIZES,
    SUM,
    claim,
    launch_over_lines,
    locate,
    merge_pieces,
    read,
    shift_for,
    summarise,
)
from sparsa.pattern import Pattern

_SUMMARIES = {"sum": SUM, "amax": MAX, "logsumexp": EXP}


def reduce(values: Tensor, pattern: Pattern, kind: str, columns: bool, out: Tensor) -> None:
    operands = (values, None, out)
    launch_over_lines(reduce_lines_kernel, pattern, columns, operands, _SUMMARIES[kind], *out.shape[1:])


def spread(numbers: Tensor, pattern: Pattern, columns: bool, out: Tensor) -> None:
    launch_over_lines(spread_lines_kernel, pattern, columns, (numbers, None, out), None, *numbers.shape[1:])


@triton.jit
def _dense_index(
    batch: tl.tensor, line: tl.tensor, place: tl.tensor, leads: tl.tensor, extent: tl.tensor, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Where each lane's number lies in (batch, leads, extent), and whether the lane is inside the shape."""
    block_lines = (extent - 1) // BLOCK + 1
    index = (line % block_lines) * BLOCK + place
    return (batch * leads + line // block_lines) * extent + index, index < extent


@triton.jit(do_not_specialize=[*SIZES, "leads", "extent"])
def reduce_lines_kernel(
    x: tl.tensor, y: tl.tensor, out: tl.tensor, offsets: tl.tensor, order: tl.tensor, bitmap_ids: tl.tensor,
    bitmaps: tl.tensor, pieces: tl.tensor, partials: tl.tensor, units: tl.tensor, limit: tl.tensor, nnz: tl.tensor,
    leads: tl.tensor, extent: tl.tensor, SUMMARY: tl.constexpr, BLOCK: tl.constexpr, LANES: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    batch, unit, line, place, start, count, active = claim(offsets, pieces, units, limit, BLOCK, LANES)
    if pieces is None:
        span = (order, bitmap_ids, bitmaps, batch * nnz, place, start, count)
        head = read(x, y, locate(span, 0, BLOCK, WIDTH), SUMMARY)
        line_max, total = summarise(x, y, span, head, SUMMARY, BLOCK, WIDTH)
    else:
        line_max, total = merge_pieces(pieces, partials, batch * units, unit, place, SUMMARY, BLOCK)
        active = tl.load(pieces + unit * 5 + 3) == unit
    if SUMMARY == MAX:
        total = tl.where(total > 0, float("nan"), line_max)
    if SUMMARY == EXP:
        total = shift_for(line_max) + tl.log(total)
    index, inside = _dense_index(batch, line, place, leads, extent, BLOCK)
    tl.store(out + index, total, active & inside)


@triton.jit(do_not_specialize=[*SIZES, "leads", "extent"])
def spread_lines_kernel(
    x: tl.tensor, y: tl.tensor, out: tl.tensor, offsets: tl.tensor, order: tl.tensor, bitmap_ids: tl.tensor,
    bitmaps: tl.tensor, pieces: tl.tensor, partials: tl.tensor, units: tl.tensor, limit: tl.tensor, nnz: tl.tensor,
    leads: tl.tensor, extent: tl.tensor, BLOCK: tl.constexpr, LANES: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    batch, _, line, place, start, count, active = claim(offsets, pieces, units, limit, BLOCK, LANES)
    index, inside = _dense_index(batch, line, place, leads, extent, BLOCK)
    numbers = tl.load(x + index, active & inside, other=0.0)[:, None]
    span = (order, bitmap_ids, bitmaps, batch * nnz, place, start, count)
    for done in range(0, tl.max(count), WIDTH // BLOCK):
        elements, stored, present = locate(span, done, BLOCK, WIDTH)
        tl.store(out + elements, tl.where(present, numbers, tl.zeros_like(numbers)), stored)
