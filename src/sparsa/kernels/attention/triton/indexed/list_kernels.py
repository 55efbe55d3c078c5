"""The kernels that fill `Lists`, with one program for each list."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from sparsa.kernels.attention.triton.indexed.rows import Lists, Row, Rows, reach, row_of
from sparsa.kernels.attention.triton.tile_kernels import clamped, extremes_along


class Chosen(NamedTuple):
    """A `Selection`. It may come from a file, so nothing that it holds is trusted."""

    rows: Tensor
    entry_stride: int
    starts: Tensor
    height: int


@triton.jit
def _append(lists: Lists, row: Row, count: tl.tensor, starts: tl.tensor, kept: tl.tensor) -> tl.tensor:
    places = count + tl.cumsum(kept.to(tl.int32)) - 1
    tl.store(lists.starts + row.listed * lists.room + places, starts, kept)
    return count + tl.sum(kept.to(tl.int32))


@triton.jit
def attn_list_chosen(r: Rows, lists: Lists, chosen: Chosen, SIZE: tl.constexpr, TOGETHER: tl.constexpr) -> None:
    """Leaves out padding, repeats, and what the band or the length hides."""
    row = row_of(r, tl.program_id(0), 1)
    line, _, start, stop = reach(r, row, 1)
    own = clamped(tl.load(chosen.rows + row.entry.to(tl.int64) * chosen.entry_stride + line), 0, chosen.height - 1)
    source, count = chosen.starts + own.to(tl.int64) * lists.room, 0
    for first in range(0, lists.room, TOGETHER):
        places = first + tl.arange(0, TOGETHER)
        starts = tl.load(source + places, places < lists.room, -1)
        before = tl.load(source + places - 1, (places < lists.room) & (places > 0), -1)
        kept = (starts > before) & (starts >= 0) & (starts > start - SIZE) & (starts < stop)
        count = _append(lists, row, count, starts, kept)
    tl.store(lists.counts + row.listed, count)


@triton.jit
def _extremes_of_terms(terms: tl.tuple, entry: tl.tensor, places: tl.tensor) -> tl.tuple:
    pairs = ()
    if terms is not None:
        for term in tl.static_range(len(terms)):
            values = tl.load(terms[term][0] + entry.to(tl.int64) * terms[term][1] + places)
            pairs += (extremes_along(values, len(places.shape) - 1),)
    return pairs


@triton.jit
def attn_list_tiles(
    r: Rows,
    lists: Lists,
    query_terms: tl.tuple,
    key_terms: tl.tuple,
    BOUNDS: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    TOGETHER: tl.constexpr,
    EXAMINES: tl.constexpr,
) -> None:
    """Lists the tiles that the expression's bounds allow. Those say little about a lookup, which it `EXAMINES`."""
    row = row_of(r, tl.program_id(0), HEIGHT)
    top, bottom, start, stop = reach(r, row, HEIGHT)
    of_queries = _extremes_of_terms(query_terms, row.entry, tl.minimum(top + tl.arange(0, HEIGHT), bottom))
    count, beyond = 0, tl.cdiv(stop, WIDTH)
    for first in range(start // WIDTH, beyond, TOGETHER):
        tiles = first + tl.arange(0, TOGETHER)
        left = tl.minimum(tiles, beyond - 1) * WIDTH
        keys = tl.minimum(left[:, None] + tl.arange(0, WIDTH)[None, :], stop - 1)
        columns, of_keys = (left, tl.minimum(left + WIDTH, stop) - 1), _extremes_of_terms(key_terms, row.entry, keys)
        some, every = BOUNDS(r.masking.inputs, row.entry, (top, bottom), columns, of_queries, of_keys)
        kept = (tiles < beyond) & some
        if EXAMINES:  # noqa: SIM102
            if tl.max((kept & ~every).to(tl.int32)) > 0:
                seen = keys < 0
                for line in range(top, bottom + 1):
                    seen |= r.masking.keeps(r.masking.inputs, row.entry, line, keys)
                kept &= tl.max(seen.to(tl.int32), 1) > 0
        count = _append(lists, row, count, left, kept)
    tl.store(lists.counts + row.listed, count)
