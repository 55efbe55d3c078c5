"""What a mask asks of each block of queries: its work, and the blocks of keys that it reads."""

from typing import Protocol

import numpy as np
import torch

from sparsa.pattern import Pattern
from sparsa.pattern.algebra import entries_per_block
from sparsa.support.rules import factors
from sparsa.support.rules.base import Array, Spans
from sparsa.support.spans import banded_spans
from sparsa.support.support import Support


class Survey(Protocol):
    work: Array  # The entries kept in each block row, over all leading entries.

    def keys_read(self, owners: Array, world_size: int) -> Array:
        """Bool `(ranks, blocks)`, given the rank of each block of queries."""


class _Intervals:
    """For masks with one interval of keys in each row, however many blocks those cover."""

    def __init__(self, spans: Spans, entries: int, size: int) -> None:
        (self._start, self._stop), self._size = (edge.astype(np.int64) for edge in spans), size
        per_row = (self._stop - self._start).sum(0) * (entries // len(self._start))
        self.work = np.add.reduceat(per_row, np.arange(0, len(per_row), size))

    def keys_read(self, owners: Array, world_size: int) -> Array:
        width, filled = len(owners) + 1, self._start < self._stop
        origin = owners[np.arange(filled.shape[1]) // self._size] * width
        opened, closed = (
            np.bincount((origin + edge)[filled], minlength=world_size * width)
            for edge in (self._start // self._size, -(-self._stop // self._size))
        )
        return (opened - closed).reshape(world_size, width).cumsum(1)[:, :-1] > 0


class _Blocks:
    def __init__(self, pattern: Pattern) -> None:
        _, self._rows, self._columns = (x.numpy() for x in pattern._coordinates())
        totals = torch.zeros(pattern._grid[0], dtype=torch.int64, device="cpu")
        self.work = totals.index_add_(0, torch.from_numpy(self._rows), entries_per_block(pattern)).numpy()

    def keys_read(self, owners: Array, world_size: int) -> Array:
        read = np.zeros((world_size, len(owners)), np.bool_)
        read[owners[self._rows], self._columns] = True
        return read


def survey(support: Support, size: int) -> Survey:
    outline = support._outline()
    if support.explicit is None and not factors(outline.rest):
        return _Intervals(banded_spans(outline), support.entries, size)
    return _Blocks(support.pattern(size).to("cpu"))
