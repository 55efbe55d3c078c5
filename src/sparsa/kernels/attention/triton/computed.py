"""Schedules that need no table, for bands and jagged batches. A new length or new offsets cost nothing to plan."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from sparsa.kernels.attention.triton.schedule import Demand, Schedule, longest_item, section_of, with_walk
from sparsa.pattern.validate import ceil_div
from sparsa.runtime.gpu_launch import launch
from sparsa.runtime.symbols import either, larger, smaller

_ROWS = 256  # for each program that finds spans


def band_schedule(demand: Demand, shape: tuple[int, int], lo: int, hi: int) -> Schedule:
    """For `lo <= column - row <= hi`."""
    (rows, columns), height, width = shape, demand.height, demand.width
    lo, hi = smaller(larger(lo, -rows), columns), larger(smaller(hi, columns), -rows)

    def length(top: int) -> int:
        return larger(ceil_div(smaller(top + hi + height, columns), width) - larger(top + lo, 0) // width, 1)

    tops = [0] * 3 if rows <= height else [0, rows // (2 * height) * height, (rows - 1) // height * height]
    first, middle, last = map(length, tops)
    import os

    if os.environ.get("SPL") == "few":
        return _schedule(demand, shape, (lo, hi), (first, middle, last), descending=either(middle < last, 1, 0))
    return _schedule(demand, shape, (lo, hi), (first, middle, last), descending=either(first < last, 1, 0))


def sequence_schedule(demand: Demand, shape: tuple[int, int], offsets: tuple[Tensor, Tensor], causal: bool) -> Schedule:
    """For the sequences that start at these rows and columns. Their lengths stay on the GPU, so the mean stands in."""
    (rows, columns), count = shape, offsets[0].shape[0] - 1
    spans, side = offsets[0].new_empty((rows, 2), dtype=torch.int32), causal * (-1 if demand.transposed else 1)
    bounds = [x.contiguous() for x in offsets]
    launch(attn_spans, ceil_div(rows, _ROWS), *bounds, spans, (count, count.bit_length(), *shape), side, _ROWS)
    reach = smaller(columns // larger(count, 1) + columns * demand.height // rows, columns)
    lengths = (larger(ceil_div(reach, demand.width), 1),) * 3
    demand = demand._replace(head_bytes=larger(demand.head_bytes // larger(count, 1), 1))  # A sequence's is enough.
    return _schedule(demand, shape, (-rows, columns), lengths, descending=int(side > 0), spans=spans)


def _schedule(
    demand: Demand,
    shape: tuple[int, int],
    band: tuple[int, int],
    lengths: tuple[int, ...],
    descending: int,
    spans: Tensor | None = None,
) -> Schedule:
    """`lengths` are the tiles of the first, the middle and the last tile row."""
    (first, middle, last), tile_rows = lengths, ceil_div(shape[0], demand.height)
    longest, tiles = larger(larger(first, last), middle), (first + 4 * middle + last) * tile_rows // 6
    limit, splits, split_rows = longest_item(demand, tiles), 1, 0
    if longest > limit:
        # All are split alike, as suits one of middling length.
        spare = limit - smaller(first, last)
        splits = ceil_div(longest + limit - smaller(spare, 0), 2 * limit)
        import os

        if os.environ.get("SPL") == "old":
            splits = ceil_div(longest, limit)
        if os.environ.get("SPL") == "few":
            splits = either(spare > 0, larger(ceil_div(longest, 2 * limit), 2), splits)
        # From the short end, rows grow by at most their height.
        split_rows = larger(tile_rows - either(spare < 0, 0, spare * demand.width // demand.height + 1), 1)
    section, _ = section_of(demand, tiles, ceil_div(longest, splits))
    slots = split_rows * splits
    return with_walk(
        demand, shape, band, slots + tile_rows - split_rows, slots, split_rows, section,
        spans=spans, splits=splits, descending=descending,
    )  # fmt: skip


@triton.jit
def attn_spans(
    row_offsets: tl.tensor,
    column_offsets: tl.tensor,
    spans: tl.tensor,
    sizes: tl.tuple,
    SIDE: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Each row's columns: its sequence's, or with `SIDE` those up to (1) or from (-1) the diagonal through its end."""
    count, halvings, rows, columns = sizes
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    passed = tl.zeros_like(row)  # offsets that are at most the row
    for halving in range(halvings, -1, -1):
        leap = passed + (1 << halving)
        within = leap <= count + 1
        passed = tl.where(within & (tl.load(row_offsets + leap - 1, within, 0) <= row), leap, passed)
    following = tl.minimum(passed, count)
    start, stop = tl.load(column_offsets + tl.maximum(passed - 1, 0)), tl.load(column_offsets + following)
    diagonal = tl.minimum(tl.maximum(row + stop - tl.load(row_offsets + following) + (SIDE > 0), start), stop)
    if SIDE > 0:
        stop = diagonal
    elif SIDE < 0:
        start = diagonal
    tl.store(spans + 2 * row, tl.minimum(tl.maximum(start, 0), columns), row < rows)
    tl.store(spans + 2 * row + 1, tl.minimum(tl.maximum(stop, 0), columns), row < rows)
