"""Reading a row inside a kernel: whose it is, and which keys it has.

A row is a few consecutive queries, in the heads that share their keys and their mask.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from sparsa.kernels.attention.triton.schedule import Masking
from sparsa.kernels.attention.triton.tile_kernels import clamped

_SCANNED, _SHORTEST_SHARE = tl.constexpr(256), tl.constexpr(2)  # rows at a time, and steps
STARTING_STEPS = tl.constexpr(2)  # Each row counts these many more, for the time that it takes to start.
LISTED_ROWS = tl.constexpr(128)  # of the mask, that share a list where lists go by position


class Rows(NamedTuple):
    """What is None compiles to nothing."""

    total: int
    groups: int  # of heads, in each batch item
    tiles: int  # of queries, in each group
    packed_heads: int
    group: int  # query heads per key head
    heads_per_entry: int
    mask_heads: int
    item_entries: int  # from one item's mask to the next one's
    q_len: int
    capacity: int
    band_lo: int
    band_hi: int
    is_whole: int  # 1 if a query's row of the mask is its position, and 0 if it is its number
    mask_rows: int
    masking: Masking | None
    lengths: Tensor | None
    length_stride: int


class Lists(NamedTuple):
    """For each batch item, mask head and tile of queries: where its runs of keys start, in ascending order.

    Where they go `by_position`, there is one for each entry of the mask and `LISTED_ROWS` of its rows.
    """

    counts: Tensor | None
    starts: Tensor | None
    room: int


class Row(NamedTuple):
    batch: tl.tensor
    head: tl.tensor  # the first
    entry: tl.tensor
    listed: tl.tensor
    top: tl.tensor  # the first query
    length: tl.tensor
    shift: tl.tensor  # from a query's number to its position


class Keys(NamedTuple):
    """A step's keys are `corner + offsets`. Those whose offsets are under `room` exist."""

    corner: tl.tensor
    offsets: tl.tensor
    room: tl.tensor


@triton.jit
def row_of(r: Rows, number: tl.tensor, HEIGHT: tl.constexpr) -> Row:
    """The last queries come first, since under a causal mask they have the most keys."""
    stream, rank = number // r.tiles, number % r.tiles
    batch, head = stream // r.groups, stream % r.groups * r.packed_heads
    shift = batch * 0
    length = shift + r.capacity
    if r.lengths is not None:
        length = clamped(tl.load(r.lengths + batch.to(tl.int64) * r.length_stride), 0, r.capacity).to(tl.int32)
        shift = length - r.q_len
    mask_head = head // r.heads_per_entry
    listed = (batch * r.mask_heads + mask_head).to(tl.int64) * r.tiles + rank
    return Row(batch, head, batch * r.item_entries + mask_head, listed, (r.tiles - 1 - rank) * HEIGHT, length, shift)


@triton.jit
def lanes_of(r: Rows, row: Row, lanes: tl.tensor, HEIGHT: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Each lane's head and query, and whether it exists."""
    member, query = lanes // HEIGHT, row.top + lanes % HEIGHT
    return row.head + tl.minimum(member, r.packed_heads - 1), query, (member < r.packed_heads) & (query < r.q_len)


@triton.jit
def reach(r: Rows, row: Row, HEIGHT: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """The row's first and last rows of the mask, and an interval with all its keys, which may be empty."""
    last = tl.minimum(row.top + HEIGHT, r.q_len) - 1
    top, bottom = (tl.maximum(row.top + row.shift * r.is_whole, 0), tl.maximum(last + row.shift * r.is_whole, 0))
    start, stop = tl.maximum(top + r.band_lo, 0), tl.minimum(bottom + r.band_hi + 1, row.length)
    return top, bottom, start, tl.where((start < stop) & (last + row.shift >= 0), stop, 0)


@triton.jit
def _list_of(r: Rows, row: Row, C: tl.constexpr) -> tl.tensor:
    if C.by_position:
        tiles = tl.cdiv(r.mask_rows, LISTED_ROWS)
        return row.entry.to(tl.int64) * tiles + tiles - 1 - tl.maximum(row.shift, 0) * r.is_whole // LISTED_ROWS
    else:
        return row.listed


@triton.jit
def key_count(r: Rows, lists: Lists, row: Row, C: tl.constexpr) -> tl.tensor:
    if C.run:  # Runs ascend, so a row's `n`th key is at `n` or later.
        return tl.minimum(tl.load(lists.counts + _list_of(r, row, C)).to(tl.int64) * C.run, row.length).to(tl.int32)
    else:
        _, _, start, stop = reach(r, row, C.height)
        return tl.maximum(stop - start, 0)


@triton.jit
def step_keys(r: Rows, lists: Lists, row: Row, count: tl.tensor, step: tl.tensor, C: tl.constexpr) -> Keys:
    """Of the row's `count`."""
    first, offsets = step * C.columns, tl.arange(0, C.columns)
    if not C.run:
        return Keys(reach(r, row, C.height)[2] + first, offsets, count - first)
    elif C.run % C.columns == 0:
        corner = tl.load(lists.starts + _list_of(r, row, C) * lists.room + first // C.run) + first % C.run
        return Keys(corner, offsets, row.length - corner)
    else:
        numbers = first + offsets
        starts = tl.load(
            lists.starts + _list_of(r, row, C) * lists.room + numbers // C.run, numbers < count, row.length
        )
        return Keys(0, starts + numbers % C.run, row.length)


@triton.jit
def visible(r: Rows, row: Row, queries: tl.tensor, inside: tl.tensor, keys: Keys, C: tl.constexpr) -> tl.tensor:
    """`queries` and `inside` are columns, or one for all lanes."""
    lines, offsets = queries + row.shift * r.is_whole, keys.offsets[None, :]
    last = tl.minimum(lines + r.band_hi - keys.corner, keys.room - 1)
    last = tl.where(inside & (queries + row.shift >= 0), last, -1)
    seen = (offsets >= lines + r.band_lo - keys.corner) & (offsets <= last)
    if C.masked:
        lines, columns = clamped(lines, 0, r.mask_rows - 1), tl.where(offsets < keys.room, keys.corner + offsets, 0)
        seen &= r.masking.keeps(r.masking.inputs, row.entry, lines, columns)
    return seen


@triton.jit
def _steps_of_rows(r: Rows, lists: Lists, first: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """0 for a row that does not exist."""
    numbers = first + tl.arange(0, _SCANNED)
    counts = key_count(r, lists, row_of(r, tl.minimum(numbers, r.total - 1), C.height), C)
    return tl.where(numbers < r.total, tl.cdiv(counts, C.columns) + STARTING_STEPS, 0)


@triton.jit
def share_of(r: Rows, lists: Lists, C: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """The steps of all rows are laid end to end, and each program takes an equal share, so that all end together.

    Returns that share, this program's first row, the row after its last, and the steps before its first row. Every
    program works out the same cuts, so none waits for another.
    """
    total = tl.zeros([_SCANNED], tl.int32)
    for first in range(0, r.total, _SCANNED):
        total += _steps_of_rows(r, lists, first, C)
    share = tl.maximum(tl.cdiv(tl.sum(total), tl.num_programs(0)), _SHORTEST_SHARE)
    top, bottom, own, passed = 0, 0, 0, 0
    for first in range(0, r.total, _SCANNED):
        steps = _steps_of_rows(r, lists, first, C)
        ends = passed + tl.cumsum(steps)
        is_before = (steps > 0) & (ends <= tl.program_id(0) * share)
        top += tl.sum(is_before.to(tl.int32))
        bottom += tl.sum(((steps > 0) & (ends - steps < (tl.program_id(0) + 1) * share)).to(tl.int32))
        own += tl.sum(tl.where(is_before, steps, 0))
        passed += tl.sum(steps)
    return share, top, bottom, own
