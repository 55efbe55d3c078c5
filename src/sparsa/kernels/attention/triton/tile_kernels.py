"""The planner's kernels that find the tiles of each tile row. They leave its run: a first position and a count."""

import triton
import triton.language as tl

from sparsa.kernels.attention.triton.schedule import Walk
from sparsa.kernels.attention.triton.walk import EVALUATED, FULL, SPANS, evaluate
from sparsa.support.rules import sequences

NO_LIMIT = tl.constexpr(sequences.NO_LIMIT)


@triton.jit
def _store_run(walk: Walk, runs_at: tl.tensor, first: tl.tensor, count: tl.tensor) -> None:
    tl.store(walk.table + runs_at + 2 * tl.program_id(0), first)
    tl.store(walk.table + runs_at + 2 * tl.program_id(0) + 1, tl.maximum(count, 1))


@triton.jit
def clamped(x: tl.tensor, lo: tl.tensor, hi: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(x, lo), hi)


@triton.jit
def _offset(address: tl.tensor) -> tl.tensor:
    """Any number may be there, and sums of them must not overflow."""
    return clamped(tl.load(address).to(tl.int64), -(2**33), 2**33)


@triton.jit(do_not_specialize=["runs_at"])
def attn_plan_spans(
    walk: Walk,
    runs_at: tl.tensor,
    of_rows: tl.tuple,
    of_columns: tl.tuple,
    sizes: tl.tuple,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Each row keeps its sequence's columns, within a window around the diagonal through the sequence's end."""
    count, halvings, lo, hi = sizes
    entry = (tl.program_id(0) // walk.tile_rows).to(tl.int64)
    row_offsets, column_offsets = of_rows[0] + entry * of_rows[1], of_columns[0] + entry * of_columns[1]
    rows = tl.program_id(0) % walk.tile_rows * HEIGHT + tl.arange(0, HEIGHT)
    passed = tl.zeros_like(rows)  # offsets that are at most the row
    for halving in range(halvings, -1, -1):
        leap = passed + (1 << halving)
        within = leap <= count + 1
        passed = tl.where(within & (tl.load(row_offsets + leap - 1, within, 0) <= rows), leap, passed)
    following = tl.minimum(passed, count)
    first, end = _offset(column_offsets + tl.maximum(passed - 1, 0)), _offset(column_offsets + following)
    diagonal = rows + end - _offset(row_offsets + following)
    start = tl.where(lo > -NO_LIMIT, clamped(diagonal + lo, first, end), first)
    stop = tl.where(hi < NO_LIMIT, clamped(diagonal + hi + 1, first, end), end)
    start, stop = clamped(start, 0, walk.columns).to(tl.int32), clamped(stop, 0, walk.columns).to(tl.int32)
    spans = walk.table + (walk.spans_at + entry * walk.span_stride) + 2 * rows
    tl.store(spans, start, rows < walk.rows)
    tl.store(spans + 1, stop, rows < walk.rows)

    start, stop = tl.maximum(start, rows + walk.band_lo), tl.minimum(stop, rows + walk.band_hi + 1)
    filled, beyond = (rows < walk.rows) & (start < stop), tl.cdiv(walk.columns, WIDTH)
    left = tl.min(tl.where(filled, start // WIDTH, beyond))
    _store_run(walk, runs_at, left, tl.max(tl.where(filled, tl.cdiv(stop, WIDTH), 0)) - left)


@triton.jit
def extremes_along(values: tl.tensor, AXIS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The least and the greatest, which are both NaN if any value is."""
    lo, hi = tl.min(values, AXIS), tl.max(values, AXIS)
    if values.dtype.is_floating():
        has_nan = tl.max((values != values).to(tl.int32), AXIS) > 0
        lo, hi = tl.where(has_nan, float("nan"), lo), tl.where(has_nan, float("nan"), hi)
    return lo.to(values.dtype), hi.to(values.dtype)


@triton.jit
def attn_plan_terms(
    terms: tl.tuple, extremes: tl.tuple, sizes: tl.tuple, WIDTH: tl.constexpr, TOGETHER: tl.constexpr
) -> None:
    """Fills `extremes`, `(entries, tile columns, 2)` for each term of the columns."""
    count = tl.cdiv(sizes[0], WIDTH)
    entry = (tl.program_id(0) // tl.cdiv(count, TOGETHER)).to(tl.int64)
    tiles = tl.program_id(0) % tl.cdiv(count, TOGETHER) * TOGETHER + tl.arange(0, TOGETHER)
    columns = tl.minimum(tiles[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :], sizes[0] - 1)
    for term in tl.static_range(len(terms)):
        lo, hi = extremes_along(tl.load(terms[term][0] + entry * terms[term][1] + columns), 1)
        tl.store(extremes[term] + 2 * (entry * count + tiles), lo, tiles < count)
        tl.store(extremes[term] + 2 * (entry * count + tiles) + 1, hi, tiles < count)


@triton.jit
def _examine(
    walk: Walk,
    entry: tl.tensor,
    top: tl.tensor,
    left: tl.tensor,
    bitmap: tl.tensor,
    has_room: tl.tensor,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """Evaluates a tile, and stores its bitmap if there is room. Bit 0: some entry is kept. Bit 1: some is hidden."""
    WORDS: tl.constexpr = (WIDTH + 31) // 32
    down, across = tl.arange(0, HEIGHT)[:, None], tl.arange(0, WORDS)[None, :]
    rows, first, kept = top + down, left + 32 * across, tl.zeros([HEIGHT, WORDS], tl.int32)
    for bit in tl.range(WIDTH // WORDS, loop_unroll_factor=16):  # A thread fills whole words, and exchanges nothing.
        kept |= evaluate(walk, entry, rows, first + bit).to(tl.int32) << bit
    start = clamped(rows + walk.band_lo - first, 0, 32).to(tl.int64)
    stop = clamped(tl.minimum(rows + walk.band_hi + 1, walk.columns) - first, 0, WIDTH // WORDS).to(tl.int64)
    visible = tl.where((rows < walk.rows) & (start < stop), (1 << stop) - (1 << start), 0).to(tl.int32)
    kept, hidden = kept & visible, ~kept & visible != 0
    places = walk.bitmaps_at + bitmap.to(tl.int64) * (HEIGHT * WORDS) + down * WORDS + across
    tl.store(walk.table + places, kept, has_room)
    seen = tl.sum((kept != 0).to(tl.int32) + (hidden.to(tl.int32) << 16))
    return (seen & 0xFFFF != 0).to(tl.int32) + 2 * (seen >> 16 != 0).to(tl.int32)


@triton.jit
def attn_plan_tiles(
    walk: Walk,
    sizes: tl.tuple,
    row_terms: tl.tuple,
    extremes: tl.tuple,
    BOUNDS: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    TOGETHER: tl.constexpr,
) -> None:
    """Lists a tile row's tiles. The expression's bounds decide most, and the rest are evaluated."""
    runs_at, capacity, bitmaps = sizes
    tile_row, beyond = tl.program_id(0), tl.cdiv(walk.columns, WIDTH)
    entry, top = tile_row // walk.tile_rows, tile_row % walk.tile_rows * HEIGHT
    bottom = tl.minimum(top + HEIGHT, walk.rows) - 1
    of_rows = ()
    if row_terms is not None:
        rows = tl.minimum(top + tl.arange(0, HEIGHT), bottom)
        for term in tl.static_range(len(row_terms)):
            of_rows += (
                extremes_along(tl.load(row_terms[term][0] + entry.to(tl.int64) * row_terms[term][1] + rows), 0),
            )
    listed, count, used = walk.table + walk.tiles_at + tile_row * capacity, 0, 0
    start, stop = tl.maximum(top + walk.band_lo, 0), tl.minimum(bottom + walk.band_hi + 1, walk.columns)
    stop = tl.where((start < stop) & (walk.band_lo <= walk.band_hi), tl.cdiv(stop, WIDTH), 0)

    for first in range(start // WIDTH, stop, TOGETHER):
        lanes = first + tl.arange(0, TOGETHER)
        tiles = tl.minimum(lanes, stop - 1)
        left, right = tiles * WIDTH, tiles * WIDTH + (WIDTH - 1)
        of_columns, columns = (
            _load_extremes(extremes, entry * beyond + tiles),
            (left, tl.minimum(right, walk.columns - 1)),
        )
        if walk.masking.transposed is None:
            some, every = BOUNDS(walk.masking.inputs, entry, (top, bottom), columns, of_rows, of_columns)
        else:
            some, every = BOUNDS(walk.masking.inputs, entry, columns, (top, bottom), of_columns, of_rows)
        inside = (left - bottom >= walk.band_lo) & (right - top <= walk.band_hi) & (right < walk.columns)
        kept, kinds = (lanes < stop) & some, tl.where(inside, FULL, SPANS)
        is_open = kept & ~every
        tile = tl.min(tl.where(is_open, lanes, stop))
        while tile < stop:
            bitmap = tile_row * bitmaps + used
            found = _examine(walk, entry, top, tile * WIDTH, bitmap, used < bitmaps, HEIGHT, WIDTH)
            kept &= (lanes != tile) | (found & 1 != 0)
            kinds = tl.where((lanes == tile) & (found == 3), tl.where(used < bitmaps, bitmap, EVALUATED), kinds)
            used = tl.minimum(used + (found == 3).to(tl.int32), bitmaps)
            tile = tl.min(tl.where(is_open & (lanes > tile), lanes, stop))
        tl.store(listed + count + tl.cumsum(kept.to(tl.int32)) - 1, (kinds << walk.column_bits) | lanes, kept)
        count += tl.sum(kept.to(tl.int32))
    tl.store(listed, (tl.full([], SPANS, tl.int32) << walk.column_bits) | beyond, count == 0)
    _store_run(walk, runs_at, tile_row * capacity, count)


@triton.jit
def _load_extremes(extremes: tl.tuple, tiles: tl.tensor) -> tl.tuple:
    pairs = ()
    if extremes is not None:
        for term in tl.static_range(len(extremes)):
            pairs += ((tl.load(extremes[term] + 2 * tiles), tl.load(extremes[term] + 2 * tiles + 1)),)
    return pairs
