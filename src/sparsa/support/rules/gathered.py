"""Scattered columns of a rule, side by side. Attention makes this rule for itself, and no `Mask` holds one."""

import functools
from dataclasses import dataclass, replace

import numpy as np

from sparsa.support.rules.base import Array, Rule
from sparsa.support.rules.leaves import Lines

_BITS = np.arange(32, dtype=np.uint32)


@dataclass(eq=False)
class Gathered(Rule):
    """Row or column `firsts[e] + n` of entry `e` is row `indices[e, n]` of `source`, and the others keep nothing.

    `indices` never go down along a row, and a repeat keeps nothing. `source` has one entry, or as many as they have.
    """

    source: Rule
    indices: Array
    firsts: Array
    direction: int  # `Lines.ROWS` or `Lines.COLUMNS`

    @property
    def entries(self) -> int:
        return len(self.indices)

    def transposed(self) -> Rule:
        return replace(self, direction=Lines.ROWS + Lines.COLUMNS - self.direction)

    @functools.cached_property
    def _is_new(self) -> Array:
        return np.diff(self.indices, prepend=-1) > 0

    def _places(self, entry: Array, line: Array) -> tuple[Array, Array]:
        own = entry * (self.entries > 1)
        return own, line - self.firsts[own]

    def words(self, entry: Array, i: Array, j: Array) -> Array:
        if self.direction == Lines.COLUMNS:
            bits = self.transposed().words(entry[..., None], j[..., None] + _BITS, i[..., None]) & 1
            return np.bitwise_or.reduce(bits << _BITS, axis=-1)
        own, place = self._places(entry, i)
        nearest = place.clip(0, self.indices.shape[1] - 1)
        return self.source.words(entry, self.indices[own, nearest], j) * (
            self._is_new[own, nearest] & (place == nearest)
        )

    def covers(self, entry: Array, top: Array, bottom: Array, left: Array, right: Array) -> tuple[Array, Array]:
        if self.direction == Lines.COLUMNS:
            top, bottom, left, right = left, right, top, bottom
        (own, first), (_, last), count = self._places(entry, top), self._places(entry, bottom), self.indices.shape[1]
        ends = (self.indices[own, place.clip(0, count - 1)] for place in (first, last))
        some = self.source.covers(entry, next(ends), next(ends), left, right)[0]
        return some & (first < count) & (last >= 0), np.zeros(len(top), np.bool_)
