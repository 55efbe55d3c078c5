"""The planner in numpy, which needs only a rule's own methods.

It serves rules that the C++ planner does not know and machines without a compiler, and tests compare the two.
"""

import math
from typing import NamedTuple

import numpy as np
import torch

from sparsa.pattern.bitmaps import deduplicate
from sparsa.pattern.pattern import Pattern
from sparsa.pattern.retile import retile
from sparsa.pattern.validate import check_block_count
from sparsa.support.rules.base import Array, bits_below
from sparsa.support.spans import Outline, runs_of
from sparsa.support.tiles import FULL, SPANS, Listing

_WORDS_AT_ONCE = 1 << 16
_NARROWEST_SEARCH = 32  # columns; one word tests that many at once
_FEWEST_SEARCHED = 4096  # tiles; fewer are quicker to bound one by one, as in a decoding step


class TileList(NamedTuple):
    """Tiles in CSR order, on the host. Tile rows are numbered through all entries."""

    tile_rows: Array
    columns: Array
    kinds: Array
    bitmaps: Array  # uint32 (P, height, words)


def count(outline: Outline, entries: int, height: int, width: int) -> int:
    """See `Tiling.tile_count`."""
    planner = _Planner(outline, entries, height, width, None)
    _, first, stop = planner.search()
    return int((stop - first).sum()) * entries // planner.entries


def listing(
    outline: Outline, entries: int, height: int, width: int, explicit: Pattern | None, repeats: bool
) -> Listing:
    """See `Tiling.listing`."""
    planner = _Planner(outline, entries, height, width, explicit)
    candidates = planner.candidates() if explicit is None else planner.reached(explicit)
    tile_rows, columns, kinds, bitmaps = planner.refine(candidates)
    offsets = tile_rows.searchsorted(np.arange(planner.entries * planner.row_count + 1))
    if repeats and planner.entries != entries:
        offsets, columns, kinds = _repeat_entry(offsets, columns, kinds, entries)
    return Listing(
        entries if repeats else planner.entries, offsets.astype(np.int32), columns, kinds, bitmaps.view(np.int32)
    )


class _Planner:
    def __init__(self, outline: Outline, entries: int, height: int, width: int, explicit: Pattern | None) -> None:
        self.outline, self.height, self.width = outline, height, width
        self.row_count = -(-outline.rows // height)
        self.column_count = -(-outline.columns // width)
        self.word_count = -(-width // 32)
        self.runs = runs_of(outline, height, width)
        self.span_entries = 1 if outline.spans is None else len(outline.spans[0])
        blocks_vary = explicit is not None and math.prod(explicit.shape[:-2]) > 1
        self.entries = entries if blocks_vary or self.span_entries > 1 or outline.rest.entries > 1 else 1  # that differ

    def candidates(self) -> TileList:
        tile_rows, first, stop = self._all_runs()
        if (stop - first).sum() > _FEWEST_SEARCHED:
            tile_rows, first, stop = self.search()
        counts = stop - first
        check_block_count(total := int(counts.sum()))
        columns = np.arange(total, dtype=np.int32) + (stop - counts.cumsum()).astype(np.int32).repeat(counts)
        no_bitmaps = np.empty((0, self.height, self.word_count), np.uint32)
        return TileList(tile_rows.repeat(counts), columns, np.full(total, FULL, np.int32), no_bitmaps)

    def _all_runs(self) -> tuple[Array, Array, Array]:
        runs = self.runs
        tile_rows = np.arange(len(runs.first)) if runs.tile_rows is None else runs.tile_rows
        copies = np.arange(self.entries // self.span_entries)
        tile_rows = (copies[:, None] * self.row_count + tile_rows).ravel()
        return tile_rows, np.tile(runs.first, len(copies)), np.tile(runs.stop, len(copies))

    def _covers(self, tile_rows: Array, first: Array, stop: Array) -> tuple[Array, Array]:
        entry, row = np.divmod(tile_rows, self.row_count)
        bottom = np.minimum((row + 1) * self.height, self.outline.rows) - 1
        right = np.minimum(stop * self.width, self.outline.columns) - 1
        return self.outline.rest.covers(entry, row * self.height, bottom, first * self.width, right)

    def search(self) -> tuple[Array, Array, Array]:
        """Narrows the runs to where the rest may keep something, by halving those that it covers in part."""
        tile_rows, first, stop = self._all_runs()
        while True:
            some, every = self._covers(tile_rows, first, stop)
            halve = ~every & (stop - first > max(1, _NARROWEST_SEARCH // self.width))
            pieces = (some & (first < stop)) * (1 + halve)
            middle, second_halves = ((first + stop) // 2)[pieces == 2], pieces.cumsum()[pieces == 2] - 1
            tile_rows, first, stop = tile_rows.repeat(pieces), first.repeat(pieces), stop.repeat(pieces)
            if len(middle) == 0:
                return tile_rows, first, stop
            stop[second_halves - 1] = first[second_halves] = middle

    def reached(self, explicit: Pattern) -> TileList:
        """The explicit tiles that lie in a run."""
        offsets, columns, kinds, bitmaps = (x.cpu().numpy() for x in retile(explicit, self.height, self.width))
        if len(offsets) - 1 != self.entries * self.row_count:
            offsets, columns, kinds = _repeat_entry(offsets, columns, kinds, self.entries)
        tile_rows = np.arange(len(offsets) - 1).repeat(np.diff(offsets))
        run_rows, first, stop = self._all_runs()
        places, origins = tile_rows * self.column_count + columns, run_rows * self.column_count
        kept = (origins + first).searchsorted(places, side="right") > (origins + stop).searchsorted(places, "right")
        return TileList(tile_rows[kept], columns[kept], kinds[kept], bitmaps.view(np.uint32))

    def refine(self, candidates: TileList) -> TileList:
        """Gives each candidate its exact kind, dropping those that turn out empty."""
        tile_rows, columns, kinds, _ = candidates
        span_rows, first = tile_rows % len(self.runs.full_first), columns.astype(np.int64)
        inside = (self.runs.full_first[span_rows] <= first) & (first < self.runs.full_stop[span_rows])
        kept, every = self._covers(tile_rows, first, first + 1)
        kinds = np.where(kinds >= 0, kinds, np.where(inside, FULL, SPANS)).astype(np.int32)
        unsure = np.flatnonzero(kept & (~every | (~inside & (kinds >= 0))))
        ids: dict[bytes, int] = {}
        bitmap_type = np.dtype((np.void, 4 * self.height * self.word_count))
        batch = max(1, _WORDS_AT_ONCE // (self.height * self.word_count))
        for start in range(0, len(unsure), batch):
            which = unsure[start : start + batch]
            words, visible = self._words(candidates, which)
            kept[which] = (words & visible).any(axis=1)
            partial = kept[which] & (~words & visible).any(axis=1)
            kinds[which] = np.where(inside[which], FULL, SPANS)
            contents = words[partial].view(bitmap_type).ravel().tolist()
            kinds[which[partial]] = [len(candidates.bitmaps) + ids.setdefault(bits, len(ids)) for bits in contents]  # type: ignore[arg-type]
        new = np.frombuffer(b"".join(ids), np.uint32).reshape(len(ids), self.height, self.word_count)
        kinds = kinds[kept]
        used, kinds[kinds >= 0] = np.unique(kinds[kinds >= 0], return_inverse=True)
        bitmaps = np.concatenate([candidates.bitmaps, new])[used]
        if len(new) and len(candidates.bitmaps):
            distinct, renamed = deduplicate(torch.from_numpy(bitmaps.view(np.int32)))
            bitmaps, kinds[kinds >= 0] = distinct.numpy().view(np.uint32), renamed.numpy()[kinds[kinds >= 0]]
        return TileList(tile_rows[kept], columns[kept], kinds, bitmaps)

    def _words(self, candidates: TileList, which: Array) -> tuple[Array, Array]:
        """For some tiles, as (tiles, height * words): the bits of rest and bitmap, and those of band and spans."""
        rows, columns, band, spans, rest = self.outline
        # Rows come last, so that numpy's inner loops are long.
        entry, row = np.divmod(candidates.tile_rows[which, None, None], self.row_count)
        i = row * self.height + np.arange(self.height)
        left = candidates.columns[which, None, None].astype(np.int64) * self.width
        j = left + np.arange(0, self.width, 32)[:, None]
        in_shape = bits_below(np.minimum(left + self.width, columns) - j) * (i < rows)
        i = np.minimum(i, rows - 1)
        visible = in_shape if band.lo <= -rows and band.hi >= columns else in_shape & band.words(entry, i, j)
        if spans is not None:
            start, stop = (edge[entry % len(edge), i] for edge in spans)
            visible = visible & bits_below(stop - j) & ~bits_below(start - j)
        words = np.ascontiguousarray((in_shape & rest.words(entry, i, j)).swapaxes(1, 2))
        kinds = candidates.kinds[which]
        words[kinds >= 0] &= candidates.bitmaps[kinds[kinds >= 0]]
        return words.reshape(len(which), -1), visible.swapaxes(1, 2).reshape(len(which), -1)


def _repeat_entry(offsets: Array, columns: Array, kinds: Array, copies: int) -> tuple[Array, Array, Array]:
    check_block_count(len(columns) * copies)
    starts = np.arange(copies)[:, None] * len(columns) + offsets[:-1]
    return np.append(starts, len(columns) * copies), np.tile(columns, copies), np.tile(kinds, copies)
