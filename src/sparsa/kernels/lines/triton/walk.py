"""What the Triton kernels over rows or columns share: who takes which line, and how a line is read and summarised.

A program holds a tile of `LANES` lines by `WIDTH` positions along them. Short lines are taken whole, in order. Long
ones would hold up their neighbours, so they are cut into pieces: one launch summarises each piece, and in the next each
piece merges the summaries of its line in a fixed order. There are no atomics, so results repeat exactly.
"""

from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from sparsa.kernels.common.dtypes import wide_dtype
from sparsa.kernels.common.lines import Lines, lines_of
from sparsa.kernels.common.triton import bitmap_has, widened
from sparsa.pattern import Pattern
from sparsa.pattern.validate import INDEX_LIMIT, ceil_div
from sparsa.runtime.env import is_capturing
from sparsa.runtime.gpu_launch import launch
from sparsa.runtime.tables import derived

# A summary is a pair (line_max, total).
SUM = tl.constexpr(0)  # total of x
DOT = tl.constexpr(1)  # total of x * y
MAX = tl.constexpr(2)  # maximum of x; total counts NaN, which a hardware maximum drops
EXP = tl.constexpr(3)  # maximum of x; total of exp(x - shift_for(line_max))

MAX_PIECES = tl.constexpr(64)
INFINITY = tl.constexpr(float("inf"))
SIZES = ["units", "limit", "nnz"]


@dataclass(frozen=True)
class Tile:
    """The shape of one program's work."""

    lanes: int
    width: int  # at least the block size
    warps: int


@dataclass(frozen=True)
class Config:
    """Launch choices. Lengths count entries."""

    whole: Tile
    longest_whole: int
    piece: Tile  # no more lanes than the block size, so that a program has one piece
    piece_length: int = 2048


def choose_config(lines: Lines) -> Config:
    """Rules measured on an H100."""
    size = int(lines.block_size)
    if size >= 16:
        tile = Tile(min(size, 32), 128, 4) if lines.order is not None else Tile(2, 512, 1)
        return Config(tile, 8192, tile)
    typical = lines.nnz * size // lines.block_lines
    if typical <= 32:
        return Config(Tile(64, 16, 4), 64, Tile(size, 512 // size, 1), 512)
    width = 128 if typical <= 128 else 512
    return Config(Tile(512 // width, width, 1), 8192 if width == 512 else 2 * width, Tile(size, 512 // size, 1))


def launch_over_lines(
    kernel: Any,
    pattern: Pattern,
    columns: bool,
    operands: tuple[Tensor, Tensor | None, Tensor],
    summary: tl.constexpr | None,
    *arguments: Any,
    **constants: Any,
) -> None:
    """Run `kernel(x, y, out, <lines>, *arguments)` on every line. The first dimension of each operand is the batch."""
    lines = lines_of(pattern, columns)
    config, size, batch = choose_config(lines), int(lines.block_size), operands[0].shape[0]
    limit, step = max(1, config.longest_whole // size), max(1, config.piece_length // size)

    def run(kernel: Any, tile: Tile, pieces: Tensor | None, partials: Tensor | None, *rest: Any, **named: Any) -> None:
        units = lines.block_lines if pieces is None else pieces.shape[0]
        tables = (lines.offsets, lines.order, lines.bitmap_ids, lines.bitmaps, pieces, partials)
        shape = {"BLOCK": size, "LANES": tile.lanes, "WIDTH": tile.width, "num_warps": tile.warps}
        programs = batch * ceil_div(units * size, tile.lanes)
        launch(kernel, programs, *operands, *tables, units, limit, lines.nnz, *rest, **shape, **named)

    if summary is not None:
        constants["SUMMARY"] = summary.value
    pieces = None if lines.length <= config.longest_whole else _pieces(pattern, columns, limit, step)
    if pieces is None:
        limit = INDEX_LIMIT
    else:
        partials = None
        if summary is not None:
            partials = pieces.new_empty((batch, pieces.shape[0], size, 2), dtype=wide_dtype(operands[0].dtype))
            run(line_partials_kernel, config.piece, pieces, partials, SUMMARY=summary.value)
        run(kernel, config.piece, pieces, partials, *arguments, **constants)
    run(kernel, config.whole, None, None, *arguments, **constants)


@derived
def _pieces(pattern: Pattern, columns: bool, limit: int, step: int) -> Tensor | None:
    """For each piece of the lines with over `limit` blocks: line, start, stop, its line's first piece, their count."""
    if (pattern._longest[columns] or INDEX_LIMIT) <= limit or is_capturing():  # Finding them waits for the GPU.
        return None
    offsets = lines_of(pattern, columns).offsets
    lengths = offsets.diff().long()
    counts = ((lengths + (step - 1)) // step).clamp_(max=MAX_PIECES.value) * (lengths > limit)
    ends = counts.cumsum(0)
    if not (total := int(ends[-1])):
        return None
    numbers = torch.arange(total, device=offsets.device)
    line = torch.searchsorted(ends, numbers, right=True)
    count, first = counts[line], (ends - counts)[line]
    rank = numbers - first
    start, stop = (offsets[line] + lengths[line] * edge // count for edge in (rank, rank + 1))
    return torch.stack([line, start, stop, first, count], dim=1).int()


@triton.jit
def claim(
    offsets: tl.tensor, pieces: tl.tensor, units: tl.tensor, limit: tl.tensor, BLOCK: tl.constexpr, LANES: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """This program's batch entry and, for each lane: unit, block line, place in the block, blocks, whether to work."""
    programs = tl.cdiv(tl.cast(units, tl.int64) * BLOCK, LANES).to(tl.int32)
    batch = (tl.program_id(0) // programs).to(tl.int64)
    lanes = (tl.program_id(0) % programs).to(tl.int64) * LANES + tl.arange(0, LANES)
    unit, place = lanes // BLOCK, (lanes % BLOCK).to(tl.int32)
    active = unit < units
    if pieces is None:
        line = unit.to(tl.int32)
        start = tl.load(offsets + unit, active, other=0)
        count = tl.load(offsets + unit + 1, active, other=0) - start
        active &= count <= limit
        count = tl.where(active, count, 0)
    else:
        line, start = tl.load(pieces + unit * 5), tl.load(pieces + unit * 5 + 1)
        count = tl.load(pieces + unit * 5 + 2) - start
    return batch, unit, line, place, start, count, active


@triton.jit
def locate(span: tl.tuple, done: tl.tensor, BLOCK: tl.constexpr, WIDTH: tl.constexpr) -> tuple[tl.tensor, ...]:
    """The tile that follows `done` blocks: its element offsets, which are in stored blocks, and which are present."""
    order, bitmap_ids, bitmaps, first_block, place, start, count = span
    positions = tl.arange(0, WIDTH)[None, :]
    steps = done + positions // BLOCK
    stored = steps < count[:, None]
    blocks = start[:, None] + steps
    if order is None:
        i, j = place[:, None], positions % BLOCK
    else:
        i, j = positions % BLOCK, place[:, None]
        blocks = tl.load(order + blocks, stored, other=0)
    present = stored
    if bitmap_ids is not None:
        present &= bitmap_has(bitmaps, tl.load(bitmap_ids + blocks, stored, other=-1), i, j, BLOCK)
    return (first_block + blocks) * (BLOCK * BLOCK) + i * BLOCK + j, stored, present


@triton.jit
def read(x: tl.tensor, y: tl.tensor, where: tl.tuple, SUMMARY: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """A tile of x and of y (x again without y), widened, neutral where nothing is present."""
    elements, stored, present = where
    neutral: tl.constexpr = -INFINITY if SUMMARY >= MAX else 0.0
    first = tl.where(present, widened(tl.load(x + elements, stored)), neutral)
    second = first
    if y is not None:
        second = tl.where(present, widened(tl.load(y + elements, stored)), 0.0)
    return first, second


@triton.jit
def shift_for(line_max: tl.tensor) -> tl.tensor:
    """What to subtract before exponentiating."""
    return tl.where(tl.abs(line_max) == INFINITY, 0.0, line_max)


@triton.jit
def summarise_tile(x: tl.tensor, y: tl.tensor, SUMMARY: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The summary of each lane of one tile."""
    if SUMMARY >= MAX:
        line_max = tl.max(x, 1)
        total = tl.sum(tl.exp(x - shift_for(line_max)[:, None]) if SUMMARY == EXP else (x != x).to(x.dtype), 1)
    else:
        total = tl.sum(x * y if SUMMARY == DOT else x, 1)
        line_max = tl.zeros_like(total)
    return line_max, total


@triton.jit
def summarise(
    x: tl.tensor,
    y: tl.tensor,
    span: tl.tuple,
    head: tl.tuple,
    SUMMARY: tl.constexpr,
    BLOCK: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The summary of each lane's blocks, whose first tile `head` the caller has read."""
    line_max, total = summarise_tile(head[0], head[1], SUMMARY)
    for done in range(WIDTH // BLOCK, tl.max(span[6]), WIDTH // BLOCK):
        tile_x, tile_y = read(x, y, locate(span, done, BLOCK, WIDTH), SUMMARY)
        tile_max, tile_total = summarise_tile(tile_x, tile_y, SUMMARY)
        merged = tl.maximum(line_max, tile_max)
        if SUMMARY == EXP:
            total *= tl.exp(line_max - shift_for(merged))
            tile_total *= tl.exp(tile_max - shift_for(merged))
        line_max, total = merged, total + tile_total
    return line_max, total


@triton.jit
def merge_pieces(
    pieces: tl.tensor,
    partials: tl.tensor,
    first_unit: tl.tensor,
    unit: tl.tensor,
    place: tl.tensor,
    SUMMARY: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The summary of each lane's whole line."""
    first, count = tl.load(pieces + unit * 5 + 3), tl.load(pieces + unit * 5 + 4)
    ranks = tl.arange(0, MAX_PIECES)[None, :]
    partials += ((first_unit + first[:, None] + ranks) * BLOCK + place[:, None]) * 2
    maxima = tl.load(partials, ranks < count[:, None], other=-INFINITY)
    totals = tl.load(partials + 1, ranks < count[:, None], other=0.0)
    line_max = tl.max(maxima, 1)
    if SUMMARY == EXP:
        totals *= tl.exp(maxima - shift_for(line_max)[:, None])
    return line_max, tl.sum(totals, 1)


@triton.jit(do_not_specialize=SIZES)
def line_partials_kernel(
    x: tl.tensor, y: tl.tensor, out: tl.tensor, offsets: tl.tensor, order: tl.tensor, bitmap_ids: tl.tensor,
    bitmaps: tl.tensor, pieces: tl.tensor, partials: tl.tensor, units: tl.tensor, limit: tl.tensor, nnz: tl.tensor,
    SUMMARY: tl.constexpr, BLOCK: tl.constexpr, LANES: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    batch, unit, _, place, start, count, _ = claim(offsets, pieces, units, limit, BLOCK, LANES)
    span = (order, bitmap_ids, bitmaps, batch * nnz, place, start, count)
    head = read(x, y, locate(span, 0, BLOCK, WIDTH), SUMMARY)
    line_max, total = summarise(x, y, span, head, SUMMARY, BLOCK, WIDTH)
    partials += ((batch * units + unit) * BLOCK + place) * 2
    tl.store(partials, line_max)
    tl.store(partials + 1, total)
