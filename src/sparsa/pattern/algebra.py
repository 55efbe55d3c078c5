"""Set operations on patterns."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor

from sparsa.pattern import compiled, gpu
from sparsa.pattern.bitmaps import chunks, unpack
from sparsa.pattern.validate import check_block_count

if TYPE_CHECKING:
    from sparsa.pattern.pattern import Pattern


def _shapes(first: Pattern, second: Pattern) -> str:
    return f"{tuple(first.shape)} and {tuple(second.shape)}"


def common_lead(first: Pattern, second: Pattern) -> torch.Size:
    try:
        return torch.broadcast_shapes(first.shape[:-2], second.shape[:-2])
    except RuntimeError:
        raise ValueError(f"the leading dimensions of the patterns do not broadcast: {_shapes(first, second)}") from None


def alike(first: Pattern, second: Pattern) -> tuple[Pattern, Pattern]:
    """Both with the smaller block size and their broadcast leading dimensions, on one device (a GPU, if either is)."""
    lead, size = common_lead(first, second), min(first.block_size, second.block_size)
    device = second.device if first.device.type == "cpu" else first.device
    return first.to(device).reblock(size)._expanded(lead), second.to(device).reblock(size)._expanded(lead)


def aligned(first: Pattern, second: Pattern) -> tuple[Pattern, Pattern]:
    """`alike`, for patterns whose entries correspond."""
    if first.shape[-2:] != second.shape[-2:]:
        raise ValueError(f"patterns must agree in their last two dimensions, got {_shapes(first, second)}")
    return alike(first, second)


def find(sorted_keys: Tensor, keys: Tensor) -> Tensor:
    """Where each key stands among the sorted ones, or -1."""
    # With a spare last key, no branch depends on a count that a traced graph may not know.
    padded = F.pad(sorted_keys, (0, 1))
    at = torch.searchsorted(sorted_keys, keys)
    return torch.where((padded[at] == keys) & (at < sorted_keys.shape[0]), at, -1)


def locate(source: Pattern, target: Pattern) -> Tensor:
    """For each block of `target`, its int64 number in `source`, or -1. The patterns are aligned."""
    return find(source._keys(), target._keys())


def _words_at(pattern: Pattern, blocks: Tensor) -> Tensor:
    """The bitmaps of these blocks, with zeros for -1."""
    if pattern.nnz == 0:
        return pattern._bitmaps.new_zeros(blocks.shape[0], *pattern._bitmaps.shape[1:])
    return pattern._words()(blocks) * (blocks >= 0)[:, None, None]


def _combine(first: Pattern, second: Pattern, keys: Tensor, unite: bool) -> Pattern:
    width = max(1, first._grid[1])
    rows, columns = keys // width, keys % width
    if first._bitmaps.shape[0] == 0 and second._bitmaps.shape[0] == 0:
        return first._from_blocks(rows, columns, first.shape, first.block_size)
    in_first, in_second = find(first._keys(), keys), find(second._keys(), keys)

    def words(part: slice) -> Tensor:
        left, right = _words_at(first, in_first[part]), _words_at(second, in_second[part])
        return left | right if unite else left & right

    return first._from_blocks(rows, columns, first.shape, first.block_size, words)


def union(first: Pattern, second: Pattern) -> Pattern:
    first, second = aligned(first, second)
    if first is second:
        return first
    if not (len(first._bitmaps) or len(second._bitmaps)) and gpu.serves(first.column_indices, second.column_indices):
        return first._from_built(gpu.union(first, second), first.shape, first.block_size)
    return _combine(first, second, torch.unique(torch.cat([first._keys(), second._keys()])), unite=True)


def _with_nnz(nnz: int, *operands: Pattern) -> Pattern | None:
    """An operand as large as the union is the union, and has its tables already."""
    return next((one for one in operands if one.nnz == nnz), None)


def union_with_places(first: Pattern, second: Pattern) -> Pattern:
    """`union`, for moving values onto it: it leaves the tables of `places_in_union` where they come at no cost."""
    is_plain = first.block_size == second.block_size == 1 and first.shape == second.shape
    if is_plain and compiled.serves(first.row_offsets, second.row_offsets):
        offsets, columns, *places = compiled.union(first, second)
        result = _with_nnz(len(columns), first, second) or first._from_csr(offsets, columns.clone(), first.shape, 1)
    elif is_plain and gpu.serves(first.column_indices, second.column_indices):
        built = gpu.union(first, second)
        result = _with_nnz(len(built.columns), first, second) or first._from_built(built, first.shape, 1)
        places = built.places.split([first.nnz, second.nnz])
    else:
        return union(first, second)
    for one, own in zip((first, second), places, strict=True):
        if one is not result:
            one._tables.shared_with(result._tables).get("places", lambda own=own: own)
    return result


def places_in_union(part: Pattern, whole: Pattern) -> Tensor | None:
    """The place in `whole` of each entry of `part`, if `union_with_places` made the one from the other."""
    return part._tables.shared_with(whole._tables).peek("places") if part.block_size == 1 else None


def intersection(first: Pattern, second: Pattern) -> Pattern:
    first, second = aligned(first, second)
    if first is second:
        return first
    keys = first._keys()
    return _combine(first, second, keys[find(second._keys(), keys) >= 0], unite=False)


def complement(pattern: Pattern) -> Pattern:
    """Every entry inside the shape that the pattern lacks."""
    block_rows, block_columns = pattern._grid
    total = math.prod(pattern.shape[:-2]) * block_rows * block_columns
    check_block_count(total - pattern.nnz)
    wanted = torch.ones(total, dtype=torch.bool, device=pattern.device)
    wanted[pattern._keys()[pattern._ids() < 0]] = False
    keys = wanted.nonzero().flatten()
    rows, columns = keys // max(1, block_columns), keys % max(1, block_columns)
    if pattern._bitmaps.shape[0] == 0:
        return pattern._from_blocks(rows, columns, pattern.shape, pattern.block_size)
    blocks = find(pattern._keys(), keys)
    return pattern._from_blocks(
        rows, columns, pattern.shape, pattern.block_size, lambda part: ~_words_at(pattern, blocks[part])
    )


def same_content(first: Pattern, second: Pattern) -> bool:
    if first is second:
        return True
    if (first.shape, first.block_size, first.nnz) != (second.shape, second.block_size, second.nnz):
        return False
    second = second.to(first.device)
    if not (
        torch.equal(first.row_offsets, second.row_offsets) and torch.equal(first.column_indices, second.column_indices)
    ):
        return False
    if first._bitmaps.shape[0] == 0 and second._bitmaps.shape[0] == 0:
        return True
    left, right = first._words(), second._words()
    return all(torch.equal(left(part), right(part)) for part in chunks(first.nnz, 4 * first.block_size))


def count_entries(pattern: Pattern) -> int:
    """The number of stored entries."""
    return int(entries_per_block(pattern).sum())


def entries_per_block(pattern: Pattern) -> Tensor:
    size, (height, width) = pattern.block_size, pattern.shape[-2:]
    _, rows, columns = pattern._coordinates()
    areas = (height - rows * size).clamp(max=size) * (width - columns * size).clamp(max=size)
    if pattern._bitmaps.shape[0]:
        ids, table = pattern._bitmap_ids, pattern._bitmaps
        filled = [unpack(table[part], size).sum((1, 2)) for part in chunks(table.shape[0], size * size)]
        areas = torch.where(ids < 0, areas, torch.cat(filled)[ids])
    return areas
