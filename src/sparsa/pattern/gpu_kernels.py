"""The Triton kernels that build patterns. A tuple holds sizes, on which Triton then does not specialise.

A key is `row * width + column`, with rows counted over all leading entries stacked.
"""

import triton
import triton.language as tl

LANES = tl.constexpr(512)
# The places of what the host reads from `tallies`, and of the first tally of a row.
OUTSIDE, LONGEST_ROW, LONGEST_COLUMN, COUNT, HEADER = (tl.constexpr(place) for place in range(5))


@triton.jit
def lanes() -> tl.tensor:
    return tl.program_id(0).to(tl.int64) * LANES + tl.arange(0, LANES)


@triton.jit
def count_below(ascending: tl.tensor, count: tl.tensor, wanted: tl.tensor, STRIDE: tl.constexpr = 1) -> tl.tensor:
    """How many of `count` numbers are less than `wanted`. The three broadcast together, and `count` is a tensor."""
    found, left = tl.broadcast(tl.zeros_like(wanted).to(tl.int64), count)
    longest = tl.max(left)
    while longest > 0:
        half = left >> 1
        is_less = (left > 0) & (tl.load(ascending + (found + half) * STRIDE, left > 0, 0) < wanted)
        found, left = tl.where(is_less, found + half + 1, found), tl.where(is_less, left - half - 1, half)
        longest >>= 1
    return found


@triton.jit
def _all_below(ascending: tl.tensor, count: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    return count_below(ascending, tl.zeros([LANES], tl.int32) + count, wanted)


@triton.jit
def _note_most(place: tl.tensor, numbers: tl.tensor) -> None:
    most = tl.max(numbers).to(place.dtype.element_ty)
    tl.atomic_max(place, most, most > tl.load(place), sem="relaxed")


@triton.jit
def _greater(first: tl.tensor, second: tl.tensor) -> tl.tensor:
    return tl.maximum(first, second)


@triton.jit
def meeting(partners: tl.tuple, first: tl.tensor, stop: tl.tensor, at: tl.tensor, exist: tl.tensor) -> tl.tuple:
    """The left block, the right block and the row of each pair, counted from the first of a range of left blocks.

    `at` is consecutive, and `partners` is from `products.partners_of`.
    """
    ends, rows, starts = partners
    pair = tl.load(ends + first) + at
    # A program's pairs lie in few blocks. Finding the outer two first leaves each lane a short search.
    edges = tl.min(pair) + tl.arange(0, 2) * (LANES - 1)
    outer = first + count_below(ends + first + 1, tl.zeros([2], tl.int32) + (stop - first), edges + 1)
    least = tl.min(outer)
    block = least + _all_below(ends + least + 1, (tl.max(outer) - least).to(tl.int32), pair + 1)
    partner = tl.load(starts + block, exist, 0) + pair - tl.load(ends + block, exist, 0)
    return block, partner, tl.load(rows + block, exist, 0)


@triton.jit
def pattern_pairs(partners: tl.tuple, columns: tl.tensor, keys: tl.tensor, sizes: tl.tuple) -> None:
    count, first, stop, top, width = sizes
    at = lanes()
    _, partner, row = meeting(partners, first, stop, at, at < count)
    tl.store(keys + at, (row - top) * width + tl.load(columns + partner, at < count), at < count)


@triton.jit
def pattern_keys(offsets: tl.tensor, columns: tl.tensor, keys: tl.tensor, sizes: tl.tuple) -> None:
    count, rows, width, first = sizes
    entries = lanes()
    row = _all_below(offsets + 1, rows, entries + 1)
    tl.store(keys + first + entries, row * width + tl.load(columns + entries, entries < count), entries < count)


@triton.jit
def pattern_survey(
    keys: tl.tensor, layout: tl.tensor, given: tl.tuple, flags: tl.tensor, tallies: tl.tensor, sizes: tl.tuple
) -> None:
    """Flags the first of each run of sorted `keys`, or the cells of a `layout`, and tallies them by row and column.

    Lines share a tally where there are more lines than tallies. `given` is the rows and columns that made the keys.
    """
    count, height, width, row_tallies, column_tallies = sizes
    at = lanes()
    if layout is None:
        key, previous = tl.load(keys + at, at < count, 0), tl.load(keys + at - 1, (at > 0) & (at < count), 0)
        is_new = (at < count) & ((at == 0) | (key != previous))
    else:
        key, previous, is_new = at, at - 1, tl.load(layout + at, at < count, 0) != 0
    if given is not None:
        rows, columns = (
            tl.load(given[0] + at * given[1], at < count, 0),
            tl.load(given[2] + at * given[3], at < count, 0),
        )
        _note_most(tallies + OUTSIDE, ((rows < 0) | (rows >= height) | (columns < 0) | (columns >= width)).to(tl.int32))
    tl.store(flags + at, is_new.to(tl.int32), at < count)
    tl.atomic_add(tallies + COUNT, tl.sum(is_new.to(tl.int32)), sem="relaxed")
    is_new &= key >= 0
    row, ranks = key // width, tl.cumsum(is_new.to(tl.int32))
    # Each row's last lane adds for the others, whose atomics would queue.
    before = tl.associative_scan(tl.where(previous // width != row, ranks - is_new.to(tl.int32), 0), 0, _greater)
    following = tl.load(keys + at + 1, at + 1 < count, 0) if layout is None else at + 1
    is_last = (at < count) & (key >= 0) & ((following // width != row) | (at + 1 == count) | ((at + 1) % LANES == 0))
    own = ranks - before
    tally = tl.atomic_add(tallies + HEADER + row % row_tallies, own, is_last, sem="relaxed")
    _note_most(tallies + LONGEST_ROW, tl.where(is_last, tally + own, 0))
    column = (row // height * width + key % width) % column_tallies
    before = tl.atomic_add(tallies + HEADER + row_tallies + column, 1, is_new, sem="relaxed")
    _note_most(tallies + LONGEST_COLUMN, tl.where(is_new, before + 1, 0))


@triton.jit
def pattern_fill(
    keys: tl.tensor, order: tl.tensor, ranks: tl.tensor, offsets: tl.tensor, columns: tl.tensor, places: tl.tensor,
    sizes: tl.tuple,
) -> None:  # fmt: skip
    """`ranks` is the running sum of the flags. Without `keys`, it is over a layout."""
    count, rows, width = sizes
    at = lanes()
    rank = tl.load(ranks + at, at < count, 0)
    is_new = rank > tl.load(ranks + at - 1, (at > 0) & (at < count), 0)
    if keys is None:
        key, start = at, at * width
    else:
        key, start = tl.load(keys + at, is_new, 0), at
        tl.store(places + tl.load(order + at, at < count, 0), rank - 1, at < count)
        if tl.min(at) <= rows:
            start = _all_below(keys, count, at * width)
    tl.store(columns + rank - 1, key % width, is_new)
    tl.store(offsets + at, tl.load(ranks + start - 1, (at <= rows) & (start > 0), 0), at <= rows)


@triton.jit
def pattern_transpose(
    old_offsets: tl.tensor, sorted_columns: tl.tensor, order: tl.tensor, offsets: tl.tensor, columns: tl.tensor,
    sources: tl.tensor, sizes: tl.tuple,
) -> None:  # fmt: skip
    count, old_rows, height, rows = sizes
    at = lanes()
    source = tl.load(order + at, at < count, 0)
    tl.store(sources + at, source, at < count)
    tl.store(columns + at, _all_below(old_offsets + 1, old_rows, source + 1) % height, at < count)
    if tl.min(at) <= rows:
        tl.store(offsets + at, _all_below(sorted_columns, count, at), at <= rows)


@triton.jit
def _chosen_rows(lines: tl.tensor, rows: tl.tensor, exist: tl.tensor, sizes: tl.tuple) -> tl.tuple:
    """The old row of each new one, and whether it is in range."""
    chosen, height = sizes[1], sizes[2]
    line = tl.load(lines + rows % chosen, exist, 0).to(tl.int64)
    line = tl.where(line < 0, line + height, line)
    return rows // chosen * height + line, (line >= 0) & (line < height)


@triton.jit
def pattern_lengths(
    old_offsets: tl.tensor, lines: tl.tensor, lengths: tl.tensor, tallies: tl.tensor, sizes: tl.tuple
) -> None:
    rows = lanes()
    exist = rows < sizes[0]
    old, is_inside = _chosen_rows(lines, rows, exist, sizes)
    length = tl.load(old_offsets + old + 1, exist & is_inside, 0) - tl.load(old_offsets + old, exist & is_inside, 0)
    tl.store(lengths + rows, length, exist)
    _note_most(tallies + OUTSIDE, (exist & ~is_inside).to(tl.int32))
    _note_most(tallies + LONGEST_ROW, length)
    tl.atomic_add(tallies + COUNT, tl.sum(length.to(tl.int64)), sem="relaxed")


@triton.jit
def pattern_take(
    old_offsets: tl.tensor, old_columns: tl.tensor, lines: tl.tensor, ends: tl.tensor, offsets: tl.tensor,
    columns: tl.tensor, sources: tl.tensor, sizes: tl.tuple,
) -> None:  # fmt: skip
    """`ends` is the running sum of the lengths."""
    at = lanes()
    tl.store(offsets + at, tl.load(ends + at - 1, (at > 0) & (at <= sizes[0]), 0), at <= sizes[0])
    exist, row = at < sizes[3], _all_below(ends, sizes[0], at + 1)
    first = tl.load(old_offsets + _chosen_rows(lines, row, exist, sizes)[0], exist, 0)
    source = first + (at - tl.load(ends + row - 1, exist & (row > 0), 0))
    tl.store(sources + at, source, exist)
    tl.store(columns + at, tl.load(old_columns + source, exist), exist)
