"""Calls the planner in C++."""

import contextlib
import ctypes
import functools
import math
import struct
import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch

from sparsa.pattern.bitmaps import word_count
from sparsa.pattern.pattern import Pattern
from sparsa.pattern.validate import BLOCK_SIZES, check_block_count
from sparsa.runtime.build import cpp
from sparsa.runtime.build.sources import BuildError
from sparsa.support.rules import Axis, Band, Box, Documents, Lines, Rule, factors
from sparsa.support.rules.base import Array, Spans
from sparsa.support.rules.encoding import encode
from sparsa.support.rules.gathered import Gathered
from sparsa.support.rules.logic import AllOf, is_made_of
from sparsa.support.spans import Outline
from sparsa.support.tiles import Listing

_LEAVES = (Axis, Band, Box, Documents, Gathered, Lines)
_REQUEST = struct.Struct("21q")
_NO_MEMORY = 1


@functools.cache
def _library() -> cpp.Library | None:
    if not cpp.compiler_available():
        return None
    try:
        return cpp.load_library(Path(__file__).with_name("planner.cpp"))
    except BuildError as error:
        message = f"sparsa's C++ compiler failed on the planner, so masks are planned more slowly.\n{error}"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
        return None


def serves(rule: Rule) -> bool:
    """Whether the planner knows every part of the rule, and could be built."""
    return is_made_of(rule, _LEAVES) and _library() is not None


def interleaved(spans: Spans) -> Array:
    """As in `Tiles`."""
    pairs = np.empty((*spans[0].shape, 2), np.int32)
    pairs[..., 0], pairs[..., 1] = spans
    return pairs


def count(outline: Outline, entries: int, height: int, width: int) -> int:
    """See `Tiling.tile_count`."""
    with _planned(outline, entries, height, width, None, bounds_only=True) as (_, _, distinct, tiles, _):
        return tiles * entries // distinct


def listing(
    outline: Outline, entries: int, height: int, width: int, explicit: Pattern | None, repeats: bool
) -> Listing:
    """See `Tiling.listing`."""
    with _planned(outline, entries, height, width, explicit) as (library, plan, distinct, tiles, bitmaps):
        copies = entries // distinct if repeats else 1
        check_block_count(tiles * copies)
        offsets = distinct * copies * -(-outline.rows // height) + 1
        shapes = offsets, tiles * copies, tiles * copies, (bitmaps, height, word_count(width))
        arrays = [np.empty(shape, np.int32) for shape in shapes]
        library.call("write_tiles", plan, copies, *map(_address, arrays))
    return Listing(distinct * copies, *arrays)


def _address(array: Array | None) -> int:
    return 0 if array is None else array.__array_interface__["data"][0]


def _arrays_of(pattern: Pattern, rows: int, columns: int) -> list[Array]:
    """Their sizes are checked here, and their contents by the planner."""
    pattern._require_data("planning")
    offsets, blocks, ids, bitmaps = arrays = [np.ascontiguousarray(x.cpu().numpy(), np.int32) for x in pattern._tensors]
    size = pattern.block_size
    fits = offsets.shape == (math.prod(pattern.shape[:-2]) * -(-rows // size) + 1,) and blocks.ndim == 1
    fits &= not len(bitmaps) or (ids.shape == blocks.shape and bitmaps.shape[1:] == (size, word_count(size)))
    if not fits or pattern.shape[-2:] != (rows, columns):
        raise ValueError(f"indices of shapes {[x.shape for x in arrays]} do not fit a {rows} x {columns} mask")
    return arrays


@contextlib.contextmanager
def _planned(
    outline: Outline, entries: int, height: int, width: int, explicit: Pattern | None, bounds_only: bool = False
) -> Iterator[tuple[cpp.Library, int, int, int, int]]:
    """The library, and the fields of `Sizes` in planner.cpp."""
    library, (rows, columns, band, spans, rest) = _library(), outline
    assert library is not None and height in BLOCK_SIZES and width in BLOCK_SIZES
    pairs = None if spans is None else interleaved(spans)
    assert pairs is None or pairs.shape[1:] == (rows, 2)
    rule = np.concatenate(encode(AllOf(factors(rest))), dtype=np.int64)[1:]
    pattern: tuple[int, ...] = (0,) * 7 + (1,)
    if explicit is not None:
        arrays = _arrays_of(explicit, rows, columns)
        sizes = len(arrays[1]), len(arrays[3]), explicit.block_size, math.prod(explicit.shape[:-2])
        pattern = *map(_address, arrays), *sizes
    request = _REQUEST.pack(
        rows, columns, height, width, band.lo, band.hi, _address(pairs), 1 if pairs is None else len(pairs), *pattern,
        bounds_only, _address(rule), len(rule), entries, torch.get_num_threads(),
    )  # fmt: skip
    found = (ctypes.c_int64 * 4)()
    if failure := library.call("plan_tiles", (ctypes.c_char * len(request)).from_buffer_copy(request), found):
        if failure == _NO_MEMORY:
            raise MemoryError(f"there is not enough memory to plan a {rows} x {columns} mask")
        raise ValueError(f"the indices of a {rows} x {columns} mask are out of order or out of range")
    try:
        yield library, found[0], found[1], found[2], found[3]
    finally:
        library.call("free_plan", found[0])
