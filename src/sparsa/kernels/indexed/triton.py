"""Following a sparse index in Triton, fused with the read or the addition."""

import triton
import triton.language as tl
from torch import Tensor

from sparsa.kernels.common.lines import lines_of
from sparsa.kernels.common.triton import bitmap_has
from sparsa.kernels.indexed import problem
from sparsa.kernels.indexed.problem import Lookup, block_numbers, corners
from sparsa.pattern.validate import ceil_div
from sparsa.runtime.gpu_launch import launch
from sparsa.runtime.symbols import smaller

OUT_OF_RANGE, MISSED = tl.constexpr(problem.OUT_OF_RANGE), tl.constexpr(problem.MISSED)
_ELEMENTS = 1024  # for each program
_SLAB = 64


def follow(lookup: Lookup, out: Tensor) -> None:
    index, pattern, dim, table, x, adds, flags, _ = lookup
    lines = lines_of(pattern, False)
    size = int(lines.block_size)
    slab = min(size**2, _SLAB)
    launch(
        gather_scatter_kernel, ceil_div(lines.nnz, _ELEMENTS // slab) * (size**2 // slab), index,
        *((x, out) if adds else (out, x)), flags, corners(pattern, dim, table.shape[:-2]), lines.bitmap_ids,
        lines.bitmaps, table.row_offsets, table.column_indices, block_numbers(table), lines.nnz, lookup.lead_stride,
        table.shape[dim], *table._grid, smaller(table._grid[1], table.nnz).bit_length(), BLOCK=size,
        TABLE_BLOCK=table.block_size, AXIS=lookup.axis, ADDS=adds, ELEMENTS=_ELEMENTS, SLAB=slab,
    )  # fmt: skip


@triton.jit(do_not_specialize=["nnz", "lead_stride", "extent", "block_rows", "block_columns", "halvings"])
def gather_scatter_kernel(
    index: tl.tensor, values: tl.tensor, table: tl.tensor, flags: tl.tensor, corners: tl.tensor, bitmap_ids: tl.tensor,
    bitmaps: tl.tensor, offsets: tl.tensor, columns: tl.tensor, layout: tl.tensor, nnz: tl.tensor,
    lead_stride: tl.tensor, extent: tl.tensor, block_rows: tl.tensor, block_columns: tl.tensor, halvings: tl.tensor,
    BLOCK: tl.constexpr, TABLE_BLOCK: tl.constexpr, AXIS: tl.constexpr, ADDS: tl.constexpr, ELEMENTS: tl.constexpr,
    SLAB: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes the same SLAB elements of neighbouring blocks: mostly the same rows, whose reads share L1."""
    program, lanes, SLABS = tl.program_id(0), tl.arange(0, ELEMENTS), BLOCK * BLOCK // SLAB
    block, within = (
        (program // SLABS).to(tl.int64) * (ELEMENTS // SLAB) + lanes // SLAB,
        program % SLABS * SLAB + lanes % SLAB,
    )
    own = block * (BLOCK * BLOCK) + within
    i, j, exists = within // BLOCK % BLOCK, within % BLOCK, block < nnz
    stored = exists
    if bitmap_ids is not None:
        stored &= bitmap_has(bitmaps, tl.load(bitmap_ids + block, exists, -1), i, j, BLOCK)
    named = tl.load(index + own, exists, 0)
    inside = stored & (named >= 0) & (named < extent)
    lead = tl.load(corners + 3 * block, exists, 0)
    row = tl.load(corners + 3 * block + 1, exists, 0) * BLOCK + i
    column = tl.load(corners + 3 * block + 2, exists, 0) * BLOCK + j
    if AXIS == 0:
        lead += named.to(tl.int32) * lead_stride
    elif AXIS == 1:
        row = named.to(tl.int32)
    else:
        column = named.to(tl.int32)

    row, column = row.to(tl.uint32), column.to(tl.uint32)
    line, wanted = lead * block_rows + (row // TABLE_BLOCK).to(tl.int32), (column // TABLE_BLOCK).to(tl.int32)
    if layout is not None:
        found = tl.load(layout + line.to(tl.int64) * block_columns + wanted, inside, -1)
    else:
        found, stop = tl.load(offsets + line, inside, 0), tl.load(offsets + line + 1, inside, 0)
        for halving in range(halvings - 1, -1, -1):
            leaps = (1 << halving) < stop - found
            leaps &= tl.load(columns + found + (1 << halving), leaps, 0) <= wanted
            found = tl.where(leaps, found + (1 << halving), found)
        found = tl.where((found < stop) & (tl.load(columns + found, found < stop, 0) == wanted), found, -1)
    position = found.to(tl.int64) * (TABLE_BLOCK * TABLE_BLOCK) + (
        row % TABLE_BLOCK * TABLE_BLOCK + column % TABLE_BLOCK
    )

    if table is None:
        tl.store(values + own, tl.where(found < 0, -1, position), exists)
    elif ADDS:
        tl.atomic_add(table + position, tl.load(values + own, exists).to(tl.float32), found >= 0, sem="relaxed")
    else:
        tl.store(values + own, tl.load(table + position, found >= 0, 0.0), exists)
    if flags is not None:
        worst = tl.max(tl.where(stored & (found < 0), tl.where(inside, 1, 2), 0))
        tl.store(flags + MISSED, 1, worst > 0)
        tl.store(flags + OUT_OF_RANGE, 1, worst > 1)
