"""Schedules that the GPU works out for itself, so that a new mask makes the host wait for nothing.

The table's capacity follows from the shapes, and its header says how much of it is used. One kernel finds each tile
row's tiles, and another turns them into items.
"""

from typing import Any

import torch
from torch import Tensor

from sparsa.kernels.attention.triton.listed import longest_first
from sparsa.kernels.attention.triton.order_kernel import Ordering, attn_plan_items
from sparsa.kernels.attention.triton.schedule import (
    HEADER,
    Demand,
    Masking,
    Schedule,
    cached_heads,
    shortest_split,
    with_walk,
)
from sparsa.kernels.attention.triton.tile_kernels import attn_plan_spans, attn_plan_terms, attn_plan_tiles
from sparsa.pattern.validate import ceil_div
from sparsa.runtime.gpu_launch import launch
from sparsa.runtime.plan import Planned, empty, observed, step
from sparsa.runtime.symbols import either, larger, smaller
from sparsa.runtime.tables import derived
from sparsa.scores.expression import Expression
from sparsa.scores.triton import emitted, kernel_inputs
from sparsa.support.lowering import Lowered, lowered
from sparsa.support.rules.sequences import NO_LIMIT
from sparsa.support.support import Support

# Each tile row keeps the entries of its first few partial tiles as bitmaps, which are quicker than the expression.
_BITMAP_WORDS, _FEWEST_BITMAPS = 1 << 22, 4
_MOST_WORDS = 2**31 - 1
_OVERFLOWING_BYTES = 40 << 20  # of one head, which is then far more than L2 holds

Pair = tuple[int, int]


@derived
def device_schedule(support: Support, demand: Demand, device: torch.device) -> Schedule | None:
    """None if the table would be too large to index."""
    return _planned(lowered(support, device), demand, tuple(support.shape[-2:]), device)


def _plan(mask: Lowered, demand: Demand, shape: Pair, device: torch.device) -> Schedule | None:
    band, sequences = mask.band, mask.sequences
    if demand.transposed:
        shape, band = (shape[1], shape[0]), (-band[1], -band[0])
    band = smaller(larger(band[0], -shape[0]), shape[1]), larger(smaller(band[1], shape[1]), -shape[0])
    if mask.boxes is not None:  # Each is one sequence.
        return _sequence_schedule(demand, shape, band, (mask.boxes[:, :2], mask.boxes[:, 2:]), (-NO_LIMIT, NO_LIMIT))
    if sequences is None:
        return _predicate_schedule(demand, shape, band, mask.predicate, device)
    offsets, window = (sequences.row_offsets, sequences.column_offsets), (sequences.lo, sequences.hi)
    return _sequence_schedule(demand, shape, band, offsets, window)


_planned = Planned(_plan, lambda mask, demand, *_: (demand[:4], mask.predicate and mask.predicate.expression))


def _sequence_schedule(
    demand: Demand, shape: Pair, band: Pair, offsets: tuple[Tensor, Tensor], window: Pair
) -> Schedule:
    """For `Sequences`. Its `offsets` and `window` are not transposed, though `shape` and `band` are."""
    if demand.transposed:
        offsets, window = (offsets[1], offsets[0]), (-window[1], -window[0])
    count, entries = offsets[0].shape[-1] - 1, demand.entries
    capacity = row_capacity(band, demand.height, demand.width, shape[1])
    schedule, ordering, spans_at = _layout(demand, shape, band, capacity)
    table = offsets[0].new_empty((spans_at + 2 * entries * shape[0],), dtype=torch.int32)
    walk = schedule.walk._replace(table=table, spans_at=spans_at, span_stride=2 * shape[0])
    bounds = [(x, x.stride(0) * (x.shape[0] > 1)) for x in offsets]
    launch(
        attn_plan_spans, ordering.tile_rows, walk, ordering.runs_at, *bounds, (count, count.bit_length(), *window),
        demand.height, demand.width, num_warps=larger(demand.height // 32, 1),
    )  # fmt: skip
    return _ordered(schedule._replace(walk=walk), ordering, demand)


def _predicate_schedule(demand: Demand, shape: Pair, band: Pair, predicate: Any, device: torch.device) -> Any:
    height, width, entries = int(demand.height), int(demand.width), demand.entries
    capacity, columns = row_capacity(band, demand.height, demand.width, shape[1]), ceil_div(shape[1], width)
    schedule, ordering, tiles_at = _layout(demand, shape, band, capacity)
    rows, words, column_bits = ordering.tile_rows, height * ceil_div(width, 32), columns.bit_length()
    bitmaps = smaller(larger(_BITMAP_WORDS // (rows * words), _FEWEST_BITMAPS), capacity)
    bitmaps = smaller(bitmaps, ((1 << 31 - column_bits) - 1) // rows)  # A tile's kind shares a word with its column.
    bitmaps_at = tiles_at + rows * capacity
    if bitmaps_at + rows * bitmaps * words > _MOST_WORDS or column_bits > 28:
        return None
    table = empty((bitmaps_at + rows * bitmaps * words,), torch.int32, device)
    code, inputs = observed(emitted)(predicate.expression), kernel_inputs(predicate)
    masking = Masking(code.value, inputs, 1 if demand.transposed else None)
    walk = schedule.walk._replace(
        table=table, tiles_at=tiles_at, bitmaps_at=bitmaps_at, column_bits=column_bits, masking=masking
    )
    of_rows, of_columns = inputs[1::-1] if demand.transposed else inputs[:2]
    extremes = of_columns and tuple(term.new_empty((entries, columns, 2)) for term, _ in of_columns)
    if of_columns is not None:
        together = max(1, min(2048 // width, 64))
        launch(attn_plan_terms, entries * ceil_div(columns, together), of_columns, extremes, shape[1:], width, together)
    launch(
        attn_plan_tiles, rows, walk, (ordering.runs_at, capacity, bitmaps), of_rows, extremes, code.bounds, height,
        width, 256, num_warps=min(max(words // 32, 4), 16),
    )  # fmt: skip
    looks_up = bool(observed(_has_joint_lookups)(predicate.expression))
    return _ordered(schedule._replace(walk=walk, looks_up=looks_up), ordering, demand)


def _has_joint_lookups(expression: Expression) -> bool:
    return expression.has_joint_lookups


def row_capacity(band: Pair, height: int, width: int, keys: int) -> int:
    """The most tiles of keys that a row of tiles can reach inside the band."""
    reached = larger(band[1] - band[0] + height - 1, 0) // width + 2
    return smaller(reached, ceil_div(keys, width))


def _layout(demand: Demand, shape: Pair, band: Pair, capacity: int) -> tuple[Schedule, Ordering, int]:
    """The schedule with the most items that it can have, and the first free word of its table.

    A row is split only if it has more than a `shares`-th of all tiles, which bounds the splits.
    """
    rows, shortest = demand.entries * ceil_div(shape[0], demand.height), shortest_split(demand)
    shares = ceil_div(demand.processors * demand.items, demand.repeats)
    split_rows = either(capacity > larger(shortest, ceil_div(rows, shares)), smaller(shares - 1, rows), 0)
    slots = smaller(split_rows + shares, split_rows * ceil_div(capacity, shortest))
    items = rows + smaller(slots, shares)
    split_rows_at = HEADER + 4 * items
    runs_at = split_rows_at + 4 * split_rows
    schedule = with_walk(demand, shape, band, items, slots, split_rows, 1, split_rows_at=split_rows_at, counted=1)
    ordering = Ordering(
        runs_at, rows, either(split_rows > 0, shares, 1), shortest, demand.gather, demand.repeats, cached_heads(demand),
        demand.processors,
    )  # fmt: skip
    return schedule, ordering, runs_at + 2 * rows


def _ordered(schedule: Schedule, ordering: Ordering, demand: Demand) -> Schedule:
    sections = ceil_div(demand.entries, larger(ordering.cached_heads // ordering.repeats, 1))
    launch(attn_plan_items, sections, schedule.walk._replace(masking=None), ordering, 256, num_warps=8)
    if schedule.looks_up and demand.head_bytes > _OVERFLOWING_BYTES:
        step(_sort_items, schedule.walk.table, schedule.walk.items, schedule.walk.tile_rows)
    return schedule


def _sort_items(table: Tensor, capacity: int, tile_rows: int) -> None:
    """By their exact lengths. Rows of scattered blocks then sweep the keys in step, and find them in L2."""
    items = table[HEADER : HEADER + 4 * capacity].view(capacity, 4)
    is_spare = torch.arange(capacity, device=table.device)[:, None] >= table[0]
    items.copy_(longest_first(items.masked_fill(is_spare, _MOST_WORDS), tile_rows, by_class=False))
