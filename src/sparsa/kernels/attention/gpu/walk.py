"""Reading a schedule inside a kernel: whose item it is, which columns a step takes, and which entries are hidden.

Rows are queries and columns are keys, or the reverse under a transposed schedule. What takes no `Config` makes no
tensor of its own, and so also serves the Gluon kernels, where every new tensor needs a layout.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from sparsa.kernels.attention.gpu.arguments import large, small
from sparsa.kernels.attention.gpu.schedule import Walk
from sparsa.pattern import tiles

FULL = tl.constexpr(tiles.FULL)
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
    entry, sharers = tile_row // small(walk.tile_rows), small(walk.heads_per_entry)
    batch = entry // small(walk.mask_heads) + repeat // sharers
    head = entry % small(walk.mask_heads) * sharers + repeat % sharers
    return batch, head * small(walk.members), entry, tile_row % small(walk.tile_rows)


@triton.jit
def item_of(walk: Walk, ticket: tl.tensor) -> Item:
    section = small(walk.section)
    number = ticket // section
    repeat = number // small(walk.items) * section + ticket % section
    fields = walk.table + (number % small(walk.items)).to(tl.int64) * 4
    batch, head, entry, row = place(walk, tl.load(fields), repeat)
    slot = tl.load(fields + 3)
    slot = tl.where(slot < 0, slot, repeat * small(walk.slots) + slot)
    return Item(batch, head, entry, row, tl.load(fields + 1), tl.load(fields + 2), slot)


@triton.jit
def tile_at(walk: Walk, position: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """A tile's column and kind."""
    pair = walk.table + large(walk.tiles_at) + position.to(tl.int64) * 2
    return tl.load(pair), tl.load(pair + 1)


@triton.jit
def row_bounds(walk: Walk, entry: tl.tensor, rows: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The interval of columns that the band, the spans and the shape leave each row."""
    inside = rows < small(walk.rows)
    spans = walk.table + (large(walk.spans_at) + entry * large(walk.span_stride)) + rows * 2
    listed = inside & (large(walk.spans_at) >= 0)
    start = tl.maximum(tl.load(spans, listed, 0), rows + small(walk.band_lo))
    stop = tl.minimum(tl.load(spans + 1, listed, small(walk.columns)), rows + small(walk.band_hi) + 1)
    return start, tl.where(inside, stop, 0)


@triton.jit
def _bits_from(bit: tl.tensor) -> tl.tensor:
    return (-1 << tl.minimum(tl.maximum(bit, 0), 32).to(tl.int64)).to(tl.int32)


@triton.jit
def hide_in_tile(
    scores: tl.tensor,
    walk: Walk,
    kind: tl.tensor,
    start: tl.tensor,
    stop: tl.tensor,
    down: tl.tensor,
    across: tl.tensor,
    HEIGHT: tl.constexpr,
) -> tl.tensor:
    """Sets the hidden scores to minus infinity. `start`, `stop`, `down` and `across` count from the tile's corner."""
    WORDS: tl.constexpr = (across.shape[0] + 31) // 32
    bitmap = walk.table + (large(walk.bitmaps_at) + kind.to(tl.int64) * (HEIGHT * WORDS)) + down * WORDS
    columns = across[None, :]
    for word in tl.static_range(WORDS):
        bits = _bits_from(start - 32 * word) & ~_bits_from(stop - 32 * word) & tl.load(bitmap + word, kind >= 0, -1)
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
    rows = small(walk.rows)
    if C.packed:
        return (
            head + tl.minimum(lanes // rows, small(walk.members) - 1),
            lanes % rows,
            lanes % rows,
            lanes < rows * small(walk.members),
        )
    else:
        return head, lanes, row * C.height + lanes, row * C.height + lanes < rows


@triton.jit
def step_columns(
    walk: Walk, item: Item, step: tl.tensor, C: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """A step's columns, which of them exist, and the first column and the kind of the tile or of each column's tile."""
    lanes = tl.arange(0, C.width * C.gather)
    if C.gather == 1:
        column, kind = tile_at(walk, item.first + step)
        columns = column * C.width + lanes
        return columns, columns < small(walk.columns), column * C.width, kind
    else:
        number = step * C.gather + lanes // C.width
        column, kind = tile_at(walk, item.first + tl.minimum(number, item.tiles - 1))
        columns = column * C.width + lanes % C.width
        return columns, (number < item.tiles) & (columns < small(walk.columns)), column * C.width, kind


@triton.jit
def hide(
    scores: tl.tensor, walk: Walk, bounds: tl.tuple, down: tl.tensor, step: tl.tuple, C: tl.constexpr
) -> tl.tensor:
    """Sets a step's hidden scores to minus infinity, given `row_bounds` and `step_columns`."""
    start, stop = bounds
    columns, exist, corner, kind = step
    if C.gather == 1:
        if kind != FULL:
            scores = hide_in_tile(
                scores, walk, kind, start - corner, stop - corner, down, tl.arange(0, C.width), C.height
            )
    else:
        seen = exist[None, :]
        if not C.plain:
            bitmaps = walk.table + large(walk.bitmaps_at) + kind.to(tl.int64) * C.height
            words = tl.load(bitmaps[None, :] + down[:, None], (kind >= 0)[None, :], -1)
            seen &= (columns[None, :] >= start[:, None]) & (columns[None, :] < stop[:, None])
            seen &= (words >> (columns - corner)[None, :]) & 1 != 0
        scores = tl.where(seen, scores, HIDDEN)
    return scores
