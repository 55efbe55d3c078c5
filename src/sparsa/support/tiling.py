"""Cuts rules, and their intersections with explicit patterns, into tiles. Work follows the tiles kept, not M x N."""

from typing import NamedTuple

import numpy as np
import torch

from sparsa.pattern.bitmaps import deduplicate
from sparsa.pattern.retile import Cover
from sparsa.pattern.validate import check_block_count
from sparsa.support.rules import Rule, factors
from sparsa.support.rules.base import Array, bits_below
from sparsa.support.spans import Outline, runs_of
from sparsa.support.tiles import FULL, SPANS, Tiles

_WORDS_AT_ONCE = 1 << 16
_NARROWEST_SEARCH = 32  # columns; one word tests that many at once


class TileList(NamedTuple):
    """Tiles in CSR order, on the host. Tile rows are numbered through all entries."""

    tile_rows: Array
    columns: Array
    kinds: Array
    bitmaps: Array  # uint32 (P, height, words)


class Tiling:
    """One outline under one tile shape, for `entries` leading entries."""

    def __init__(self, outline: Outline, entries: int, height: int, width: int) -> None:
        self.outline, self.entries, self.height, self.width = outline, entries, height, width
        self.row_count = -(-outline.rows // height)
        self.column_count = -(-outline.columns // width)
        self.word_count = -(-width // 32)
        self.runs = runs_of(outline, height, width)

    def count(self) -> int:
        """The number of tiles: exact for a band and spans, else an upper bound."""
        if not factors(self.outline.rest):
            return int((self.runs.stop - self.runs.first).sum()) * self.entries // self._span_entries()
        _, first, stop = self._search(self._distinct_entries())
        return int((stop - first).sum()) * self.entries // self._distinct_entries()

    def tiles(self, explicit: Cover | None = None) -> Tiles:
        """The outline's tiles, on the host; with `explicit`, those of its intersection with the outline."""
        entries, (offsets, columns, kinds, bitmaps) = self.distinct_tiles(explicit)
        if entries != self.entries:
            offsets, columns, kinds = _repeat_entry(offsets, columns, kinds, self.entries)
        band, spans = self.outline.band, self.outline.spans
        return Tiles(
            self.height,
            self.width,
            torch.from_numpy(offsets.astype(np.int32)),
            torch.from_numpy(columns),
            torch.from_numpy(kinds),
            torch.from_numpy(bitmaps),
            (band.lo, band.hi),
            None if spans is None else torch.from_numpy(_interleave(*spans)),
        )

    def distinct_tiles(self, explicit: Cover | None = None) -> tuple[int, tuple[Array, Array, Array, Array]]:
        """How many entries differ (one, or all), and their row offsets, columns, kinds and int32 bitmaps."""
        if explicit is None and not factors(self.outline.rest):
            return self._span_entries(), (*self._plain_tiles(), self._no_bitmaps().view(np.int32))
        entries = self._distinct_entries(explicit)
        candidates = self._candidates(entries) if explicit is None else self._reached(explicit, entries)
        tile_rows, columns, kinds, bitmaps = self._refine(candidates)
        offsets = tile_rows.searchsorted(np.arange(entries * self.row_count + 1))
        return entries, (offsets, columns, kinds, bitmaps.view(np.int32))

    def _candidates(self, entries: int) -> TileList:
        tile_rows, first, stop = self._search(entries)
        counts = stop - first
        columns = _ranges(stop, counts, counts.cumsum())
        kinds = np.full(len(columns), FULL, np.int32)
        return TileList(tile_rows.repeat(counts), columns, kinds, self._no_bitmaps())

    def _span_entries(self) -> int:
        return 1 if self.outline.spans is None else len(self.outline.spans[0])

    def _distinct_entries(self, explicit: Cover | None = None) -> int:
        explicit_rows = 0 if explicit is None else len(explicit.row_offsets) - 1
        varies = self._span_entries() > 1 or self.outline.rest.entries > 1 or explicit_rows > self.row_count
        return self.entries if varies else 1

    def _no_bitmaps(self) -> Array:
        return np.empty((0, self.height, self.word_count), np.uint32)

    def _plain_tiles(self) -> tuple[Array, Array, Array]:
        tile_rows, first, stop, full_first, full_stop = self.runs
        counts = stop - first
        offsets = np.zeros(len(counts) + 1, np.int64)
        counts.cumsum(out=offsets[1:])
        columns = _ranges(stop, counts, offsets[1:])
        if tile_rows is not None:
            offsets = offsets[tile_rows.searchsorted(np.arange(len(full_first) + 1))]
            counts = offsets[1:] - offsets[:-1]
        full = columns >= full_first.astype(np.int32).repeat(counts)
        full &= columns < full_stop.astype(np.int32).repeat(counts)
        return offsets, columns, np.add(full, SPANS, dtype=np.int32)  # FULL is SPANS + 1

    def _runs_for(self, entries: int) -> tuple[Array, Array, Array]:
        runs = self.runs
        tile_rows = np.arange(len(runs.first)) if runs.tile_rows is None else runs.tile_rows
        copies = np.arange(entries // self._span_entries())
        tile_rows = (copies[:, None] * self.row_count + tile_rows).ravel()
        return tile_rows, np.tile(runs.first, len(copies)), np.tile(runs.stop, len(copies))

    def _covers(self, rule: Rule, tile_rows: Array, first: Array, stop: Array) -> tuple[Array, Array]:
        entry, row = np.divmod(tile_rows, self.row_count)
        bottom = np.minimum((row + 1) * self.height, self.outline.rows) - 1
        right = np.minimum(stop * self.width, self.outline.columns) - 1
        return rule.covers(entry, row * self.height, bottom, first * self.width, right)

    def _search(self, entries: int) -> tuple[Array, Array, Array]:
        """Narrows the runs to where the rest may keep something, by halving those that it covers in part."""
        tile_rows, first, stop = self._runs_for(entries)
        while True:
            some, every = self._covers(self.outline.rest, tile_rows, first, stop)
            halve = ~every & (stop - first > max(1, _NARROWEST_SEARCH // self.width))
            pieces = (some & (first < stop)) * (1 + halve)
            middle, second_halves = ((first + stop) // 2)[pieces == 2], pieces.cumsum()[pieces == 2] - 1
            tile_rows, first, stop = tile_rows.repeat(pieces), first.repeat(pieces), stop.repeat(pieces)
            if len(middle) == 0:
                return tile_rows, first, stop
            stop[second_halves - 1] = first[second_halves] = middle

    def _reached(self, explicit: Cover, entries: int) -> TileList:
        """The explicit tiles that lie in a run."""
        offsets, columns, kinds, bitmaps = (tensor.cpu().numpy() for tensor in explicit)
        columns, kinds = columns[: offsets[-1]], kinds[: offsets[-1]]
        if len(offsets) - 1 != entries * self.row_count:
            offsets, columns, kinds = _repeat_entry(offsets, columns, kinds, entries)
        tile_rows = np.arange(len(offsets) - 1).repeat(np.diff(offsets))
        run_rows, first, stop = self._runs_for(entries)
        places, origins = tile_rows * self.column_count + columns, run_rows * self.column_count
        kept = (origins + first).searchsorted(places, side="right") > (origins + stop).searchsorted(places, "right")
        return TileList(tile_rows[kept], columns[kept], kinds[kept], bitmaps.view(np.uint32))

    def _refine(self, candidates: TileList) -> TileList:
        """Gives each candidate its exact kind, dropping those that turn out empty."""
        tile_rows, columns, kinds, _ = candidates
        span_rows, first = tile_rows % len(self.runs.full_first), columns.astype(np.int64)
        inside = (self.runs.full_first[span_rows] <= first) & (first < self.runs.full_stop[span_rows])
        kept, every = self._covers(self.outline.rest, tile_rows, first, first + 1)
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


def _ranges(stops: Array, counts: Array, ends: Array) -> Array:
    """The ranges of `counts` numbers below `stops`, joined. `ends` is the running total of the counts."""
    total = int(ends[-1]) if len(ends) else 0
    check_block_count(total)
    numbers = np.arange(total, dtype=np.int32)
    numbers += (stops - ends).astype(np.int32).repeat(counts)
    return numbers


def _repeat_entry(offsets: Array, columns: Array, kinds: Array, copies: int) -> tuple[Array, Array, Array]:
    check_block_count(len(columns) * copies)
    starts = np.arange(copies)[:, None] * len(columns) + offsets[:-1]
    return np.append(starts, len(columns) * copies), np.tile(columns, copies), np.tile(kinds, copies)


def _interleave(start: Array, stop: Array) -> Array:
    pairs = np.empty((*start.shape, 2), np.int32)
    pairs[..., 0], pairs[..., 1] = start, stop
    return pairs
