"""Counts the entries that a rule keeps. Work follows the edges of what is kept, not its area."""

import functools

import numpy as np

from sparsa.pattern.validate import ceil_div
from sparsa.support.rules import Band, Rule, factors
from sparsa.support.rules.base import Array, Spans, bits_below
from sparsa.support.rules.logic import Not

_SQUARES_AT_ONCE = 1 << 12


def cell_edges(length: int, side: int) -> Array:
    return np.append(np.arange(0, length, side), length)


def cell_counts(rule: Rule, rows: int, columns: int, side: int) -> Array:
    """How many entries each square cell keeps, added up over `rule.entries`. `side` is a power of two."""
    row_edges, column_edges = cell_edges(rows, side), cell_edges(columns, side)
    if isinstance(rule, Not):
        areas = np.outer(np.diff(row_edges), np.diff(column_edges))
        return areas * rule.entries - cell_counts(rule.parts[0], rows, columns, side)
    if isinstance(rule, Band) or not factors(rule):
        band = rule.within(-rows, columns) if isinstance(rule, Band) else Band(-rows, columns)
        return np.diff(np.diff(_band_corners(band, row_edges[:, None], column_edges), axis=0))
    if (spans := rule.spans(rows, columns)) is not None:
        return _span_counts(spans, side, column_edges) * (rule.entries // len(spans[0]))
    return _searched_counts(rule, rows, columns, side)


def _band_corners(band: Band, rows: Array, columns: Array) -> Array:
    """Sums whose differences along both axes are the band's entries in each cell."""
    reach = columns - rows - band.lo
    count = np.clip(reach // band.step + 1, 0, max(0, (band.hi - band.lo) // band.step + 1))
    return count * (count - 1) // 2 * band.step - count * reach


def _span_counts(spans: Spans, side: int, column_edges: Array) -> Array:
    if len(column_edges) == 2:
        widths = (spans[1] - spans[0]).sum(axis=0, dtype=np.int64)
        return np.add.reduceat(widths, np.arange(0, len(widths), side))[:, None]
    strips = ([edge[:, top : top + side, None] for edge in spans] for top in range(0, spans[0].shape[1], side))
    return np.array([np.diff(column_edges.clip(start, stop).sum(axis=(0, 1))) for start, stop in strips])


def _searched_counts(rule: Rule, rows: int, columns: int, side: int) -> Array:
    """Quarters the squares that the rule's bounds leave open, down to single words."""
    counts = np.zeros((ceil_div(rows, side), ceil_div(columns, side)), np.int64)
    pending = [(side, _squares(rule, rows, columns, side))]
    while pending:
        size, squares = pending.pop()
        if squares.shape[1] > _SQUARES_AT_ONCE:
            pending += [(size, half) for half in np.array_split(squares, 2, axis=1)]
            continue
        some, kept = _bounds(rule, rows, columns, size, squares)
        undecided = some & (kept == 0)
        if undecided.any() and size > 32:
            steps = np.array([[0, 0, 0, 0], [0, 0, 1, 1], [0, 1, 0, 1]]) * (size // 2)
            quarters = (squares[:, undecided, None] + steps[:, None]).reshape(3, -1)
            pending.append((size // 2, quarters[:, (quarters[1] < rows) & (quarters[2] < columns)]))
        elif undecided.any():
            entry, top, left = squares[:, undecided, None]
            i = top + np.arange(size)
            inside = bits_below(np.minimum(size, columns - left)) * (i < rows)
            words = rule.words(entry, np.minimum(i, rows - 1), left) & inside
            kept[undecided] = _bit_counts()[np.ascontiguousarray(words).view(np.uint16)].sum(axis=1, dtype=np.int64)
        np.add.at(counts, (squares[1] // side, squares[2] // side), kept)
    return counts


def surely_kept(rule: Rule, rows: int, columns: int) -> int:
    """A quick lower bound on the count, added up over `rule.entries`."""
    side = 128 << (max(rows, columns) * rule.entries // 2**15).bit_length()
    return int(_bounds(rule, rows, columns, side, _squares(rule, rows, columns, side))[1].sum(dtype=np.float64))


def _squares(rule: Rule, rows: int, columns: int, side: int) -> Array:
    """The entry, first row and first column of each."""
    return np.mgrid[: rule.entries, :rows:side, :columns:side].reshape(3, -1)


def _bounds(rule: Rule, rows: int, columns: int, size: int, squares: Array) -> tuple[Array, Array]:
    """Whether each square may keep something, and its area if it surely keeps all."""
    entry, top, left = squares
    bottom, right = np.minimum(top + size, rows), np.minimum(left + size, columns)
    some, every = rule.covers(entry, top, bottom - 1, left, right - 1)
    return some, every * (bottom - top) * (right - left)


@functools.cache
def _bit_counts() -> Array:
    return np.unpackbits(np.arange(1 << 16, dtype=np.uint16).view(np.uint8)).reshape(-1, 16).sum(axis=1, dtype=np.uint8)
