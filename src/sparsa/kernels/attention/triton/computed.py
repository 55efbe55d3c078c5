"""The schedule of a band, which needs no table, so that a new length costs nothing to plan."""

from sparsa.kernels.attention.triton.schedule import Demand, Schedule, longest_item, section_of, with_walk
from sparsa.pattern.validate import ceil_div
from sparsa.runtime.symbols import either, larger, smaller


def band_schedule(demand: Demand, shape: tuple[int, int], lo: int, hi: int) -> Schedule:
    """For `lo <= column - row <= hi`."""
    (rows, columns), height, width = shape, demand.height, demand.width
    lo, hi = smaller(larger(lo, -rows), columns), larger(smaller(hi, columns), -rows)

    def length(top: int) -> int:
        return larger(ceil_div(smaller(top + hi + height, columns), width) - larger(top + lo, 0) // width, 1)

    tops = [0] * 3 if rows <= height else [0, rows // (2 * height) * height, (rows - 1) // height * height]
    first, middle, last = map(length, tops)
    tile_rows = ceil_div(rows, height)
    longest, tiles = larger(larger(first, last), middle), (first + 4 * middle + last) * tile_rows // 6
    limit, splits, split_rows = longest_item(demand, tiles), 1, 0
    if longest > limit:
        # All are split alike, as suits one of middling length.
        spare = limit - smaller(first, last)
        splits = either(
            spare > 0, larger(ceil_div(longest, 2 * limit), 2), ceil_div(longest + limit - spare, 2 * limit)
        )
        # From the short end, rows grow by at most their height.
        split_rows = larger(tile_rows - either(spare < 0, 0, spare * width // height + 1), 1)
    section, _ = section_of(demand, tiles, ceil_div(longest, splits))
    slots = split_rows * splits
    return with_walk(
        demand, shape, (lo, hi), slots + tile_rows - split_rows, slots, split_rows, section,
        splits=splits, descending=either(middle < last, 1, 0),
    )  # fmt: skip
