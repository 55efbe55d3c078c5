"""Sequences whose offsets are tensors, which the host need not read."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from sparsa.support import transfer
from sparsa.support.rules.base import Array, Rule, Spans, bits_below, clamped_spans

NO_LIMIT = 2**30
FARTHEST = 2**33  # past every index


@dataclass(eq=False)
class Sequences(Rule):
    """Rows and columns of the same sequence, where `lo <= (j - its column stop) - (i - its row stop) <= hi`.

    The offsets are contiguous int32 or int64 `(1 or entries, n + 1)`, and never go down. They may be one object, and
    may pass the shape. What lies outside every sequence keeps nothing.
    """

    row_offsets: Tensor
    column_offsets: Tensor
    lo: int = -NO_LIMIT
    hi: int = NO_LIMIT

    holds_tensors = True

    @property
    def entries(self) -> int:
        return max(self.row_offsets.shape[0], self.column_offsets.shape[0])

    def _with(self, change: Callable[[Tensor], Tensor]) -> "Sequences":
        rows = change(self.row_offsets)
        columns = rows if self.column_offsets is self.row_offsets else change(self.column_offsets)
        return Sequences(rows, columns, self.lo, self.hi)

    def to(self, device: torch.device) -> "Sequences":
        return self if self.row_offsets.device == device else self._with(lambda x: transfer.moved(x, device))

    def select(self, entries: Array) -> Rule:
        if self.entries == 1:
            return self
        (index,) = transfer.uploaded([entries], self.row_offsets.device)
        return self._with(lambda x: x if x.shape[0] == 1 else x.index_select(0, index))

    def transposed(self) -> Rule:
        return Sequences(self.column_offsets, self.row_offsets, -self.hi, -self.lo)

    @functools.cached_property
    def _host(self) -> tuple[Array, Array, Array]:
        """Both offsets with a row for each entry, and those of the rows laid end to end, for one search in all."""
        read = self.to(torch.device("cpu"))
        rows, columns = np.broadcast_arrays(*(
            np.maximum.accumulate(x.numpy().astype(np.int64).clip(-FARTHEST, FARTHEST), axis=1)
            for x in (read.row_offsets, read.column_offsets)
        ))  # fmt: skip
        return rows, columns, (rows + np.arange(len(rows))[:, None] * 4 * FARTHEST).ravel()

    def _span_of(self, entry: Array, i: Array) -> Spans:
        rows, columns, ladder = self._host
        entry, count = entry.astype(np.int64) * (len(rows) > 1), rows.shape[1]
        passed = ladder.searchsorted(i + entry * 4 * FARTHEST, side="right") - entry * count
        following = np.minimum(passed, count - 1)
        start, stop = columns[entry, np.maximum(passed - 1, 0)], columns[entry, following]
        diagonal = i + stop - rows[entry, following]
        if self.lo > -NO_LIMIT:
            start = np.clip(diagonal + self.lo, start, stop)
        if self.hi < NO_LIMIT:
            stop = np.clip(diagonal + (self.hi + 1), start, stop)
        return start, stop

    def spans(self, rows: int, columns: int) -> Spans:
        return clamped_spans(*self._span_of(np.arange(self.entries)[:, None], np.arange(rows)), rows, columns)

    def words(self, entry: Array, i: Array, j: Array) -> Array:
        start, stop = self._span_of(entry, i)
        return bits_below(stop - j) & ~bits_below(start - j)

    def covers(self, entry: Array, top: Array, bottom: Array, left: Array, right: Array) -> tuple[Array, Array]:
        (top_start, top_stop), (bottom_start, bottom_stop) = self._span_of(entry, top), self._span_of(entry, bottom)
        return (top_start <= right) & (left < bottom_stop), (bottom_start <= left) & (right < top_stop)
