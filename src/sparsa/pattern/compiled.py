"""CSR structures built in C++, for patterns on a CPU. Each function has a twin in plain PyTorch at its caller."""

from __future__ import annotations

import ctypes
import functools
import math
import warnings
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from sparsa.pattern.validate import check_block_count
from sparsa.runtime.backend import forced_backend
from sparsa.runtime.build.cpp import Library, compiler_available, load_library
from sparsa.runtime.build.sources import BuildError
from sparsa.runtime.torch_private.shortcuts import may_skip_dispatcher

if TYPE_CHECKING:
    from sparsa.pattern.pattern import Pattern

_NO_MEMORY, _REFUSED = 1, 2  # as in compiled.h


def serves(*indices: Tensor) -> bool:
    """Whether C++ may read these tensors: they are plain, on a CPU, and nothing traces the call."""
    if not (may_skip_dispatcher(indices) and all(x.is_cpu for x in indices)):
        return False
    return forced_backend() != "reference" and compiler_available() and _library() is not None


@functools.cache
def _library() -> Library | None:
    try:
        return load_library(Path(__file__).with_name("compiled.cpp"))
    except BuildError as error:
        message = f"sparsa's C++ compiler failed on the routines for patterns. PyTorch stands in.\n{error}"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
        return None


def _call(name: str, *arguments: object) -> int:
    library = _library()
    assert library is not None, "ask `serves` first"
    if (status := library.call(name, *arguments)) == _NO_MEMORY:
        raise MemoryError(f"the C++ routine {name} could not allocate its scratch memory")
    return status


def _rows(pattern: Pattern) -> tuple[Tensor, Tensor]:
    return pattern.row_offsets.contiguous(), pattern.column_indices.contiguous()


def _sizes(pattern: Pattern) -> tuple[int, int, int]:
    return math.prod(pattern.shape[:-2]), *pattern._grid


def _count_and_fill(name: str, arguments: tuple[object, ...], offsets: Tensor, lists: int = 1) -> list[Tensor]:
    """The offsets, the columns, and any other lists that the routine fills for each block."""
    total = ctypes.c_int64()
    _call(name, *arguments, total, offsets, *[None] * lists)
    check_block_count(total.value)
    filled = [offsets.new_empty(total.value) for _ in range(lists)]
    if total.value:
        _call(name, *arguments, total, offsets, *filled)
    return [offsets, *filled]


def transpose(pattern: Pattern) -> list[Tensor]:
    """The offsets and columns of the transpose, and the block that each of its blocks came from."""
    leads, _, width = sizes = _sizes(pattern)
    results = [pattern.row_offsets.new_empty(size) for size in (leads * width + 1, pattern.nnz, pattern.nnz)]
    _call("transpose", *_rows(pattern), *sizes, *results)
    return results


def has_more_pairs(left: Pattern, right: Pattern, limit: int) -> bool:
    """Whether more than `limit` pairs of blocks meet in a product."""
    arguments = *_rows(left), _rows(right)[0], *_sizes(left), limit
    return _call("check_pairs", *arguments) == _REFUSED


def product(left: Pattern, right: Pattern) -> list[Tensor]:
    """The offsets and columns of the blocks that a product reaches."""
    arguments = *_rows(left), *_rows(right), *_sizes(left), right._grid[1], torch.get_num_threads()
    return _count_and_fill("multiply", arguments, left.row_offsets.new_empty(len(left.row_offsets)))


def take_lines(pattern: Pattern, dim: int, lines: Tensor) -> list[Tensor]:
    """The offsets, columns and sources of these block rows (`dim` -2) or columns (-1), which are in range."""
    leads, height, _ = sizes = _sizes(pattern)
    offsets = pattern.row_offsets.new_empty(leads * (len(lines) if dim == -2 else height) + 1)
    arguments = *_rows(pattern), *sizes, lines.long().contiguous(), len(lines)
    return _count_and_fill("take_rows" if dim == -2 else "take_columns", arguments, offsets, 2)


def from_coordinates(rows: Tensor, columns: Tensor, height: int, width: int) -> list[Tensor] | None:
    """The offsets and columns of some entries, and each one's place among the distinct. None if one is outside."""
    count, total = rows.shape[0], ctypes.c_int64()
    offsets, found, places = (rows.new_empty(size, dtype=torch.int32) for size in (height + 1, count, count))
    coordinates = rows.long().contiguous(), columns.long().contiguous()
    if _call("from_coordinates", *coordinates, count, height, width, total, offsets, found, places) == _REFUSED:
        return None
    return [offsets, found if total.value == count else found[: total.value].clone(), places]


def union(first: Pattern, second: Pattern) -> list[Tensor]:
    """The offsets and columns of two aligned patterns' blocks together, and the int64 places there of each one's."""
    offsets, total = first.row_offsets.new_empty(len(first.row_offsets)), ctypes.c_int64()
    columns = offsets.new_empty(first.nnz + second.nnz)
    places = [offsets.new_empty(one.nnz, dtype=torch.int64) for one in (first, second)]
    _call("unite", *_rows(first), *_rows(second), len(offsets) - 1, total, offsets, columns, *places)
    check_block_count(total.value)
    return [offsets, columns[: total.value], *places]
