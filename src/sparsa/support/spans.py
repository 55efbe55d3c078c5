"""The part of a mask that kernels test with comparisons alone: a band, and one interval of columns per row."""

from typing import NamedTuple

import numpy as np

from sparsa.support.rules import Band, Rule, all_of, factors
from sparsa.support.rules.base import Array, Spans
from sparsa.support.rules.logic import common_spans


class Outline(NamedTuple):
    """A rule split into `band & spans & rest`, where `rest` is whatever needs bitmaps."""

    rows: int
    columns: int
    band: Band
    spans: Spans | None
    rest: Rule


class Runs(NamedTuple):
    """The tiles that an outline's band and spans reach. Tile rows are numbered through all of the spans' entries."""

    tile_rows: Array | None  # the tile row of each run, ascending; None when each tile row has exactly one
    first: Array  # per run, in tiles
    stop: Array
    full_first: Array  # per tile row: the tiles that lie wholly inside
    full_stop: Array


def outline_of(rule: Rule, rows: int, columns: int) -> Outline:
    """Splits a rule, leaving as little as possible to bitmaps."""
    band, spans, rest = Band(-rows, columns), None, list[Rule]()
    for factor in factors(rule):
        if isinstance(factor, Band):
            band = band.within(factor.lo, factor.hi)
            if factor.step > 1:
                rest.append(factor)
        elif (more := factor.spans(rows, columns)) is None:
            rest.append(factor)
        else:
            spans = more if spans is None else common_spans(spans, more)
    return Outline(rows, columns, band, spans, all_of(rest))


def banded_spans(outline: Outline) -> Spans:
    rows, columns, band, spans, _ = outline
    if spans is not None and band.lo <= -rows and band.hi >= columns:
        return spans
    band_spans = band.spans(rows, columns)
    assert band_spans is not None
    return band_spans if spans is None else common_spans(spans, band_spans)


def runs_of(outline: Outline, height: int, width: int) -> Runs:
    """Exactly the tiles that hold an entry of the band and the spans."""
    rows, columns, band, spans, _ = outline
    top = np.arange(0, rows, height)
    bottom = np.minimum(top + (height - 1), rows - 1)
    if spans is None:
        edges = np.stack([top + band.lo, top + (band.hi + 1), bottom + band.lo, bottom + (band.hi + 1)])
        top_start, top_stop, bottom_start, bottom_stop = edges.clip(0, columns if band.lo <= band.hi else 0)
        return _staircase_runs(top_start, top_stop, bottom_start, bottom_stop, width)
    start, stop = spans = banded_spans(outline)
    steps_right = (start[:, 1:] >= start[:, :-1]).all() and (stop[:, 1:] >= stop[:, :-1]).all()
    if steps_right and (start[:, 1:] <= stop[:, :-1]).all():
        corners = (edge.take(row, axis=1).ravel().astype(np.int64) for row in (top, bottom) for edge in spans)
        top_start, top_stop, bottom_start, bottom_stop = corners
        return _staircase_runs(top_start, top_stop, bottom_start, bottom_stop, width)
    return _merged_runs(start.astype(np.int64), stop.astype(np.int64), top, height, width, columns)


def _staircase_runs(top_start: Array, top_stop: Array, bottom_start: Array, bottom_stop: Array, width: int) -> Runs:
    """Intervals that move right and leave no gap are summed up by each tile row's first and last."""
    first = top_start // width
    stop = np.where(bottom_stop > top_start, (bottom_stop + (width - 1)) // width, first)
    return Runs(None, first, stop, (bottom_start + (width - 1)) // width, top_stop // width)


def _merged_runs(start: Array, stop: Array, top: Array, height: int, width: int, columns: int) -> Runs:
    full_first = -(-np.maximum.reduceat(start, top, axis=1).ravel() // width)
    full_stop = np.minimum.reduceat(stop, top, axis=1).ravel() // width
    # Laying the tile rows end to end, a gap apart, merges the intervals of all of them in one sweep.
    stride = -(-columns // width) + 1
    origin = (np.arange(len(start))[:, None] * len(top) + np.arange(start.shape[1]) // height) * stride
    filled = start < stop
    first, last = (origin + start // width)[filled], (origin - (-stop // width))[filled]
    order = first.argsort(kind="stable")
    first, reach = first[order], np.maximum.accumulate(last[order])
    opens = np.ones(len(first), np.bool_)
    opens[1:] = first[1:] > reach[:-1]
    first, reach = first[opens], reach[np.roll(opens, -1)]
    return Runs(first // stride, first % stride, reach % stride, full_first, full_stop)
