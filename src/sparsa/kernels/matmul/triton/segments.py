"""Cuts rows into segments of bounded length, so that a few very long rows do not decide a GPU kernel's time.

The segments of a split row write partial results to numbered slots, which a second kernel combines in order. So results
repeat bit for bit. The tables have room for the most splits that there can be, and what they do not use is zeros.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from sparsa.kernels.common.structure import Structure, longest_row
from sparsa.pattern.gpu_kernels import LANES, lanes
from sparsa.pattern.validate import ceil_div
from sparsa.runtime.env import is_capturing
from sparsa.runtime.gpu_launch import launch_now
from sparsa.runtime.plan import observed
from sparsa.runtime.symbols import smaller
from sparsa.runtime.tables import derived

# Segments are sorted by length, so that those sharing a program end together, but only within windows of this many
# rows, because neighbouring rows tend to read the same dense rows.
_WINDOW = 4096
# Segments this many times the mean length go first instead, lest one of them start last.
_LONG = 4


class Segments(NamedTuple):
    table: Tensor  # int32 (segments, 4): stacked row, first entry, stop entry, and a slot from 1 or -1 for a whole row
    fields: int  # 4, or 1 if the segments are the rows of single entries, and the table is their offsets
    splits: Tensor  # int32 (split rows, 3): stacked row, first slot, stop slot. Unused if there are no slots
    segment_count: int
    slots: int


def segments_of(structure: Structure, limit: int) -> Segments:
    """Segments of at most `limit` entries that cover every row, empty rows included."""
    return _segments(structure, smaller(limit, longest_row(structure)))


@observed
def _segments(structure: Structure, limit: int) -> Segments:
    """Their order never changes a result, so a pattern that may serve only one step goes without it."""
    if not structure.unsorted_products:
        return _sorted(structure, limit)
    structure.unsorted_products = max(0, structure.unsorted_products - (not is_capturing()))
    if structure.block_size == 1 and limit >= longest_row(structure):
        return Segments(structure.offsets, 1, structure.offsets, structure.stacked_rows, 0)
    return _unsorted(structure, limit)


def _cut(structure: Structure, limit: int) -> Segments:
    offsets, rows = structure.offsets, structure.stacked_rows
    most = min(rows, structure.nnz // (limit + 1)) if limit < longest_row(structure) else 0
    slots = most and 1 + structure.nnz // limit + most
    if slots:
        table, splits = offsets.new_zeros((slots + rows, 4)), offsets.new_zeros((1 + most, 3))
    else:
        table = splits = offsets.new_empty((rows, 4))
    launch_now(cut_rows, ceil_div(rows, LANES.value), offsets, table, splits, (rows, limit, slots))
    return Segments(table, 4, splits[1:] if slots else table, slots + rows, slots)


_unsorted = derived(_cut)


@derived
def _sorted(structure: Structure, limit: int) -> Segments:
    segments = _cut(structure, limit)
    rows, starts, stops, _ = segments.table.long().unbind(1)
    lengths = stops - starts
    window = torch.where(lengths * structure.stacked_rows > _LONG * structure.nnz, -1, rows // _WINDOW)
    return segments._replace(table=segments.table[(window * (limit + 1) - lengths).argsort(stable=True)])


@triton.jit
def _write(table: tl.tensor, index: tl.tensor, fields: tl.tuple, wanted: tl.tensor) -> None:
    for field in tl.static_range(len(fields)):
        tl.store(table + index.to(tl.int64) * len(fields) + field, fields[field], wanted)


@triton.jit
def cut_rows(offsets: tl.tensor, table: tl.tensor, splits: tl.tensor, sizes: tl.tuple) -> None:
    """Atomics on the first row of `splits` hand out the slots, whose numbers do not matter."""
    count, limit, slots = sizes
    rows = lanes()
    starts, stops = tl.load(offsets + rows, rows < count, 0), tl.load(offsets + rows + 1, rows < count, 0)
    is_split = stops - starts > limit
    _write(table, slots + rows, (rows, starts, stops, tl.zeros_like(starts) - 1), (rows < count) & ~is_split)
    pieces = tl.where(is_split, (stops - starts - 1) // limit + 1, 0)
    if tl.max(pieces) > 0:
        ends = 1 + tl.atomic_add(splits, tl.sum(pieces), sem="relaxed") + tl.cumsum(pieces)
        number = tl.atomic_add(splits + 1, tl.sum(is_split.to(tl.int32)), sem="relaxed") + tl.cumsum(
            is_split.to(tl.int32)
        )
        _write(splits, number, (rows, ends - pieces, ends), is_split)
        for piece in range(tl.max(pieces)):
            start, slot = starts + piece * limit, ends - pieces + piece
            _write(table, slot, (rows, start, start + tl.minimum(stops - start, limit), slot), piece < pieces)
