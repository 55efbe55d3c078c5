"""A mask in the form that attention kernels read."""

from typing import NamedTuple

from torch import Tensor

from sparsa.pattern.bitmaps import FULL
from sparsa.support.rules.base import Array

__all__ = ["FULL", "SPANS", "Listing", "Tiles"]

SPANS = -2


class Listing(NamedTuple):
    """What a planner on the host finds for that many leading entries: int32 arrays, as in `Tiles`."""

    entries: int
    row_offsets: Array
    columns: Array
    kinds: Array
    bitmaps: Array


class Tiles(NamedTuple):
    """The tiles of a mask, as one CSR structure over all leading entries stacked.

    In a tile that is not `FULL`, `(i, j)` takes part if `j < N`, the band and the spans keep it, and the kind is
    `SPANS` or its bitmap's bit is set. Rows from `M` on are the kernel's to ignore.

    `T` is the last row offset. Where counting the tiles would wait for a GPU, it is a bound, and the rest are unused.
    """

    height: int
    width: int
    row_offsets: Tensor  # int32 (lead * ceil(M / height) + 1)
    columns: Tensor  # int32 (T,), in units of `width`, ascending in a row
    kinds: Tensor  # int32 (T,): FULL (never a tile that passes N), SPANS, or an index into `bitmaps`
    bitmaps: Tensor  # int32 (P, height, ceil(width / 32)); column c is bit c % 32 of word c // 32
    band: tuple[int, int]  # lo <= j - i <= hi, clamped to [-M, N]
    spans: Tensor | None  # int32 (1 or lead, M, 2): row i keeps start <= j < stop, with 0 <= start <= stop <= N
