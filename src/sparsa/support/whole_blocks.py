"""Tiling a pattern on its own device."""

import math

from sparsa.pattern.pattern import Pattern, offsets_of, rows_of
from sparsa.pattern.retile import Cover, retile
from sparsa.pattern.validate import ceil_div


def cover_of(pattern: Pattern, height: int, width: int) -> Cover:
    """`retile`, which for a pattern that is new at every step does not wait for the GPU if its blocks are all full."""
    size = pattern.block_size
    is_cut = pattern._bitmaps.shape[0] == 0 and pattern.nnz and max(height, width) <= size
    if is_cut and pattern._never_waits and any(length % size for length in pattern.shape[-2:]):
        return cut_without_waiting(pattern, height, width)
    return retile(pattern, height, width)


def cut_without_waiting(pattern: Pattern, height: int, width: int) -> Cover:
    """Blocks into smaller tiles. Those outside the shape cannot be counted on the host, so they follow the last row."""
    size, (*lead, row_count, column_count) = pattern.block_size, pattern.shape
    padded_shape = (*lead, *(count * size for count in pattern._grid))
    offsets, columns, ids, bitmaps = retile(Pattern._wrap(pattern._tensors, padded_shape, size), height, width)
    rows, padded_rows, tile_rows = (
        rows_of(offsets, len(columns)),
        padded_shape[-2] // height,
        ceil_div(row_count, height),
    )
    entry, row, end = rows // padded_rows, rows % padded_rows, math.prod(lead) * tile_rows
    outside = (row >= tile_rows) | (columns >= ceil_div(column_count, width))
    rows, order = (entry * tile_rows + row).masked_fill(outside, end).sort(stable=True)
    return Cover(offsets_of(rows, end), columns[order], ids, bitmaps)
