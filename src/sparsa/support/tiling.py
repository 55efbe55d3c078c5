"""Cuts rules, and their intersections with explicit patterns, into tiles. Work follows the tiles kept, not M x N."""

from typing import Any, NamedTuple

import numpy as np
import torch

from sparsa.pattern.pattern import Pattern
from sparsa.support.planner import compiled, reference
from sparsa.support.spans import Outline
from sparsa.support.tiles import Listing, Tiles


class Tiling(NamedTuple):
    """One outline under one tile shape, whose sides are powers of two up to 128, for `entries` leading entries."""

    outline: Outline
    entries: int
    height: int
    width: int

    def _planner(self) -> Any:
        return compiled if compiled.serves(self.outline.rest) else reference

    def _is_empty(self) -> bool:
        return self.entries * self.outline.rows * self.outline.columns == 0

    def tile_count(self) -> int:
        """The number of tiles: exact for a band and spans, else an upper bound."""
        return 0 if self._is_empty() else self._planner().count(*self)

    def listing(self, explicit: Pattern | None = None, repeats: bool = False) -> Listing:
        """The tiles of `outline & explicit`. Without `repeats`, one entry stands for all if they do not differ."""
        if not self._is_empty():
            return self._planner().listing(*self, explicit, repeats)
        tile_rows, bitmap = self.entries * -(-self.outline.rows // self.height), (self.height, -(-self.width // 32))
        return Listing(self.entries, *(np.zeros(shape, np.int32) for shape in (tile_rows + 1, 0, 0, (0, *bitmap))))

    def tiles(self, explicit: Pattern | None = None) -> Tiles:
        """The same for a kernel, on the host."""
        offsets, columns, kinds, bitmaps = map(torch.from_numpy, self.listing(explicit, repeats=True)[1:])
        band, spans = self.outline.band, self.outline.spans
        pairs = None if spans is None else torch.from_numpy(compiled.interleaved(spans))
        return Tiles(self.height, self.width, offsets, columns, kinds, bitmaps, (band.lo, band.hi), pairs)
