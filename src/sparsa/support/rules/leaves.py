"""The rules that masks are composed of."""

import functools
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from sparsa.support.rules.base import Array, Rule, Spans, bits_below, clamped_spans


def _entry_rows(table: Array, entry: Array) -> Array:
    return entry if len(table) > 1 else np.zeros_like(entry)


@dataclass(eq=False)
class Band(Rule):
    """`lo <= j - i <= hi` and `(j - i - lo) % step == 0`. Both ends lie on the step's grid; `lo > hi` is empty."""

    lo: int
    hi: int
    step: int = 1

    def within(self, lo: int, hi: int) -> "Band":
        """The part of the band between two diagonals."""
        lo, hi = max(lo, self.lo), min(hi, self.hi)
        lo += (self.lo - lo) % self.step
        hi -= (hi - self.lo) % self.step
        return Band(lo, hi, self.step if lo < hi else 1) if lo <= hi else Band(0, -1)

    def transposed(self) -> Rule:
        return Band(-self.hi, -self.lo, self.step)

    def spans(self, rows: int, columns: int) -> Spans | None:
        if self.step > 1:
            return None
        i = np.arange(rows)
        return clamped_spans(i + self.lo, i + (self.hi + 1), rows, columns)

    def words(self, entry: Array, i: Array, j: Array) -> Array:
        first = (i + self.lo) - j
        words = bits_below(first + (self.hi - self.lo + 1)) & ~bits_below(first)
        if self.step > 1:
            comb = sum(1 << t for t in range(0, 32, self.step))
            words &= (comb << np.minimum(first % self.step, 32)).astype(np.uint32)
        return words

    def covers(self, entry: Array, top: Array, bottom: Array, left: Array, right: Array) -> tuple[Array, Array]:
        lowest, highest = left - bottom, right - top
        first = np.maximum(lowest, self.lo)
        every = (lowest >= self.lo) & (highest <= self.hi)
        if self.step > 1:
            first += (self.lo - first) % self.step
            every[:] = False
        return first <= np.minimum(highest, self.hi), every


@dataclass(eq=False)
class Documents(Rule):
    """Rows and columns of the same document. `side` keeps all of it, or one side of the diagonal through its end."""

    BOTH: ClassVar[int] = 0
    BELOW: ClassVar[int] = 1
    ABOVE: ClassVar[int] = -1

    row_offsets: Array
    column_offsets: Array
    side: int

    def transposed(self) -> Rule:
        return Documents(self.column_offsets, self.row_offsets, -self.side)

    def spans(self, rows: int, columns: int) -> Spans:
        lengths = self.row_offsets[1:] - self.row_offsets[:-1]
        offsets = self.column_offsets.astype(np.int32)
        if self.side != self.BOTH and not np.array_equal(self.row_offsets, offsets):
            return clamped_spans(*self._span_of(np.arange(rows)), rows, columns)
        # Self-attention over a new packing comes at every training step, so it gets the fewest passes.
        start = np.arange(rows, dtype=np.int32) if self.side == self.ABOVE else offsets[:-1].repeat(lengths)
        stop = np.arange(1, rows + 1, dtype=np.int32) if self.side == self.BELOW else offsets[1:].repeat(lengths)
        return start[None], stop[None]

    def _span_of(self, i: Array) -> Spans:
        following = self.row_offsets.searchsorted(i, side="right")
        start, stop = self.column_offsets[following - 1], self.column_offsets[following]
        diagonal = i + stop - self.row_offsets[following]
        if self.side == self.BELOW:
            stop = np.maximum(diagonal + 1, start)
        elif self.side == self.ABOVE:
            start = np.maximum(diagonal, start)
        return start, stop

    def words(self, entry: Array, i: Array, j: Array) -> Array:
        start, stop = self._span_of(i)
        return bits_below(stop - j) & ~bits_below(start - j)

    def covers(self, entry: Array, top: Array, bottom: Array, left: Array, right: Array) -> tuple[Array, Array]:
        (top_start, top_stop), (bottom_start, bottom_stop) = self._span_of(top), self._span_of(bottom)
        return (top_start <= right) & (left < bottom_stop), (bottom_start <= left) & (right < top_stop)


@dataclass(eq=False)
class Box(Rule):
    """One rectangle per entry. `bounds` is `(entries, 4)`: row start, row stop, column start, column stop."""

    bounds: Array

    @property
    def entries(self) -> int:
        return len(self.bounds)

    def select(self, entries: Array) -> Rule:
        return self if self.entries == 1 else Box(self.bounds[entries])

    def transposed(self) -> Rule:
        return Box(self.bounds[:, [2, 3, 0, 1]])

    def _bounds_of(self, entry: Array) -> Array:
        return self.bounds.T[:, _entry_rows(self.bounds, entry)]

    def _span_of(self, entry: Array, i: Array) -> Spans:
        row_start, row_stop, start, stop = self._bounds_of(entry)
        return start, np.where((row_start <= i) & (i < row_stop), stop, start)

    def spans(self, rows: int, columns: int) -> Spans:
        return clamped_spans(*self._span_of(np.arange(self.entries)[:, None], np.arange(rows)), rows, columns)

    def words(self, entry: Array, i: Array, j: Array) -> Array:
        start, stop = self._span_of(entry, i)
        return bits_below(stop - j) & ~bits_below(start - j)

    def covers(self, entry: Array, top: Array, bottom: Array, left: Array, right: Array) -> tuple[Array, Array]:
        row_start, row_stop, start, stop = self._bounds_of(entry)
        some = (row_start <= bottom) & (top < row_stop) & (start <= right) & (left < stop)
        return some, (row_start <= top) & (bottom < row_stop) & (start <= left) & (right < stop)


class BitRows:
    """A bool table `(rows, positions)` that reads 32 positions, or counts a range, at once. Outside it is False."""

    def __init__(self, table: Array) -> None:
        self._table = np.pad(table, ((0, 0), (32, 64 + -table.shape[1] % 32)))
        self._last = self._table.shape[1] - 64

    @functools.cached_property
    def _word_pairs(self) -> Array:
        words = np.packbits(self._table, axis=1, bitorder="little").view("<u4").astype(np.uint64)
        return words[:, :-1] | (words[:, 1:] << np.uint64(32))

    @functools.cached_property
    def _totals(self) -> Array:
        return self._table.cumsum(axis=1, dtype=np.int32)

    def words(self, row: Array, position: Array) -> Array:
        """The bits from `position` on."""
        position = np.clip(position + 32, 0, self._last)
        return (self._word_pairs[row, position >> 5] >> (position & 31).astype(np.uint64)).astype(np.uint32)

    def count(self, row: Array, first: Array, last: Array) -> Array:
        """The number of bits in an inclusive range."""
        before, through = np.clip(first + 31, 0, self._last), np.clip(last + 32, 0, self._last)
        return self._totals[row, through] - self._totals[row, before]


@dataclass(eq=False)
class Lines(Rule):
    """Whole rows, columns or diagonals (`j - i`). `indices` is `(entries, count)`, in any order, with count > 0."""

    ROWS: ClassVar[int] = 0
    COLUMNS: ClassVar[int] = 1
    DIAGONALS: ClassVar[int] = 2

    indices: Array
    direction: int

    @property
    def entries(self) -> int:
        return len(self.indices)

    @functools.cached_property
    def _origin(self) -> int:
        return int(self.indices.min())

    @functools.cached_property
    def _table(self) -> BitRows:
        table = np.zeros((self.entries, int(self.indices.max()) - self._origin + 1), np.bool_)
        np.put_along_axis(table, self.indices - self._origin, True, axis=1)
        return BitRows(table)

    def select(self, entries: Array) -> Rule:
        return self if self.entries == 1 else Lines(self.indices[entries], self.direction)

    def transposed(self) -> Rule:
        if self.direction == self.DIAGONALS:
            return Lines(-self.indices, self.direction)
        return Lines(self.indices, self.COLUMNS if self.direction == self.ROWS else self.ROWS)

    def spans(self, rows: int, columns: int) -> Spans | None:
        entry, i = np.arange(self.entries)[:, None], np.arange(rows)
        if self.direction == self.ROWS:
            kept = self._table.words(entry, i - self._origin) & 1
            return clamped_spans(0, kept * columns, rows, columns)
        if (np.diff(np.sort(self.indices)) > 1).any():
            return None
        shift = i if self.direction == self.DIAGONALS else 0
        first, last = self.indices.min(axis=1, keepdims=True), self.indices.max(axis=1, keepdims=True)
        return clamped_spans(first + shift, last + 1 + shift, rows, columns)

    def words(self, entry: Array, i: Array, j: Array) -> Array:
        entry = _entry_rows(self.indices, entry)
        if self.direction == self.ROWS:
            return bits_below((self._table.words(entry, i - self._origin) & 1).astype(np.int64) * 32)
        return self._table.words(entry, (j if self.direction == self.COLUMNS else j - i) - self._origin)

    def covers(self, entry: Array, top: Array, bottom: Array, left: Array, right: Array) -> tuple[Array, Array]:
        first, last = ((top, bottom), (left, right), (left - bottom, right - top))[self.direction]
        count = self._table.count(_entry_rows(self.indices, entry), first - self._origin, last - self._origin)
        return count > 0, count > last - first
