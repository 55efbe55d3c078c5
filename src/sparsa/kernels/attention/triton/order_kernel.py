"""The planner's kernel that turns runs of tiles into items, by the rules of `listed.py`."""

from typing import NamedTuple

import triton
import triton.language as tl

from sparsa.kernels.attention.triton.schedule import Walk
from sparsa.kernels.attention.triton.walk import HEADER

CLASSES = tl.constexpr(8)  # of length, each half the one before


class Ordering(NamedTuple):
    runs_at: int
    tile_rows: int  # of all entries
    shares: int  # A row with more than this share of the tiles is split,
    shortest: int  # into parts no shorter than this.
    gather: int
    repeats: int
    cached_heads: int
    processors: int


@triton.jit
def _lengths(walk: Walk, order: Ordering, rows: tl.tensor, stop: tl.tensor) -> tl.tensor:
    return tl.load(walk.table + order.runs_at + 2 * rows + 1, rows < stop, 0)


@triton.jit
def _classes(lengths: tl.tensor, splits: tl.tensor, longest: tl.tensor) -> tl.tensor:
    """Each row's number of items, in the column of its class."""
    ranks, length = tl.arange(0, CLASSES)[None, :], tl.cdiv(lengths, tl.maximum(splits, 1))[:, None]
    is_own = (length <= longest >> ranks) & ((length > longest >> (ranks + 1)) | (ranks == CLASSES - 1))
    return tl.where(is_own, splits[:, None], 0)


@triton.jit
def attn_plan_items(walk: Walk, order: Ordering, ROWS: tl.constexpr) -> None:
    """Each program orders one section. All work out the same totals, so none waits for another."""
    lanes = tl.arange(0, ROWS)
    totals, highest = lanes.to(tl.int64) * 0, lanes * 0
    for top in range(0, order.tile_rows, ROWS):
        lengths = _lengths(walk, order, top + lanes, order.tile_rows)
        totals, highest = totals + lengths, tl.maximum(highest, lengths)
    tiles, longest = tl.sum(totals), tl.max(highest)
    limit = tl.minimum(tl.maximum(tl.cdiv(tiles, order.shares), order.shortest), longest).to(tl.int32)
    limit = tl.cdiv(limit, order.gather) * order.gather

    # As in `section_of`.
    entries = order.tile_rows // walk.tile_rows
    balanced = (3 * order.processors * limit.to(tl.int64) * entries + tiles) // (2 * tiles)
    wanted = tl.minimum(tl.maximum(balanced, order.cached_heads), order.repeats.to(tl.int64) * entries).to(tl.int32)
    section = tl.minimum(wanted, order.repeats)
    while order.repeats % section != 0:
        section -= 1
    height = tl.minimum(wanted // section, entries) * walk.tile_rows
    start = tl.minimum(tl.program_id(0).to(tl.int64) * height, order.tile_rows).to(tl.int32)
    stop = tl.minimum(start + height, order.tile_rows)

    slots, split_rows = 0, 0  # of the rows before
    for top in range(0, tl.where((longest > limit) & (start < stop), start, 0), ROWS):
        splits = tl.cdiv(_lengths(walk, order, top + lanes, start), limit)
        slots += tl.sum(tl.where(splits > 1, splits, 0))
        split_rows += tl.sum((splits > 1).to(tl.int32))
    counts = tl.zeros([ROWS, CLASSES], tl.int32)
    for top in range(start, stop, ROWS):
        lengths = _lengths(walk, order, top + lanes, stop)
        counts += _classes(lengths, tl.cdiv(lengths, limit), limit)
    sizes = tl.sum(counts, 0)
    places = start + slots - split_rows + tl.cumsum(sizes) - sizes  # of each class's next item

    for top in range(start, stop, ROWS):
        rows = top + lanes
        lengths, first = _lengths(walk, order, rows, stop), tl.load(walk.table + order.runs_at + 2 * rows, rows < stop)
        splits = tl.cdiv(lengths, limit)
        own, slot = _classes(lengths, splits, limit), lanes * 0 - 1
        place = tl.sum(tl.where(own > 0, places[None, :] + tl.cumsum(own, 0) - own, 0), 1)
        places += tl.sum(own, 0)
        most = tl.max(splits)
        if most > 1:
            is_split = splits > 1
            taken = tl.where(is_split, splits, 0)
            slot = tl.where(is_split, slots + tl.cumsum(taken) - taken, -1)
            fields = walk.table + walk.split_rows_at + 4 * (split_rows + tl.cumsum(is_split.to(tl.int32)) - 1)
            tl.store(fields, rows, is_split)
            tl.store(fields + 1, slot, is_split)
            tl.store(fields + 2, splits, is_split)
            slots += tl.sum(taken)
            split_rows += tl.sum(is_split.to(tl.int32))
        share, spare = lengths // tl.maximum(splits, 1), lengths % tl.maximum(splits, 1)
        for part in range(most):
            item = walk.table + HEADER + 4 * (place + part)
            tl.store(item, rows, part < splits)
            tl.store(item + 1, first + part * share + tl.minimum(part, spare), part < splits)
            tl.store(item + 2, share + (part < spare).to(tl.int32), part < splits)
            tl.store(item + 3, slot + part, part < splits)

    if (start < stop) & (stop == order.tile_rows):
        tl.store(walk.table, order.tile_rows + slots - split_rows)
        tl.store(walk.table + 1, section)
        tl.store(walk.table + 2, split_rows)
