"""A pattern as a rule, for complements and unions that would have too many blocks to list."""

import functools
from dataclasses import dataclass

import numpy as np
import torch

from sparsa.pattern.pattern import Pattern
from sparsa.support.rules.base import Array, Rule

SMALLEST_BLOCK = 32  # A word then meets two blocks at most.


@dataclass(eq=False)
class Blocks(Rule):
    """The entries of a `(1 or entries, M, N)` pattern on the host, whose blocks are `SMALLEST_BLOCK` or larger."""

    pattern: Pattern

    def __post_init__(self) -> None:
        self._levels: dict[int, tuple[Array, Array]] = {}

    @property
    def entries(self) -> int:
        return self.pattern.shape[0]

    def select(self, entries: Array) -> Rule:
        return self if self.entries == 1 else Blocks(self.pattern._select(torch.tensor(entries), entries.shape)[0])

    def transposed(self) -> Rule:
        return Blocks(self.pattern.mT)

    def _key(self, entry: Array, row: Array, column: Array) -> Array:
        rows, columns = self.pattern._grid
        return (entry * np.int64(rows * (self.entries > 1)) + row) * columns + column

    @functools.cached_property
    def _table(self) -> tuple[Array, Array, Array]:
        """Each block's key and bitmap, then a spare's. The last two bitmaps are an empty one and a full one."""
        keys, ids, bitmaps = (x.numpy() for x in (self.pattern._keys(), self.pattern._ids(), self.pattern._bitmaps))
        empty = np.zeros((1, *bitmaps.shape[1:]), np.uint32)
        return np.append(keys, 2**62), np.append(ids, -2), np.concatenate([bitmaps.view(np.uint32), empty, ~empty])

    def _aligned_words(self, entry: Array, i: Array, j: Array) -> Array:
        (keys, ids, bitmaps), size = self._table, self.pattern.block_size
        wanted = self._key(entry, i // size, j // size)
        at = keys.searchsorted(wanted)
        return bitmaps[np.where(keys[at] == wanted, ids[at], -2), i % size, j % size // 32]

    def words(self, entry: Array, i: Array, j: Array) -> Array:
        low, shift = self._aligned_words(entry, i, j), (j % 32).astype(np.uint64)
        if not shift.any():
            return low
        high = self._aligned_words(entry, i, j + 32).astype(np.uint64)
        return ((high << np.uint64(32) | low) >> shift).astype(np.uint32)

    def _level(self, level: int) -> tuple[Array, Array]:
        """With every `2**level` block rows taken as one: the sorted keys, and how many full blocks precede each."""
        if level not in self._levels:
            entry, row, column = (x.numpy() for x in self.pattern._coordinates())
            keys = self._key(entry, row >> level, column)
            order = keys.argsort(kind="stable")
            self._levels[level] = keys[order], np.append(0, (self.pattern._ids().numpy()[order] < 0).cumsum())
        return self._levels[level]

    def covers(self, entry: Array, top: Array, bottom: Array, left: Array, right: Array) -> tuple[Array, Array]:
        top, bottom, left, right = (x.astype(np.int64) // self.pattern.block_size for x in (top, bottom, left, right))
        levels, some, every = np.frexp(top ^ bottom)[1], np.zeros(len(top), np.bool_), np.zeros(len(top), np.bool_)
        for level in np.unique(levels).tolist():
            at, (keys, full) = levels == level, self._level(level)
            row = top[at] >> level
            first, stop = (keys.searchsorted(self._key(entry[at], row, x)) for x in (left[at], right[at] + 1))
            height = np.minimum(1 << level, self.pattern._grid[0] - (row << level))
            some[at], every[at] = first < stop, full[stop] - full[first] == height * (right[at] + 1 - left[at])
        return some, every
