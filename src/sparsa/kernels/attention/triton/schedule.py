"""How a mask's tiles become work items: long rows split, the longest first, in an order that suits the L2 cache.

An item is a run of tiles in one tile row. It runs once for each (batch, head) that shares its mask entry: its repeats.
A split of a row writes to a scratch slot. An empty row becomes one tile past the last column, so that no kernel needs a
case for it.
"""

import functools
from typing import Any, NamedTuple

from torch import Tensor

from sparsa.kernels.attention.problem import Problem
from sparsa.pattern.validate import ceil_div
from sparsa.runtime.plan import observed
from sparsa.runtime.symbols import larger, smaller

_CACHED_BYTES = 20 << 20  # of a 50 MB L2 whose two halves each keep their own copy
_SHORTEST_SPLIT = 512  # columns; below that, combining costs more than the balance gains
HEADER = 4  # words before the items of a `counted` table: their number, the section, and the number of split rows


class Demand(NamedTuple):
    """What a kernel asks of a schedule."""

    transposed: bool  # Rows are keys.
    height: int
    width: int
    gather: int  # tiles that one step takes together
    processors: int  # programs that run at once
    items: int  # for each of them, at least
    batch: int
    heads: int  # for which items run; each serves `packed_heads` query heads
    packed_heads: int
    group: int  # query heads per key head
    mask_lead: tuple[int, int]
    head_bytes: int  # that all of one head's items read between them

    @property
    def entries(self) -> int:
        return self.mask_lead[0] * self.mask_lead[1]

    @property
    def repeats(self) -> int:
        return self.batch * self.heads // self.entries


class Masking(NamedTuple):
    """A mask's expression, for the partial tiles that have no bitmap."""

    keeps: Any  # a Triton function
    inputs: Any
    transposed: int | None


class Walk(NamedTuple):
    """A schedule as kernels read it. What is None compiles to nothing. Without a table, the band gives each item."""

    programs: int
    items: int
    section: int  # repeats of an item that run side by side
    heads_per_entry: int
    mask_heads: int
    packed_heads: int
    group: int
    tile_rows: int
    rows: int
    columns: int
    band_lo: int
    band_hi: int
    slots: int
    split_rows: int
    table: Tensor | None = None  # Fields named `_at` are places in it.
    split_rows_at: int | None = None
    tiles_at: int | None = None  # (column, kind) pairs; without them, a tile's position is its column
    bitmaps_at: int | None = None
    spans_at: int | None = None  # (start, stop) for each row; negative when there are none
    span_stride: int | None = None
    counted: int | None = None  # The table has a header, and the counts above are only its capacity.
    column_bits: int | None = None  # A tile is one word, with its kind above these.
    masking: Masking | None = None  # It comes with `column_bits`, which kernels test: Triton cannot compare it to None.
    splits: int | None = None  # of each split row
    descending: int | None = None  # whether the last tile row comes first
    gap_at: int | None = None  # From this column on, the key is `gap` further.
    gap: int | None = None


class Schedule(NamedTuple):
    walk: Walk
    slots: int  # over all repeats
    split_rows: int  # over all repeats
    plain: bool = False  # whether every entry of every tile takes part, up to the last column
    looks_up: bool = False  # whether the mask's expression reads a table by both sides


def packable_heads(problem: Problem) -> int:
    """How many consecutive query heads share both a key head and a mask."""
    heads = problem.q.shape[1]
    return 1 if problem.mask_lead[1] == heads else heads // problem.k.shape[1]


def shortest_split(demand: Demand) -> int:
    return ceil_div(_SHORTEST_SPLIT, demand.width * demand.packed_heads)


def longest_item(demand: Demand, tiles: int) -> int:
    """Rows with more tiles are split. `tiles` is the number in all mask entries."""
    share = tiles * demand.repeats // (demand.processors * demand.items)
    return ceil_div(larger(share, shortest_split(demand)), demand.gather) * demand.gather


def cached_heads(demand: Demand) -> int:
    return larger(_CACHED_BYTES // demand.head_bytes, 1)


def section_of(demand: Demand, tiles_per_entry: int, longest: int) -> tuple[int, int]:
    """How many repeats, and how many entries, run side by side.

    As many heads as the cache holds, but enough that the last section can hide its longest item.
    """
    balanced = round(1.5 * demand.processors * longest / larger(tiles_per_entry, 1))
    wanted = larger(cached_heads(demand), balanced)
    section = greatest_divisor(demand.repeats, smaller(wanted, demand.repeats))
    return section, larger(wanted // section, 1)


@observed
@functools.lru_cache(1024)
def greatest_divisor(number: int, most: int) -> int:
    return next(size for size in range(most, 0, -1) if number % size == 0)


def with_walk(
    demand: Demand,
    shape: tuple[int, int],
    band: tuple[int, int],
    items: int,
    slots: int,
    split_rows: int,
    section: int,
    **sources: Any,
) -> Schedule:
    """The counts are of one repeat, and `sources` are the fields of `Walk` that have defaults."""
    mask_heads, repeats = demand.mask_lead[1], demand.repeats
    walk = Walk(
        items * repeats, items, section, demand.heads // mask_heads, mask_heads, demand.packed_heads, demand.group,
        ceil_div(shape[0], demand.height), *shape, *band, slots, split_rows, **sources,
    )  # fmt: skip
    return Schedule(walk, slots * repeats, split_rows * repeats)
