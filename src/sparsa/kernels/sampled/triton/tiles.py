"""Covers a pattern with tiles: a strip of neighbouring block rows by some of the block columns that they use."""

import torch
from torch import Tensor

from sparsa.pattern import Pattern
from sparsa.pattern.validate import ceil_div
from sparsa.runtime.tables import derived


@derived
def tiles_of(pattern: Pattern, members: int, group: int, band: int) -> Tensor:
    """An int32 record for each tile of `members` block rows by `group` block columns.

    A record holds the strip (counted over all leading entries), the block columns, then for each member row its
    blocks; -1 stands for none. The tiles of `band` neighbouring strips are ordered by column, so that those that run
    together read the same operand rows. The count is an upper bound, so that nothing waits for the device: surplus
    tiles come last, with no strip.
    """
    (block_rows, width), nnz = pattern._grid, pattern.nnz
    lead, rows, columns = pattern._coordinates()
    strips_per_lead = ceil_div(block_rows, members)
    strip_count = (len(pattern.row_offsets) - 1) // block_rows * strips_per_lead
    strips, blocks = lead * strips_per_lead + rows // members, torch.arange(nnz, device=pattern.device)
    if members == 1:
        rank = blocks - pattern.row_offsets[strips]
    else:
        keys, blocks = (strips * width + columns).sort()
        strips, rows, columns = strips[blocks], rows[blocks], columns[blocks]
        rank = (keys.diff(prepend=keys[:1]) != 0).cumsum(0)
        rank = rank - rank[torch.searchsorted(strips, strips)]
    # Now `rank` is the place of each block's column among those of its strip.
    keys = strips * width + rank // group
    tile, slot = (keys.diff(prepend=keys[:1]) != 0).cumsum(0), rank % group
    bound = min(nnz, nnz // group + strip_count, strip_count * ceil_div(width, group))
    table = pattern.row_offsets.new_full((bound, 1 + group + members * group), -1)
    table[:, 0].index_put_((tile,), strips.int())
    table[tile, 1 + slot] = columns.int()
    table[tile, 1 + group + rows % members * group + slot] = blocks.int()
    if band > 1:
        first_strip, first_column = table[:, :2].long().unbind(1)
        order = torch.where(first_strip < 0, strip_count, first_strip // band) * width + first_column.clamp(min=0)
        table = table[order.argsort(stable=True)]
    return table
