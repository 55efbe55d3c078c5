"""Softmax, log-softmax and their gradients in Triton."""

import triton
import triton.language as tl
from torch import Tensor

from sparsa.kernels.lines.triton.walk import (
    DOT,
    EXP,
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


def softmax(values: Tensor, pattern: Pattern, log: bool, columns: bool, out: Tensor) -> None:
    launch_over_lines(softmax_lines_kernel, pattern, columns, (values, None, out), EXP, LOG=log)


def softmax_backward(grad: Tensor, result: Tensor, pattern: Pattern, log: bool, columns: bool, out: Tensor) -> None:
    summary = SUM if log else DOT
    launch_over_lines(softmax_lines_kernel, pattern, columns, (grad, result, out), summary, LOG=log)


@triton.jit
def _write(
    out: tl.tensor,
    where: tl.tuple,
    tile: tl.tuple,
    line_max: tl.tensor,
    total: tl.tensor,
    SUMMARY: tl.constexpr,
    LOG: tl.constexpr,
) -> None:
    elements, stored, present = where
    x, y = tile
    if SUMMARY == EXP:
        x -= shift_for(line_max)[:, None]
        total = tl.where(total == 0, 1.0, total)  # a line that holds only minus infinity
        x = x - tl.log(total)[:, None] if LOG else tl.exp(x) * (1 / total)[:, None]
    else:
        x = x - tl.exp(y) * total[:, None] if LOG else y * (x - total[:, None])
    tl.store(out + elements, tl.where(present, x, 0.0).to(out.dtype.element_ty), stored)


@triton.jit(do_not_specialize=SIZES)
def softmax_lines_kernel(
    x: tl.tensor, y: tl.tensor, out: tl.tensor, offsets: tl.tensor, order: tl.tensor, bitmap_ids: tl.tensor,
    bitmaps: tl.tensor, pieces: tl.tensor, partials: tl.tensor, units: tl.tensor, limit: tl.tensor, nnz: tl.tensor,
    SUMMARY: tl.constexpr, LOG: tl.constexpr, BLOCK: tl.constexpr, LANES: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    """The first tile stays in registers, so a line that fits in it is read once. The rest is read again, from cache."""
    batch, unit, _, place, start, count, _ = claim(offsets, pieces, units, limit, BLOCK, LANES)
    span = (order, bitmap_ids, bitmaps, batch * nnz, place, start, count)
    head_place = locate(span, 0, BLOCK, WIDTH)
    head = read(x, y, head_place, SUMMARY)
    if pieces is None:
        line_max, total = summarise(x, y, span, head, SUMMARY, BLOCK, WIDTH)
    else:
        line_max, total = merge_pieces(pieces, partials, batch * units, unit, place, SUMMARY, BLOCK)
    _write(out, head_place, head, line_max, total, SUMMARY, LOG)
    for done in range(WIDTH // BLOCK, tl.max(count), WIDTH // BLOCK):
        where = locate(span, done, BLOCK, WIDTH)
        _write(out, where, read(x, y, where, SUMMARY), line_max, total, SUMMARY, LOG)
