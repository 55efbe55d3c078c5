"""Cuts rows into segments of bounded length, so that a few very long rows do not decide a GPU kernel's time.

The segments of a split row write partial results to numbered slots, which a second kernel combines in order. There
are no atomics, so results repeat bit for bit.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from sparsa.kernels.common.structure import Structure
from sparsa.runtime.env import is_capturing
from sparsa.runtime.symbols import smaller
from sparsa.runtime.tables import derived

# Segments are sorted by length, so that those sharing a program end together, but only within windows of this many
# rows, because neighbouring rows tend to read the same dense rows.
_WINDOW = 4096
# Segments this many times the mean length go first instead, lest one of them start last.
_LONG = 4


class Segments(NamedTuple):
    table: Tensor  # int32 (segments, 4): stacked row, first entry, stop entry, slot or -1 for a whole row
    splits: Tensor  # int32 (split rows, 3): stacked row, first slot, stop slot
    segment_count: int
    slots: int


def segments_of(structure: Structure, limit: int) -> Segments:
    """Segments of at most `limit` entries that cover every row, empty rows included.

    Splitting waits for the device, so rows that are first met while a CUDA graph is captured stay whole.
    """
    width = structure.block_columns
    return _segments(structure, smaller(limit, width)) or _segments(structure, width)  # type: ignore[return-value]


@derived
def _segments(structure: Structure, limit: int) -> Segments | None:
    starts, stops = structure.offsets[:-1].long(), structure.offsets[1:].long()
    rows = torch.arange(len(starts), device=starts.device)
    slots, splits, split_count, slot_count = torch.full_like(rows, -1), starts.new_empty((0, 3)), 0, 0
    if limit < structure.block_columns:  # Otherwise no row can be too long, and nothing waits for the device.
        if is_capturing():
            return None
        pieces = (stops - starts + (limit - 1)) // limit
        is_split = pieces > 1
        slot_stops = (pieces * is_split).cumsum(0)
        split_count, slot_count = torch.stack((is_split.sum(), slot_stops[-1])).tolist()
    if split_count:
        pieces = pieces.clamp_(min=1)
        splits = torch.stack((rows, slot_stops - pieces, slot_stops), 1)
        splits = splits[is_split.nonzero_static(size=split_count)[:, 0]]
        rows = torch.repeat_interleave(pieces, output_size=len(rows) - split_count + slot_count)
        piece = torch.arange(len(rows), device=rows.device) - (pieces.cumsum(0) - pieces)[rows]
        slots = torch.where(is_split[rows], (slot_stops - pieces)[rows] + piece, -1)
        starts = starts[rows] + piece * limit
        stops = torch.minimum(starts + limit, stops[rows])
    lengths = stops - starts
    window = torch.where(lengths * len(rows) > _LONG * structure.nnz, -1, rows // _WINDOW)
    order = (window * (limit + 1) - lengths).argsort(stable=True)
    return Segments(torch.stack((rows, starts, stops, slots), 1)[order].int(), splits.int(), len(rows), slot_count)
