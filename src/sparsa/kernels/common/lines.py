"""The rows or the columns of a pattern ("lines"), as the kernels that run along them see them."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from sparsa.pattern import Pattern
from sparsa.pattern.bitmaps import FULL, rectangles, unpack
from sparsa.runtime.tables import derived


class Lines(NamedTuple):
    """Block line `i` is made of the blocks ``order[offsets[i]:offsets[i + 1]]``; rows have no `order`."""

    offsets: Tensor
    order: Tensor | None
    bitmap_ids: Tensor | None  # Unlike the pattern's own, these bitmaps also cut blocks at the edges of the shape.
    bitmaps: Tensor | None
    block_size: int
    block_lines: int  # over all leading entries
    nnz: int
    extent: int  # lines in one leading entry
    length: int  # positions along a line


@derived
def lines_of(pattern: Pattern, columns: bool) -> Lines:
    """The pattern's rows, or its columns."""
    source, order = pattern._transposed() if columns else (pattern, None)
    offsets, bitmaps = source.row_offsets, _edge_bitmaps(pattern)
    return Lines(offsets, order, *bitmaps, pattern.block_size, len(offsets) - 1, pattern.nnz, *source.shape[-2:])


@derived
def stacked_rows(pattern: Pattern) -> Tensor:
    """Each block's int32 row, counted over all leading entries stacked."""
    return pattern._rows().int()


def clear_absent_(values: Tensor, pattern: Pattern) -> None:
    """Zero the absent positions of stored blocks, in real values ``(batch, nnz, b, b)``. A plan runs it as a step."""
    ids, bitmaps = _edge_bitmaps(pattern)
    if ids is None or bitmaps is None:
        return
    if values.is_cpu:  # Elsewhere, finding the partial blocks would wait for the device.
        partial = pattern._cached("partial blocks", lambda: (ids != FULL).nonzero().squeeze(1))
        values[:, partial] = values[:, partial].masked_fill_(~unpack(bitmaps[ids[partial]], pattern.block_size), 0)
    else:
        values.masked_fill_(~unpack(bitmaps[ids], pattern.block_size) & (ids != FULL)[:, None, None], 0)


@derived
def _edge_bitmaps(pattern: Pattern) -> tuple[Tensor | None, Tensor | None]:
    """Four copies of each bitmap, the full one included: whole, and cut at the right, the bottom or both."""
    size, (height, width) = pattern.block_size, pattern.shape[-2:]
    if height % size == 0 and width % size == 0:
        return (pattern._bitmap_ids, pattern._bitmaps) if len(pattern._bitmap_ids) else (None, None)
    cuts = torch.arange(4, device=pattern.device)
    inside = rectangles(size - cuts // 2 * (-height % size), size - cuts % 2 * (-width % size), size, size)
    table = F.pad(pattern._bitmaps, (0, 0, 0, 0, 1, 0), value=-1)[:, None] & inside
    _, rows, columns = pattern._coordinates()
    ids = (pattern._ids() - FULL) * 4 + (rows == height // size) * 2 + (columns == width // size)
    return ids.masked_fill_(ids == 0, FULL).int(), table.flatten(0, 1)
