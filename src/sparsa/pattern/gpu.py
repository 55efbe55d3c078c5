"""CSR structures built on a GPU, in a few launches and with one wait at most. Each has a twin in plain PyTorch.

That wait also brings the lengths of the longest row and column, so that the tables of products need none.
"""

from __future__ import annotations

import functools
import importlib
import math
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from sparsa.pattern.validate import INDEX_LIMIT, ceil_div, check_block_count
from sparsa.runtime.backend import forced_backend, unavailable
from sparsa.runtime.gpu_launch import launch_now
from sparsa.runtime.torch_private.shortcuts import may_skip_dispatcher

if TYPE_CHECKING:
    from sparsa.pattern.pattern import Pattern

MOST_CELLS = 1 << 20  # Beyond that, PyTorch's launches cost less than a tally of each cell.
_FEWEST_TALLIES = 1 << 16
_DEVICE = "cuda"

_kernels: Any = functools.cache(lambda: importlib.import_module("sparsa.pattern.gpu_kernels"))


class Built(NamedTuple):
    offsets: Tensor
    columns: Tensor
    places: Any  # of the given entries among the pattern's, or for a selection the source of each of its own
    longest: tuple[int | None, int | None]


def serves(*indices: Tensor) -> bool:
    """Whether kernels may read these tensors: they are plain, not empty, on one GPU, and nothing traces the call."""
    device = indices[0].device
    if device.type != _DEVICE or forced_backend() == "reference" or not may_skip_dispatcher(indices):
        return False
    for x in indices:
        if not (x.device == device and 0 < x.numel() <= INDEX_LIMIT // 2):
            return False
    return unavailable("triton", device) is None


def _run(name: str, lanes: int, *arguments: Any) -> None:
    launch_now(getattr(_kernels(), name), ceil_div(lanes, _kernels().LANES.value), *arguments)


def _ints(like: Tensor, count: int) -> Tensor:
    return like.new_empty(count, dtype=torch.int32)


def _compressed(cells: Tensor, leads: int, height: int, width: int, given: Any = None) -> Built | None:
    """From int64 keys in any order, with repeats, or from a flat bool layout. None if a `given` index is outside."""
    count, rows, is_layout = cells.shape[0], leads * height, cells.dtype is torch.bool
    keys, order = (None, None) if is_layout else cells.sort()
    lines = [min(size, max(count, _FEWEST_TALLIES)) for size in (rows, leads * width)]
    flags, tallies = _ints(cells, count), cells.new_zeros(4 + sum(lines), dtype=torch.int32)
    _run(
        "pattern_survey",
        count,
        keys,
        cells if is_layout else None,
        given,
        flags,
        tallies,
        (count, height, width, *lines),
    )
    flags.cumsum_(0)
    is_outside, longest_row, longest_column, total = tallies[:4].tolist()
    if is_outside:
        return None
    places = None if is_layout else cells.new_empty(count)
    built = Built(_ints(cells, rows + 1), _ints(cells, total), places, (longest_row, longest_column))
    _run("pattern_fill", max(count, rows + 1), keys, order, flags, *built[:3], (count, rows, width))
    return built


def from_layout(layout: Tensor) -> Built:
    return _compressed(layout.contiguous().view(-1), math.prod(layout.shape[:-2]), *layout.shape[-2:])  # type: ignore[return-value]


def from_coordinates(rows: Tensor, columns: Tensor, height: int, width: int) -> Built | None:
    """None if an entry is outside."""
    rows, columns = rows.long(), columns.long()
    given = rows, rows.stride(0), columns, columns.stride(0)
    return _compressed(torch.add(columns, rows, alpha=width), 1, height, width, given) if height * width else None


def union(first: Pattern, second: Pattern) -> Built:
    """Of two aligned patterns' blocks. The first one's places come first."""
    keys, (height, width) = first.row_offsets.new_empty(first.nnz + second.nnz, dtype=torch.int64), first._grid
    for one, start in (first, 0), (second, first.nnz):
        sizes = one.nnz, len(one.row_offsets) - 1, width, start
        _run("pattern_keys", one.nnz, one.row_offsets, one.column_indices, keys, sizes)
    return _compressed(keys, math.prod(first.shape[:-2]), height, width)  # type: ignore[return-value]


def pair_keys(partners: tuple[Tensor, ...], right: Pattern, span: tuple[int, int, int], keys: Tensor) -> Tensor:
    """Fills `keys` with where some pairs land in a product. `span` is their first and stop left blocks, and top row."""
    sizes = len(keys), *span, right._grid[1]
    _run("pattern_pairs", len(keys), partners, right.column_indices, keys, sizes)
    return keys


def transpose(pattern: Pattern) -> list[Tensor]:
    """The offsets and columns of the transpose, and the block that each of its blocks came from."""
    leads, (height, width), keys = math.prod(pattern.shape[:-2]), pattern._grid, pattern.column_indices
    if leads > 1:
        keys = (pattern._rows() // height * width + keys).int()
    count, rows = pattern.nnz, leads * width
    results = [_ints(keys, size) for size in (rows + 1, count, count)]
    sizes = count, leads * height, height, rows
    _run("pattern_transpose", max(count, rows + 1), pattern.row_offsets, *keys.sort(stable=True), *results, sizes)
    return results


def take_rows(pattern: Pattern, lines: Tensor) -> Built | None:
    """These block rows, which may be negative. None if one is out of range."""
    old, lines, rows = pattern.row_offsets, lines.contiguous(), math.prod(pattern.shape[:-2]) * len(lines)
    lengths, tallies, sizes = (
        _ints(old, rows),
        old.new_zeros(4, dtype=torch.int64),
        (rows, len(lines), pattern._grid[0]),
    )
    _run("pattern_lengths", rows, old, lines, lengths, tallies, sizes)
    lengths.cumsum_(0)
    is_outside, longest, _, total = tallies.tolist()
    if is_outside:
        return None
    check_block_count(total)
    built = Built(_ints(old, rows + 1), _ints(old, total), _ints(old, total), (longest, None))
    _run("pattern_take", max(total, rows + 1), old, pattern.column_indices, lines, lengths, *built[:3], (*sizes, total))
    return built
