"""The Triton kernels of the sampled product. launches.py plans them.

An operand is a pointer, two strides between matrices, and a pitch: the stride of whichever of its last two dimensions
is not contiguous. It is ACROSS if the contiguous one runs across its rows rather than along the inner dimension. ALIGN
divides the strides and the length of the contiguous dimension.
"""

import triton
import triton.language as tl

from sparsa.kernels.common.triton import aligned, bitmap_has

_SIZES = [
    *(f"{side}_{stride}" for side in ("left", "right") for stride in ("major", "minor", "pitch")),
    *("inner", "height", "width", "leads", "minor_count", "nnz", "programs"),
]


@triton.jit
def _matrix(
    base: tl.tensor, major: tl.tensor, minor: tl.tensor, index: tl.tensor, minor_count: tl.tensor, ALIGN: tl.constexpr
) -> tl.tensor:
    outer, rest = (index // minor_count).to(tl.int64), (index % minor_count).to(tl.int64)
    return base + outer * aligned(major, ALIGN) + rest * aligned(minor, ALIGN)


@triton.jit(do_not_specialize=_SIZES)
def csr_sddmm(
    left: tl.tensor, left_major: tl.tensor, left_minor: tl.tensor, left_pitch: tl.tensor, right: tl.tensor,
    right_major: tl.tensor, right_minor: tl.tensor, right_pitch: tl.tensor, out: tl.tensor, row_indices: tl.tensor,
    column_indices: tl.tensor, inner: tl.tensor, height: tl.tensor, width: tl.tensor, leads: tl.tensor,
    minor_count: tl.tensor, nnz: tl.tensor, programs: tl.tensor, GROUP: tl.constexpr, DEPTH: tl.constexpr,
    ALIGN: tl.constexpr, STACKED: tl.constexpr,
) -> None:  # fmt: skip
    """Block size 1, neither operand ACROSS. Every program takes the same number of entries, wherever rows end."""
    batch = tl.program_id(0) // programs
    entries = (tl.program_id(0) % programs).to(tl.int64) * GROUP + tl.arange(0, GROUP)
    rows = tl.load(row_indices + entries, entries < nnz, other=0)
    columns = tl.load(column_indices + entries, entries < nnz, other=0)
    matrix = batch
    if STACKED:
        matrix, rows = batch * leads + rows // height, rows % height
    left = _matrix(left, left_major, left_minor, matrix, minor_count, ALIGN)
    right = _matrix(right, right_major, right_minor, matrix, minor_count, ALIGN)
    left += rows.to(tl.int64) * aligned(left_pitch, ALIGN)
    right += columns.to(tl.int64) * aligned(right_pitch, ALIGN)
    total = tl.zeros((GROUP,), tl.float32)
    for start in range(0, inner, DEPTH):
        steps = (start + tl.arange(0, DEPTH))[None, :]
        x = tl.load(left[:, None] + steps, steps < aligned(inner, ALIGN), other=0.0)
        y = tl.load(right[:, None] + steps, steps < aligned(inner, ALIGN), other=0.0)
        total += tl.sum(x.to(tl.float32) * y.to(tl.float32), 1)
    tl.store(out + batch.to(tl.int64) * nnz + entries, total.to(out.dtype.element_ty), entries < nnz)


@triton.jit
def _rows(
    base: tl.tensor, pitch: tl.tensor, rows: tl.tensor, extent: tl.tensor, ACROSS: tl.constexpr, ALIGN: tl.constexpr
) -> tl.tuple:
    """Pointers to some rows of an operand, which of them exist, and the stride along the inner dimension."""
    pitch = aligned(pitch, ALIGN).to(tl.int64)
    if ACROSS:
        return base + rows, rows < aligned(extent, ALIGN), pitch
    else:
        return base + rows * pitch, rows < extent, 1


@triton.jit
def _product(
    x: tl.tuple, y: tl.tuple, start: tl.tensor, stop: tl.tensor, DEPTH: tl.constexpr, PRECISION: tl.constexpr
) -> tl.tensor:
    """The float32 dot product of each row of x with each row of y, between two steps of the inner dimension."""
    x_rows, x_inside, x_step = x
    y_rows, y_inside, y_step = y
    steps = tl.arange(0, DEPTH)
    x_tile = x_rows[:, None] + (start + steps[None, :]) * x_step
    y_tile = y_rows[None, :] + (start + steps[:, None]) * y_step
    tile = tl.zeros((x_rows.shape[0], y_rows.shape[0]), tl.float32)
    for done in range(start, stop, DEPTH):
        live = steps < stop - done
        x_values = tl.load(x_tile, x_inside[:, None] & live[None, :], other=0.0)
        y_values = tl.load(y_tile, y_inside[None, :] & live[:, None], other=0.0)
        tile = tl.dot(x_values, y_values, tile, input_precision=PRECISION)
        x_tile += x_step * DEPTH
        y_tile += y_step * DEPTH
    return tile


@triton.jit(do_not_specialize=[*_SIZES, "batches", "share"])
def bsr_sddmm(
    left: tl.tensor, left_major: tl.tensor, left_minor: tl.tensor, left_pitch: tl.tensor, right: tl.tensor,
    right_major: tl.tensor, right_minor: tl.tensor, right_pitch: tl.tensor, out: tl.tensor, tiles: tl.tensor,
    bitmap_ids: tl.tensor, bitmaps: tl.tensor, inner: tl.tensor, height: tl.tensor, width: tl.tensor, leads: tl.tensor,
    minor_count: tl.tensor, nnz: tl.tensor, programs: tl.tensor, batches: tl.tensor, share: tl.tensor,
    BLOCK: tl.constexpr, MEMBERS: tl.constexpr, GROUP: tl.constexpr, DEPTH: tl.constexpr, ALIGN: tl.constexpr,
    LEFT_ACROSS: tl.constexpr, RIGHT_ACROSS: tl.constexpr, TRANSPOSED: tl.constexpr, PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    """One tile of tiles.py, over `share` steps of DEPTH. `out` is (inner parts, batches, nnz, b, b)."""
    layer = tl.program_id(0) // programs
    tiles += (tl.program_id(0) % programs).to(tl.int64) * (1 + GROUP + MEMBERS * GROUP)
    i, j = tl.arange(0, MEMBERS * BLOCK), tl.arange(0, GROUP * BLOCK)
    strip, block_columns = tl.load(tiles), tl.load(tiles + 1 + j // BLOCK)
    if strip < 0:
        return
    strips = (height - 1) // (MEMBERS * BLOCK) + 1
    matrix = layer % batches * leads + strip // strips
    rows = (strip % strips).to(tl.int64) * (MEMBERS * BLOCK) + i
    columns = tl.where(block_columns < 0, (width - 1) // BLOCK + 1, block_columns).to(tl.int64) * BLOCK + j % BLOCK
    left = _matrix(left, left_major, left_minor, matrix, minor_count, ALIGN)
    right = _matrix(right, right_major, right_minor, matrix, minor_count, ALIGN)
    x = _rows(left, left_pitch, rows, height, LEFT_ACROSS, ALIGN)
    y = _rows(right, right_pitch, columns, width, RIGHT_ACROSS, ALIGN)
    start = layer // batches * share * DEPTH
    length = tl.minimum(share * DEPTH, inner - start)
    stop = start + (length if LEFT_ACROSS and RIGHT_ACROSS else aligned(length, ALIGN))
    if TRANSPOSED:
        tile = _product(y, x, start, stop, DEPTH, PRECISION).T
    else:
        tile = _product(x, y, start, stop, DEPTH, PRECISION)
    # Padding is zero, but the other factor may not be finite.
    tile = tl.where(x[1][:, None] & y[1][None, :], tile, 0.0).to(out.dtype.element_ty)

    out += layer.to(tl.int64) * nnz * (BLOCK * BLOCK)
    i, places = i[:, None], (j % BLOCK)[None, :]
    for member in tl.static_range(MEMBERS):
        blocks = tl.load(tiles + 1 + (1 + member) * GROUP + j // BLOCK)[None, :]
        kept = tile
        if bitmap_ids is not None:
            ids = tl.load(bitmap_ids + blocks, blocks >= 0, other=-1)
            if tl.max(ids) >= 0:
                kept = tl.where(bitmap_has(bitmaps, ids, i % BLOCK, places, BLOCK), tile, tl.zeros_like(tile))
        target = out + blocks.to(tl.int64) * (BLOCK * BLOCK) + places + i % BLOCK * BLOCK
        tl.store(target, kept, (blocks >= 0) & (i // BLOCK == member))


@triton.jit(do_not_specialize=_SIZES)
def bsr_sddmm_short_k(
    left: tl.tensor, left_major: tl.tensor, left_minor: tl.tensor, left_pitch: tl.tensor, right: tl.tensor,
    right_major: tl.tensor, right_minor: tl.tensor, right_pitch: tl.tensor, out: tl.tensor, tiles: tl.tensor,
    bitmap_ids: tl.tensor, bitmaps: tl.tensor, inner: tl.tensor, height: tl.tensor, width: tl.tensor, leads: tl.tensor,
    minor_count: tl.tensor, nnz: tl.tensor, programs: tl.tensor, BLOCK: tl.constexpr, GROUP: tl.constexpr,
    DEPTH: tl.constexpr, ALIGN: tl.constexpr, LEFT_ACROSS: tl.constexpr, RIGHT_ACROSS: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    """One tile of one member, block by block, for an inner size of at most DEPTH. The left rows are read once."""
    batch, i, steps = tl.program_id(0) // programs, tl.arange(0, BLOCK), tl.arange(0, DEPTH)
    tiles += (tl.program_id(0) % programs).to(tl.int64) * (1 + 2 * GROUP)
    strip, first = tl.load(tiles), tl.load(tiles + 1 + GROUP)
    count = tl.sum((tl.load(tiles + 1 + tl.arange(0, GROUP)) >= 0).to(tl.int32))
    if strip < 0:
        return
    strips = (height - 1) // BLOCK + 1
    matrix = batch * leads + strip // strips
    left = _matrix(left, left_major, left_minor, matrix, minor_count, ALIGN)
    right = _matrix(right, right_major, right_minor, matrix, minor_count, ALIGN)
    live = steps < (inner if LEFT_ACROSS and RIGHT_ACROSS else aligned(inner, ALIGN))
    rows = (strip % strips).to(tl.int64) * BLOCK + i
    x_rows, x_inside, x_step = _rows(left, left_pitch, rows, height, LEFT_ACROSS, ALIGN)
    x = tl.load(x_rows[:, None] + steps[None, :] * x_step, x_inside[:, None] & live[None, :], other=0.0)
    out += (batch.to(tl.int64) * nnz + first) * (BLOCK * BLOCK)
    for slot in range(count):
        columns = tl.load(tiles + 1 + slot).to(tl.int64) * BLOCK + i
        y_rows, y_inside, y_step = _rows(right, right_pitch, columns, width, RIGHT_ACROSS, ALIGN)
        y = tl.load(y_rows[None, :] + steps[:, None] * y_step, y_inside[None, :] & live[:, None], other=0.0)
        kept = x_inside[:, None] & y_inside[None, :]  # Padding is zero, but the other factor may not be finite.
        tile = tl.where(kept, tl.dot(x, y, input_precision=PRECISION), 0.0).to(out.dtype.element_ty)
        if bitmap_ids is not None:
            bitmap = tl.load(bitmap_ids + first + slot)
            if bitmap >= 0:
                tile = tl.where(bitmap_has(bitmaps, bitmap, i[:, None], i[None, :], BLOCK), tile, tl.zeros_like(tile))
        tl.store(out + slot * (BLOCK * BLOCK) + i[:, None] * BLOCK + i[None, :], tile)


@triton.jit(do_not_specialize=["count"])
def sddmm_combine(parts: tl.tensor, out: tl.tensor, size: tl.tensor, count: tl.tensor, ELEMENTS: tl.constexpr) -> None:
    """`parts` is float32 (count, size)."""
    places = tl.program_id(0).to(tl.int64) * ELEMENTS + tl.arange(0, ELEMENTS)
    total, parts = tl.zeros((ELEMENTS,), tl.float32), parts + places
    for _ in tl.range(count, loop_unroll_factor=4):
        total += tl.load(parts, places < size)
        parts += size
    tl.store(out + places, total.to(out.dtype.element_ty), places < size)
