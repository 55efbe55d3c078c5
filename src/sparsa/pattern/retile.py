"""Covering a pattern's entries with tiles of another shape.

Blocks are first cut into pieces no larger than a tile in either direction, and the pieces then merged into tiles.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from sparsa.pattern.bitmaps import FULL, BitmapPool, chunks, no_bitmaps, unpack, word_count
from sparsa.pattern.csr import offsets_of
from sparsa.pattern.validate import ceil_div, check_block_count

if TYPE_CHECKING:
    from sparsa.pattern.pattern import Pattern


class Cover(NamedTuple):
    """A CSR structure of the tiles that hold an entry, all int32. An id of FULL means every entry inside the shape."""

    row_offsets: Tensor
    columns: Tensor
    bitmap_ids: Tensor
    bitmaps: Tensor


class _Pieces(NamedTuple):
    """The parts of blocks that hold an entry: their block, first row and column, and their tile's flat position."""

    blocks: Tensor
    rows: Tensor
    columns: Tensor
    keys: Tensor


def _cuts_evenly(pattern: Pattern, height: int, width: int) -> bool:
    size, (rows, columns) = pattern.block_size, pattern.shape[-2:]
    fits = ceil_div(rows, height) * height == ceil_div(rows, size) * size
    fits &= ceil_div(columns, width) * width == ceil_div(columns, size) * size
    return fits and max(height, width) <= size and pattern._bitmaps.shape[0] == 0


def _cut_evenly(pattern: Pattern, height: int, width: int) -> Cover:
    """Full blocks into full tiles. The sizes follow from the shapes, so a GPU is not waited for."""
    down, across = pattern.block_size // height, pattern.block_size // width
    check_block_count(pattern.nnz * down * across)
    device, rows, counts = pattern.device, pattern._rows(), pattern.row_offsets.diff()
    starts = pattern.row_offsets[:-1, None] * down + counts[:, None] * torch.arange(down, device=device)
    places = starts[rows] + (torch.arange(pattern.nnz, device=device) - pattern.row_offsets[rows])[:, None]
    columns = pattern.column_indices.new_zeros(pattern.nnz * down)
    columns[places] = pattern.column_indices[:, None]
    columns = (columns[:, None] * across + torch.arange(across, dtype=torch.int32, device=device)).flatten()
    offsets = F.pad(starts.flatten(), (0, 1), value=pattern.nnz * down) * across
    return Cover(offsets.int(), columns, torch.full_like(columns, FULL), no_bitmaps(height, width, device))


def _pieces(pattern: Pattern, height: int, width: int) -> _Pieces:
    size, (row_count, column_count) = pattern.block_size, pattern.shape[-2:]
    tall, wide = min(size, height), min(size, width)
    lead, rows, columns = pattern._coordinates()
    if tall == wide == size:
        blocks, rows, columns = torch.arange(pattern.nnz, device=pattern.device), rows * size, columns * size
    else:
        table, shape = pattern._bitmaps, (-1, size // tall, tall, size // wide, wide)
        parts = [unpack(table[part], size).reshape(shape).any(4).any(2) for part in chunks(len(table), size * size)]
        everything = torch.ones(1, size // tall, size // wide, dtype=torch.bool, device=pattern.device)
        occupied, ids = torch.cat([*parts, everything]), pattern._ids()
        if pattern.nnz * everything.numel() > 2**31:
            check_block_count(int(occupied.sum((1, 2))[ids].sum()))
        blocks, down, across = occupied[ids].nonzero(as_tuple=True)
        rows, columns = rows[blocks] * size + down * tall, columns[blocks] * size + across * wide
        inside = (rows < row_count) & (columns < column_count)
        blocks, rows, columns = blocks[inside], rows[inside], columns[inside]
        lead = lead[blocks]
    keys = (lead * ceil_div(row_count, height) + rows // height) * ceil_div(column_count, width) + columns // width
    return _Pieces(blocks, rows, columns, keys)


def _assemble(pattern: Pattern, pieces: _Pieces, slots: Tensor, count: int, height: int, width: int) -> Tensor:
    """The bitmaps of `count` tiles, with each piece written into the tile at its slot."""
    size, device = pattern.block_size, pattern.device
    tall, wide = min(size, height), min(size, width)
    down, across = torch.arange(tall, device=device)[:, None], torch.arange(word_count(wide), device=device)
    rows, columns = pieces.rows[:, None, None], pieces.columns[:, None, None]
    words = torch.full((len(slots), tall, len(across)), -1, dtype=torch.int32, device=device)
    if pattern._bitmaps.shape[0]:
        ids = pattern._bitmap_ids[pieces.blocks][:, None, None]
        words = torch.where(ids < 0, words, pattern._bitmaps[ids, rows % size + down, columns % size // 32 + across])
    if wide < 32:
        words = (words >> (columns % size % 32).int() & (1 << wide) - 1) << (columns % width % 32).int()
    places = (slots[:, None, None] * height + rows % height + down) * word_count(width) + columns % width // 32 + across
    tiles = torch.zeros(count * height * word_count(width), dtype=torch.int32, device=device)
    # Pieces never overlap, so adding their bits unites them.
    return tiles.index_add_(0, places.flatten(), words.flatten()).view(count, height, word_count(width))


def count_tiles(pattern: Pattern, height: int, width: int) -> int:
    """How many tiles `retile` gives, without building their bitmaps."""
    size = pattern.block_size
    if height == width == size or _cuts_evenly(pattern, height, width):
        return pattern.nnz * (size // height) * (size // width)
    keys = _pieces(pattern, height, width).keys
    return len(keys if max(height, width) <= size else torch.unique(keys))


def retile(pattern: Pattern, height: int, width: int) -> Cover:
    """The tiles of `height` by `width` (powers of two) that hold the pattern's entries, with their bitmaps."""
    size, (row_count, column_count) = pattern.block_size, pattern.shape[-2:]
    if height == width == size:
        return Cover(pattern.row_offsets, pattern.column_indices, pattern._ids(), pattern._bitmaps)
    if _cuts_evenly(pattern, height, width):
        return _cut_evenly(pattern, height, width)
    pattern._require_data("a change of block size")
    pieces = _pieces(pattern, height, width)
    order = pieces.keys.argsort()
    pieces = _Pieces(*(field[order] for field in pieces))
    keys, tiles = torch.unique_consecutive(pieces.keys, return_inverse=True)
    tile_rows, tile_columns = ceil_div(row_count, height), ceil_div(column_count, width)
    rows, columns = keys // max(1, tile_columns), keys % max(1, tile_columns)
    rows_left, columns_left = row_count - rows % max(1, tile_rows) * height, column_count - columns * width

    # A tile with a piece of a full block in every place needs no bitmap.
    tall, wide = min(size, height), min(size, width)
    places = (rows_left.clamp(max=height) + tall - 1) // tall * ((columns_left.clamp(max=width) + wide - 1) // wide)
    undecided = torch.bincount(tiles[pattern._ids()[pieces.blocks] < 0], minlength=len(keys)) < places
    chosen, wanted = undecided.nonzero().flatten(), undecided[tiles]
    pieces, slots = _Pieces(*(field[wanted] for field in pieces)), (undecided.cumsum(0) - 1)[tiles[wanted]]

    pool, ids = BitmapPool(height, width, pattern.device), torch.full_like(keys, FULL)
    for part in chunks(len(chosen), 16 * height * word_count(width)):
        first, stop = torch.searchsorted(slots, slots.new_tensor([part.start, part.stop])).tolist()
        some = _Pieces(*(field[first:stop] for field in pieces))
        words = _assemble(pattern, some, slots[first:stop] - part.start, part.stop - part.start, height, width)
        ids[chosen[part]] = pool.add(words, rows_left[chosen[part]], columns_left[chosen[part]])[0]
    return Cover(offsets_of(rows, math.prod(pattern.shape[:-2]) * tile_rows), columns.int(), *pool.finish(ids))
