"""Reading a schedule inside a kernel: whose item it is, which columns a step takes, and which entries are hidden.

Rows are queries and columns are keys, or the reverse under a transposed schedule. What takes no `Config` makes no
tensor of its own, and so also serves the Gluon kernels, where every new tensor needs a layout.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from sparsa.kernels.attention.triton import schedule
from sparsa.kernels.attention.triton.schedule import Walk
from sparsa.support import tiles

FULL, SPANS = tl.constexpr(tiles.FULL), tl.constexpr(tiles.SPANS)
EVALUATED = tl.constexpr(-3)  # the kind of a tile whose entries come from the mask's expression
HEADER = tl.constexpr(schedule.HEADER)
HIDDEN = tl.constexpr(float("-inf"))


class Item(NamedTuple):
    batch: tl.tensor
    head: tl.tensor  # the first query head that it serves
    entry: tl.tensor
    row: tl.tensor  # in tiles
    first: tl.tensor
    tiles: tl.tensor
    slot: tl.tensor  # negative for a whole row


@triton.jit
def place(walk: Walk, tile_row: tl.tensor, repeat: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """The batch, first query head, mask entry and row of one repeat of a tile row."""
    entry, sharers = tile_row // walk.tile_rows, walk.heads_per_entry
    batch = entry // walk.mask_heads + repeat // sharers
    head = entry % walk.mask_heads * sharers + repeat % sharers
    return batch, head * walk.packed_heads, entry, tile_row % walk.tile_rows


@triton.jit
def row_bounds(walk: Walk, entry: tl.tensor, rows: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The interval of columns that the band, the spans and the shape leave each row."""
    inside, start, stop = rows < walk.rows, 0, walk.columns
    if walk.spans_at is not None:
        spans = walk.table + (walk.spans_at + entry * walk.span_stride.to(tl.int64)) + rows * 2
        listed = inside & (walk.spans_at >= 0)
        start, stop = tl.load(spans, listed, 0), tl.load(spans + 1, listed, walk.columns)
    return tl.maximum(start, rows + walk.band_lo), tl.where(inside, tl.minimum(stop, rows + walk.band_hi + 1), 0)


@triton.jit
def _edge_bounds(walk: Walk, entry: tl.tensor, row: tl.tensor, HEIGHT: tl.constexpr) -> tuple[tl.tuple, tl.tuple]:
    """Those of a tile row's first and last rows. Where tiles are not listed, both ends only ever move right."""
    bottom = tl.minimum((row + 1) * HEIGHT, walk.rows) - 1
    return row_bounds(walk, entry, row * HEIGHT), row_bounds(walk, entry, bottom)


@triton.jit
def row_of_rank(walk: Walk, rank: tl.tensor) -> tl.tensor:
    """Without a table, tile rows are taken from the end that has the longer ones."""
    return tl.where(walk.descending != 0, walk.tile_rows - 1 - rank, rank)


@triton.jit
def ticket_count(walk: Walk) -> tl.tensor:
    """Items times their repeats."""
    if walk.counted is not None:
        return tl.load(walk.table) * (walk.programs // walk.items)
    else:
        return walk.programs


@triton.jit
def item_of(walk: Walk, ticket: tl.tensor, HEIGHT: tl.constexpr, WIDTH: tl.constexpr) -> Item:
    items, section, fields = walk.items, walk.section, walk.table
    if walk.counted is not None:
        items, section, fields = tl.load(walk.table), tl.load(walk.table + 1), walk.table + HEADER
    repeat, number = ticket // section // items * section + ticket % section, ticket // section % items
    if walk.table is not None:
        fields += number.to(tl.int64) * 4
        tile_row, first, tiles, slot = tl.load(fields), tl.load(fields + 1), tl.load(fields + 2), tl.load(fields + 3)
    else:
        slot = tl.where(number < walk.slots, number, -1)
        splits = tl.where(slot < 0, 1, walk.splits)
        tile_row = row_of_rank(walk, tl.where(slot < 0, number - walk.slots + walk.split_rows, number // splits))
        top, bottom = _edge_bounds(walk, 0, tile_row, HEIGHT)
        stop = (bottom[1] + (WIDTH - 1)) // WIDTH
        share = (stop - top[0] // WIDTH + splits - 1) // splits
        first = top[0] // WIDTH + number % splits * share
        tiles = tl.where(share > 0, tl.minimum(share, stop - first), 0)
        first, tiles = tl.where(tiles > 0, first, (walk.columns + (WIDTH - 1)) // WIDTH), tl.maximum(tiles, 1)
    batch, head, entry, row = place(walk, tile_row, repeat)
    return Item(batch, head, entry, row, first, tiles, tl.where(slot < 0, slot, repeat * walk.slots + slot))


@triton.jit
def full_columns(walk: Walk, item: Item, HEIGHT: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """For `kind_at`: the columns that every row of a tile row keeps."""
    if walk.tiles_at is not None:
        return item.row * 0, item.row * 0
    else:
        top, bottom = _edge_bounds(walk, item.entry, item.row, HEIGHT)
        return bottom[0], top[1]


@triton.jit
def reached_columns(walk: Walk, item: Item, HEIGHT: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """An interval with every column that some row of a tile row keeps."""
    if walk.tiles_at is not None:
        return item.row * 0, walk.columns
    else:
        top, bottom = _edge_bounds(walk, item.entry, item.row, HEIGHT)
        return top[0], bottom[1]


@triton.jit
def column_at(walk: Walk, position: tl.tensor) -> tl.tensor:
    """A tile's column, in tiles."""
    if walk.column_bits is not None:
        return tl.load(walk.table + walk.tiles_at + position) & ((1 << walk.column_bits) - 1)
    elif walk.tiles_at is not None:
        return tl.load(walk.table + walk.tiles_at + position.to(tl.int64) * 2)
    else:
        return position


@triton.jit
def kind_at(walk: Walk, position: tl.tensor, full: tl.tuple, WIDTH: tl.constexpr) -> tl.tensor:
    if walk.column_bits is not None:
        return tl.load(walk.table + walk.tiles_at + position) >> walk.column_bits
    elif walk.tiles_at is not None:
        return tl.load(walk.table + walk.tiles_at + position.to(tl.int64) * 2 + 1)
    else:
        return tl.where((position * WIDTH >= full[0]) & ((position + 1) * WIDTH <= full[1]), FULL, SPANS)


@triton.jit
def is_inside(walk: Walk, bottom: tl.tensor, right: tl.tensor) -> tl.tensor:
    """Whether all rows and columns of a tile that ends before these exist."""
    return (bottom <= walk.rows) & (right <= walk.columns)


@triton.jit
def evaluate(walk: Walk, entry: tl.tensor, rows: tl.tensor, columns: tl.tensor) -> tl.tensor:
    """The mask's expression. Past the shape, it repeats the last row or column."""
    rows, columns = tl.minimum(rows, walk.rows - 1), tl.minimum(columns, walk.columns - 1)
    if walk.masking.transposed is None:
        return walk.masking.keeps(walk.masking.inputs, entry, rows, columns)
    else:
        return walk.masking.keeps(walk.masking.inputs, entry, columns, rows)


@triton.jit
def _bits_from(bit: tl.tensor) -> tl.tensor:
    return (-1 << tl.minimum(tl.maximum(bit, 0), 32).to(tl.int64)).to(tl.int32)


@triton.jit
def hide_in_tile(
    scores: tl.tensor,
    walk: Walk,
    tile: tl.tuple,
    bounds: tl.tuple,
    down: tl.tensor,
    across: tl.tensor,
    HEIGHT: tl.constexpr,
) -> tl.tensor:
    """Sets hidden scores to minus infinity. `down` and `across` count from the corner, and `bounds` are the rows'."""
    WORDS: tl.constexpr = (across.shape[0] + 31) // 32
    entry, top, left, kind = tile
    start, stop, columns = bounds[0] - left, bounds[1] - left, across[None, :]
    if walk.column_bits is not None:  # noqa: SIM102
        if kind == EVALUATED:
            scores = tl.where(evaluate(walk, entry, (top + down)[:, None], left + columns), scores, HIDDEN)
    for word in tl.static_range(WORDS):
        bits = _bits_from(start - 32 * word) & ~_bits_from(stop - 32 * word)
        if walk.bitmaps_at is not None:
            bitmap = walk.table + (walk.bitmaps_at + kind.to(tl.int64) * (HEIGHT * WORDS)) + down * WORDS
            bits &= tl.load(bitmap + word, kind >= 0, -1)
        if word == 0:  # noqa: SIM108
            words = bits[:, None]
        else:
            words = tl.where(columns >> 5 == word, bits[:, None], words)
    # In a tensor core's layout bits 1 and 2 of a column come from the lane, so the bit tested is a constant.
    return tl.where((words >> (columns & 6)) & (1 << (columns & 25)) != 0, scores, HIDDEN)


@triton.jit
def item_rows(walk: Walk, head: tl.tensor, row: tl.tensor, lanes: tl.tensor, C: tl.constexpr) -> tuple[tl.tensor, ...]:
    """For each lane: its head, its row in the tile, its row, and whether it exists.

    A packed item lays the few queries of several heads one under another.
    """
    rows = walk.rows
    if C.packed:
        return (
            head + tl.minimum(lanes // rows, walk.packed_heads - 1),
            lanes % rows,
            lanes % rows,
            lanes < rows * walk.packed_heads,
        )
    else:
        return head, lanes, row * C.height + lanes, row * C.height + lanes < rows


@triton.jit
def step_columns(
    walk: Walk, item: Item, step: tl.tensor, full: tl.tuple, C: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """A step's columns, which of them exist, and the first column and the kind of the tile or of each column's tile."""
    lanes = tl.arange(0, C.width * C.gather)
    if C.gather == 1:
        corner = column_at(walk, item.first + step) * C.width
        columns = corner + lanes
        if walk.gap is not None:
            columns += tl.where(columns >= walk.gap_at, walk.gap, 0)
        return columns, corner + lanes < walk.columns, corner, kind_at(walk, item.first + step, full, C.width)
    else:
        number = step * C.gather + lanes // C.width
        position = item.first + tl.minimum(number, item.tiles - 1)
        corner = column_at(walk, position) * C.width
        columns = corner + lanes % C.width
        return columns, (number < item.tiles) & (columns < walk.columns), corner, kind_at(walk, position, full, C.width)


@triton.jit
def hide(
    scores: tl.tensor, walk: Walk, item: Item, bounds: tl.tuple, down: tl.tensor, step: tl.tuple, C: tl.constexpr
) -> tl.tensor:
    """Sets a step's hidden scores to minus infinity, given `row_bounds` and `step_columns`."""
    start, stop = bounds
    columns, exist, corner, kind = step
    if C.gather == 1:
        if kind != FULL:
            tile = item.entry, item.row * C.height, corner, kind
            scores = hide_in_tile(scores, walk, tile, bounds, down, tl.arange(0, C.width), C.height)
    else:
        seen = exist[None, :]
        if not C.plain:
            seen &= (columns[None, :] >= start[:, None]) & (columns[None, :] < stop[:, None])
            if walk.column_bits is not None:
                seen &= evaluate(walk, item.entry, (item.row * C.height + down)[:, None], columns[None, :])
            elif walk.bitmaps_at is not None:
                bitmaps = walk.table + walk.bitmaps_at + kind.to(tl.int64) * C.height
                words = tl.load(bitmaps[None, :] + down[:, None], (kind >= 0)[None, :], -1)
                seen &= (words >> (columns - corner)[None, :]) & 1 != 0
        scores = tl.where(seen, scores, HIDDEN)
    return scores
