"""A grid's mask with its tokens renumbered brick by brick, so that a tile's tokens are neighbours along every axis.

Bricks at the grid's far ends have holes, which keep nothing. Tokens that follow the grid, such as text, come last.
"""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch

from sparsa.pattern import Pattern, bitmaps
from sparsa.pattern.csr import offsets_of
from sparsa.pattern.validate import ceil_div
from sparsa.support.rules import Axis, Box, Rule, factors, negation
from sparsa.support.rules.base import Array
from sparsa.support.rules.logic import AnyOf, Not
from sparsa.support.support import Support

Brick = tuple[int, ...]  # a power of two for each axis


class Grid(NamedTuple):
    axes: list[Axis]  # the outermost first
    tail: int  # tokens after the grid
    tail_is_global: bool  # They see, and are seen by, all tokens. Otherwise they keep nothing.

    @property
    def sizes(self) -> list[int]:
        return [len(axis.starts) for axis in self.axes]


def has_axes(rule: Rule) -> bool:
    """Quick, and true wherever `grid_of` finds one."""
    inner = rule.parts[0] if type(rule) is AnyOf and rule.parts else rule
    return Axis in map(type, factors(inner))


def _corner(rule: Rule) -> int | None:
    """`n`, if the rule keeps the first `n` rows of the first `n` columns."""
    if type(rule) is not Box or rule.entries != 1:
        return None
    top, bottom, left, right = rule.bounds[0].tolist()
    return bottom if (top, left, right) == (0, 0, bottom) else None


def grid_of(support: Support) -> Grid | None:
    """For a product of windows along two or more axes, which `F.pad` may have lengthened."""
    rule, outside, (*_, length, columns) = support.rule, None, support.shape
    if isinstance(rule, AnyOf) and len(rule.parts) == 2 and isinstance(rule.parts[1], Not):
        outside, rule = negation(rule.parts[1]), rule.parts[0]
    given = sorted((part for part in factors(rule) if isinstance(part, Axis)), key=lambda axis: -axis.stride)
    others = [part for part in factors(rule) if not isinstance(part, Axis)]
    tokens = _corner(others[0]) if others else length
    if support.explicit is not None or length != columns or len(others) > 1 or not tokens or tokens > length:
        return None
    if outside is not None and _corner(outside) != tokens:
        return None
    axes, span = [], tokens
    for axis in [*given, None]:
        count, rest = divmod(span, axis._period if axis else 1)
        if rest:
            return None
        if count > 1:  # An axis that is seen whole has no rule.
            axes.append(Axis(span // count, np.zeros(count, np.int64), np.full(count, count)))
        if axis:
            axes.append(axis)
            span = axis.stride
    return Grid(axes, length - tokens, outside is not None) if len(axes) > 1 else None


def bricks_of(grid: Grid, tokens: int) -> Iterator[Brick]:
    """Every shape of that many tokens that is less than twice as long as the grid, along each axis."""
    sides = [[1 << bit for bit in range((min(size, tokens) - 1).bit_length() + 1)] for size in grid.sizes]
    return (brick for brick in itertools.product(*sides) if math.prod(brick) == tokens)


def _reach(axis: Axis, side: int) -> tuple[Array, Array]:
    """For each brick along an axis: the first that it sees, and how many."""
    firsts = np.arange(0, len(axis.starts), side)
    start, stop = axis.starts[firsts] // side, -(-axis.stops[np.minimum(firsts + side, len(axis.stops)) - 1] // side)
    return start, np.maximum(stop - start, 0)


def block_count(grid: Grid, brick: Brick) -> int:
    """At most how many blocks `renumbered` has."""
    bricks, tail = math.prod(map(ceil_div, grid.sizes, brick)), ceil_div(grid.tail, math.prod(brick))
    inner = math.prod(int(_reach(axis, side)[1].sum()) for axis, side in zip(grid.axes, brick, strict=True))
    return inner + (2 * bricks + tail) * tail * grid.tail_is_global


def numbering(grid: Grid, brick: Brick) -> tuple[Array, Array]:
    """For each new position: its token, or for a hole the nearest one; and whether it is no hole."""
    counts, rank = list(map(ceil_div, grid.sizes, brick)), len(brick)
    places = np.indices((*counts, *brick), sparse=True)
    coordinates = [places[axis] * brick[axis] + places[rank + axis] for axis in range(rank)]
    tokens = np.ravel_multi_index(coordinates, grid.sizes, "clip").ravel()
    real = functools.reduce(np.logical_and, map(np.less, coordinates, grid.sizes)).ravel()
    tail = np.arange(grid.tail + -grid.tail % math.prod(brick))
    return np.append(tokens, math.prod(grid.sizes) + tail.clip(max=grid.tail - 1)), np.append(real, tail < grid.tail)


def _distinct(blocks: Array) -> tuple[Array, Array]:
    table, ids = np.unique(blocks.reshape(len(blocks), -1), axis=0, return_inverse=True)
    return table.reshape(-1, *blocks.shape[1:]), ids.ravel()


def _inner_blocks(grid: Grid, brick: Brick) -> tuple[Array, Array, Array, Array]:
    """Rows, columns and ids of blocks, and the entries for each id: a Kronecker product over the axes."""
    rows = columns = ids = np.zeros(1, np.int64)
    table = np.ones((1, 1, 1), np.bool_)
    for axis, side in zip(grid.axes, brick, strict=True):
        (starts, counts), size = _reach(axis, side), len(axis.starts)
        down = np.arange(len(counts)).repeat(counts)
        across = np.arange(len(down)) + (starts - counts.cumsum() + counts)[down]
        i, j = (x[:, None] * side + np.arange(side) for x in (down, across))
        start, stop = (edge.take(i, mode="clip")[:, :, None] for edge in (axis.starts, axis.stops))
        own, own_ids = _distinct((i < size)[:, :, None] & (start <= j[:, None]) & (j[:, None] < stop))
        rows, columns = (np.add.outer(x * len(counts), y).ravel() for x, y in ((rows, down), (columns, across)))
        ids, table = np.add.outer(ids * len(own), own_ids).ravel(), np.kron(table, own)
    return rows, columns, ids, table


def renumbered(grid: Grid, brick: Brick, real: Array) -> Pattern:
    """The mask between the new positions, with a block for each pair of bricks. `real` is from `numbering`."""
    size, (rows, columns, ids, table) = math.prod(brick), _inner_blocks(grid, brick)
    count = len(real) // size
    if grid.tail and grid.tail_is_global:
        (shapes, shape_of), first = _distinct(real.reshape(count, size)), count - ceil_div(grid.tail, size)
        every, last = np.mgrid[:count, first:count].reshape(2, -1)
        down, across = np.append(every, last[every < first]), np.append(last, every[every < first])
        rows, columns = np.append(rows, down), np.append(columns, across)
        ids = np.append(ids, len(table) + shape_of[down] * len(shapes) + shape_of[across])
        table = np.concatenate([table, np.kron(shapes[:, :, None], shapes[:, None])])
    order = np.lexsort((columns, rows))
    block_rows, block_columns, kinds = (torch.from_numpy(x[order]) for x in (rows, columns, ids))
    pool, room = bitmaps.BitmapPool(size, size, kinds.device), kinds.new_full((len(table),), size)
    pooled, occupied = (x[kinds] for x in pool.add(bitmaps.pack(torch.from_numpy(table)), room, room))
    offsets = offsets_of(block_rows[occupied], count)
    return Pattern._from_csr(offsets, block_columns[occupied], (len(real),) * 2, size, *pool.finish(pooled[occupied]))
