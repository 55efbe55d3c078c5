"""One axis of tokens that form a grid."""

from dataclasses import dataclass

import numpy as np

from sparsa.support.rules.base import Array, Rule, Spans, bits_below, clamped_spans


@dataclass(eq=False)
class Axis(Rule):
    """`starts[a] <= b < stops[a]`, where `a` and `b` are the coordinates `index // stride % size` of `i` and `j`.

    `starts` and `stops` have `size` elements and never go down. In a row, the columns kept repeat with the period.
    """

    stride: int
    starts: Array
    stops: Array

    @property
    def _period(self) -> int:
        return self.stride * len(self.starts)

    def _interval_of(self, i: Array) -> Spans:
        coordinate = i // self.stride % len(self.starts)
        return self.starts[coordinate] * self.stride, self.stops[coordinate] * self.stride

    def transposed(self) -> Rule:
        coordinates = np.arange(len(self.starts))
        return Axis(self.stride, *(edge.searchsorted(coordinates, side="right") for edge in (self.stops, self.starts)))

    def spans(self, rows: int, columns: int) -> Spans | None:
        return clamped_spans(*self._interval_of(np.arange(rows)), rows, columns) if self._period >= columns else None

    def words(self, entry: Array, i: Array, j: Array) -> Array:
        start, stop = (edge - j % self._period for edge in self._interval_of(i))
        words = bits_below(stop) & ~bits_below(start)
        for shift in range(self._period, self._period + 31, self._period):
            words |= bits_below(stop + shift) & ~bits_below(start + shift)
        return words

    def covers(self, entry: Array, top: Array, bottom: Array, left: Array, right: Array) -> tuple[Array, Array]:
        period = self._period
        wraps = top // period != bottom // period
        first_start, first_stop = self._interval_of(np.where(wraps, 0, top))
        last_start, last_stop = self._interval_of(np.where(wraps, period - 1, bottom))

        def kept(start: Array, stop: Array) -> Array:
            width = np.maximum(stop - start, 0)
            before, through = (j // period * width + np.clip(j % period - start, 0, width) for j in (left, right + 1))
            return through - before

        return kept(first_start, last_stop) > 0, kept(last_start, first_stop) > right - left
