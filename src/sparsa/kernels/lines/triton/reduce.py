"""Row and column reductions, and their adjoint, in Triton."""

from collections.abc import Callable

import torch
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
from sparsa.runtime.plan import step

_SUMMARIES = {"sum": SUM, "amax": MAX, "logsumexp": EXP}


def reduce(values: Tensor, pattern: Pattern, kind: str, columns: bool, out: Tensor) -> None:
    if out.dtype.is_complex:
        return _by_parts(lambda x, to: reduce(x, pattern, kind, columns, to), values, out)
    operands = (values, None, out)
    launch_over_lines(reduce_lines_kernel, pattern, columns, operands, _SUMMARIES[kind], *out.shape[1:])


def spread(numbers: Tensor, pattern: Pattern, columns: bool, out: Tensor) -> None:
    if out.dtype.is_complex:
        return _by_parts(lambda x, to: spread(x, pattern, columns, to), numbers, out)
    launch_over_lines(spread_lines_kernel, pattern, columns, (numbers, None, out), None, *numbers.shape[1:])


def _by_parts(plan: Callable[[Tensor, Tensor], None], source: Tensor, out: Tensor) -> None:
    """A sum takes the real and the imaginary parts as two batch entries."""
    parts, results = (x.new_empty((2, *x.shape), dtype=x.dtype.to_real()) for x in (source, out))
    step(_take_apart, source, parts)
    plan(parts.flatten(0, 1), results.flatten(0, 1))
    step(_put_together, results, out)


def _take_apart(numbers: Tensor, parts: Tensor) -> None:
    parts.copy_(torch.view_as_real(numbers).movedim(-1, 0))


def _put_together(parts: Tensor, numbers: Tensor) -> None:
    torch.view_as_real(numbers).copy_(parts.movedim(0, -1))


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
