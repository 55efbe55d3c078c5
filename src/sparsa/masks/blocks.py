"""Random blocks and BigBird, and what all families of whole blocks share.

Those families are described on the grid of blocks, as if each block were one token, and then enlarged.
"""

import math
from typing import Any

import numpy as np
import torch

from sparsa.masks.arguments import Device, both_lengths, finished, flag, integer, plain_shape
from sparsa.masks.lines import lines_support
from sparsa.masks.mask import Mask
from sparsa.masks.tracing import builder
from sparsa.masks.windows import causal_support, window_support
from sparsa.pattern import Pattern
from sparsa.pattern.validate import ceil_div, check_block_count, checked_shape, layout_shape
from sparsa.support.formulas import MOST_BLOCKS, layout_predicate
from sparsa.support.lowering import SMALLEST_PLANNED_BLOCK
from sparsa.support.rules import Lines
from sparsa.support.rules.base import Array
from sparsa.support.support import Support


class BlockGrid:
    """The checked arguments that families of whole blocks have in common."""

    def __init__(self, q_len: Any, kv_len: Any, block_size: int, heads: Any, causal: Any) -> None:
        self.lead = () if heads is None else (integer("heads", heads),)
        self.shape = checked_shape((*self.lead, *both_lengths(q_len, kv_len)), block_size)
        self.block_size, self.causal = block_size, flag("causal", causal)
        self.rows, self.columns = (ceil_div(length, block_size) for length in self.shape[-2:])

    def visible_counts(self) -> Array:
        """How many blocks of each row hold a key that some query may see."""
        if not self.causal:
            return np.full(self.rows, self.columns)
        q_len, kv_len = self.shape[-2:]
        keys = np.minimum(np.arange(1, self.rows + 1) * self.block_size, q_len) + (kv_len - q_len)
        return -(-keys.clip(0) // self.block_size)

    def lines(self, indices: Array, direction: int) -> Support:
        """Whole rows or columns of a square grid. Too many blocks are refused here, before they are searched for."""
        ordered = np.sort(indices)
        distinct = ordered[np.diff(ordered, prepend=-1) != 0]
        below_diagonal = distinct + 1 if direction == Lines.ROWS else self.rows - distinct
        check_block_count(int(below_diagonal.sum()) if self.causal else len(distinct) * self.rows)
        return lines_support(indices, direction, self.rows, self.columns)

    def drawn(self, counts: Array | int, seed: Any) -> Support:
        """`counts` different visible blocks in each row, or all of them if there are fewer; anew for each head."""
        rng, heads = np.random.default_rng(integer("seed", seed)), math.prod(self.lead)
        visible = self.visible_counts()
        counts = np.minimum(counts, visible)
        check_block_count(int(counts.sum()) * heads)
        offsets = np.append(0, np.tile(counts, heads).cumsum())
        columns = np.empty(offsets[-1], np.int32)
        for row in np.flatnonzero(np.diff(offsets)).tolist():
            start, stop = offsets[row : row + 2]
            columns[start:stop] = np.sort(rng.choice(visible[row % self.rows], stop - start, False, shuffle=False))
        shape = (*self.lead, self.rows, self.columns)
        return Support.of(Pattern._from_csr(torch.from_numpy(offsets), torch.from_numpy(columns), shape, 1))

    def enlarged(self, blocks: Support, device: Device) -> Mask:
        """The mask with a block for each entry of `blocks`, whose leading dimensions broadcast to the grid's."""
        if self.causal and self.shape[-2] == self.shape[-1]:
            blocks &= causal_support(self.rows, self.columns)
        if blocks.entries == 0:
            return finished(Support(self.shape), self.block_size, device)
        entries = blocks.pattern(1)
        shape = (*blocks.shape[:-2], *self.shape[-2:])
        return self.mask(Pattern._from_csr(entries.row_offsets, entries.column_indices, shape, self.block_size), device)

    def mask(self, pattern: Pattern, device: Device) -> Mask:
        """The mask of a pattern, cut at the diagonal if it is causal."""
        support = Support.of(pattern).expand(self.lead) if self.lead else Support.of(pattern)
        return finished(support & causal_support(*self.shape[-2:]) if self.causal else support, None, device)


def unread_layout(layout: torch.Tensor, block_size: int, shape: Any) -> Support | None:
    """A copy of the layout as a table that kernels look blocks up in. None if they are better off with a list."""
    shape = layout_shape(layout.shape, block_size, shape)
    if layout.dtype != torch.bool or layout.layout != torch.strided or block_size < SMALLEST_PLANNED_BLOCK:
        return None
    if not 0 < layout.numel() <= MOST_BLOCKS:
        return None
    table = layout.clone(memory_format=torch.contiguous_format).view(-1, *layout.shape[-2:])
    return Support(shape, layout_predicate(table, block_size))


@builder(plain_shape)
def random_blocks(
    q_len: int,
    density: float,
    *,
    block_size: int = 64,
    heads: int | None = None,
    causal: bool = False,
    seed: int = 0,
    kv_len: int | None = None,
    device: Device = None,
) -> Mask:
    """Each block row keeps the share `density` of its blocks, rounded up, drawn anew for each of `heads`.

    With `causal` the draw is among the blocks that reach the diagonal or lie below it, and `j <= i` holds.
    """
    grid = BlockGrid(q_len, kv_len, block_size, heads, causal)
    if isinstance(density, bool) or not isinstance(density, int | float):
        raise TypeError(f"density must be a number, got {density!r}")
    if not 0 <= density <= 1:
        raise ValueError(f"density must lie between 0 and 1, got {density}")
    # In floating point 0.07 * 100 is just over 7.
    counts = np.ceil(grid.visible_counts() * density * (1 - 1e-12)).astype(np.int64)
    return grid.enlarged(grid.drawn(counts, seed), device)


@builder(plain_shape)
def bigbird(
    q_len: int,
    *,
    block_size: int = 64,
    window_blocks: int = 3,
    global_blocks: int = 1,
    random_blocks: int = 3,
    heads: int | None = None,
    causal: bool = False,
    seed: int = 0,
    device: Device = None,
) -> Mask:
    """A centred window of blocks, the rows and columns of the first `global_blocks`, and random blocks in each row.

    Random blocks are drawn from the whole row, anew for each of `heads`, and may fall on those already kept.
    """
    grid = BlockGrid(q_len, None, block_size, heads, causal)
    reach, odd = divmod(integer("window_blocks", window_blocks, 1), 2)
    if not odd:
        raise ValueError(f"window_blocks must be odd, got {window_blocks}")
    first = np.arange(min(integer("global_blocks", global_blocks), grid.rows))
    blocks = window_support(grid.rows, grid.columns, reach, reach)
    blocks |= grid.lines(first, Lines.ROWS) | grid.lines(first, Lines.COLUMNS)
    return grid.enlarged(blocks | grid.drawn(integer("random_blocks", random_blocks), seed), device)
