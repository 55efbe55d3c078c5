"""Quicker ways to tile a pattern whose blocks are all full."""

import math

import numpy as np
import torch

from sparsa.pattern.bitmaps import FULL, BitmapPool, chunks, pack
from sparsa.pattern.pattern import Pattern, offsets_of, rows_of
from sparsa.pattern.retile import Cover, retile
from sparsa.pattern.validate import ceil_div

_MOST_PIECES = 64  # in a tile; each is one bit of a word


def cover_of(pattern: Pattern, height: int, width: int) -> Cover:
    """`retile`, by the quickest route."""
    size = pattern.block_size
    if pattern._bitmaps.shape[0] == 0 and pattern.nnz:
        if max(height, width) <= size:
            if pattern._never_waits and any(length % size for length in pattern.shape[-2:]):
                return cut_without_waiting(pattern, height, width)
        elif pattern.device.type == "cpu" and ceil_div(height, size) * ceil_div(width, size) <= _MOST_PIECES:
            return _merged(pattern, height, width)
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


def _merged(pattern: Pattern, height: int, width: int) -> Cover:
    """Blocks into larger tiles. A bitmap is built once for each arrangement of pieces, not for each tile."""
    size, (row_count, column_count) = pattern.block_size, pattern.shape[-2:]
    tall, wide = min(size, height), min(size, width)
    down, across = height // tall, width // wide
    tile_rows, tile_columns = ceil_div(row_count, height), ceil_div(column_count, width)
    offsets, columns = (tensor.numpy().astype(np.int64) for tensor in retile(pattern, tall, wide)[:2])
    entry, rows = np.divmod(np.arange(len(offsets) - 1), ceil_div(row_count, tall))
    counts = np.diff(offsets)
    keys = ((entry * tile_rows + rows // down) * tile_columns).repeat(counts) + columns // across
    bits = np.uint64(1) << ((rows % down * across).repeat(counts) + columns % across).astype(np.uint64)
    order = keys.argsort(kind="stable")
    firsts = np.flatnonzero(np.diff(keys[order], prepend=-1))
    rows, columns = np.divmod(keys[order[firsts]], tile_columns)

    arrangements, numbers = np.unique(np.bitwise_or.reduceat(bits[order], firsts), return_inverse=True)
    # The last row and the last column of tiles may be cut short by the shape.
    at_edges = 2 * (rows % tile_rows == tile_rows - 1) + (columns == tile_columns - 1)
    cases, case_of_tile = np.unique(4 * numbers + at_edges, return_inverse=True)
    filled = arrangements[cases // 4, None] >> np.arange(down * across, dtype=np.uint64) & np.uint64(1)
    pieces = torch.from_numpy(filled.astype(np.bool_)).view(-1, down, across)
    rows_left = torch.from_numpy(np.where(cases & 2, row_count - (tile_rows - 1) * height, height))
    columns_left = torch.from_numpy(np.where(cases & 1, column_count - (tile_columns - 1) * width, width))
    pool, ids = BitmapPool(height, width, pattern.device), torch.full_like(rows_left, FULL)
    for part in chunks(len(cases), height * max(width, 32)):
        words = pack(pieces[part].repeat_interleave(wide, 2)).repeat_interleave(tall, 1)
        ids[part] = pool.add(words, rows_left[part], columns_left[part])[0]
    ids, bitmaps = pool.finish(ids)
    row_offsets = offsets_of(torch.from_numpy(rows), math.prod(pattern.shape[:-2]) * tile_rows)
    return Cover(row_offsets, torch.from_numpy(columns).int(), ids[torch.from_numpy(case_of_tile)], bitmaps)
