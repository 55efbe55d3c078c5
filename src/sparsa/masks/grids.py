"""Tokens that form a line, an image or a video, numbered in row-major order."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from sparsa.masks.arguments import Device, finished, integer
from sparsa.masks.mask import Mask
from sparsa.masks.tracing import builder
from sparsa.pattern.validate import INDEX_LIMIT
from sparsa.support.rules import Axis, Rule, all_of, any_of
from sparsa.support.rules.base import Array
from sparsa.support.support import Support

PerAxis = int | Sequence[int]


def _grid_shape(grid: Any, *_: Any, **__: Any) -> tuple[Any, Any]:
    tokens = math.prod(grid) if isinstance(grid, Sequence) else grid
    return tokens, tokens


def _checked_grid(grid: PerAxis) -> list[int]:
    sizes = [integer("a grid's size", size) for size in (grid if isinstance(grid, Sequence) else [grid])]
    if not sizes or max(math.prod(sizes), *sizes) > INDEX_LIMIT:
        raise ValueError(f"grid must have at least one axis and at most {INDEX_LIMIT} tokens, got {tuple(sizes)}")
    return sizes


def _per_axis(name: str, values: PerAxis, sizes: list[int], lowest: int) -> list[int]:
    values = values if isinstance(values, Sequence) else [values] * len(sizes)
    if len(values) != len(sizes):
        raise ValueError(f"{name} needs one number or one for each axis of the grid {tuple(sizes)}, got {values}")
    return [integer(name, value, lowest, INDEX_LIMIT) for value in values]


def _along_axes(sizes: list[int], reach: Callable[[int, Array], tuple[Array, Array]]) -> Rule:
    """`reach(axis, coordinates)` gives the first key coordinate that each query coordinate sees, and the end."""
    rules = []
    for axis, size in enumerate(sizes if math.prod(sizes) else ()):
        starts, stops = (edge.clip(0, size) for edge in reach(axis, np.arange(size)))
        if starts[-1] > 0 or stops[0] < size:
            rules.append(Axis(math.prod(sizes[axis + 1 :]), starts, stops))
    return all_of(rules)


@builder(_grid_shape)
def neighborhood(
    grid: PerAxis, window: PerAxis, *, stride: PerAxis = 1, block_size: int | None = None, device: Device = None
) -> Mask:
    """Each token sees a box of `window` tokens around it. At a border the box shifts inward, keeping its size.

    An even window has one more token before the query than after it. The queries in one box of `stride` tokens share
    the window of its centre, so a window that is an odd multiple of the stride is sliding-tile attention.
    """
    sizes = _checked_grid(grid)
    windows, strides = _per_axis("window", window, sizes, 1), _per_axis("stride", stride, sizes, 1)
    if any(map(int.__gt__, strides, windows)):
        raise ValueError(f"stride must be at most window, got {stride} and {window}")

    def reach(axis: int, coordinates: Array) -> tuple[Array, Array]:
        centres = coordinates - coordinates % strides[axis] + strides[axis] // 2
        starts = (centres - windows[axis] // 2).clip(0, max(0, sizes[axis] - windows[axis]))
        return starts, starts + windows[axis]

    return finished(Support(_grid_shape(sizes), _along_axes(sizes, reach)), block_size, device)


@builder(_grid_shape)
def axial(grid: PerAxis, axis: int | None = None, *, block_size: int | None = None, device: Device = None) -> Mask:
    """Each token sees those that differ from it along `axis` alone; by default, along any one axis."""
    sizes = _checked_grid(grid)
    axes = range(len(sizes)) if axis is None else [integer("axis", axis, -len(sizes), len(sizes) - 1) % len(sizes)]

    def along(free: int) -> Rule:
        return _along_axes(sizes, lambda axis, at: (0 * at, 0 * at + len(at)) if axis == free else (at, at + 1))

    return finished(Support(_grid_shape(sizes), any_of(map(along, axes))), block_size, device)


@builder(_grid_shape)
def swin(
    grid: PerAxis, window: PerAxis, shift: PerAxis = 0, *, block_size: int | None = None, device: Device = None
) -> Mask:
    """Tokens of the same window see each other. Windows begin at `shift` plus multiples of `window`; none wraps."""
    sizes = _checked_grid(grid)
    windows, shifts = _per_axis("window", window, sizes, 1), _per_axis("shift", shift, sizes, 0)
    if any(offset >= size for offset, size in zip(shifts, windows, strict=True)):
        raise ValueError(f"shift must be less than window, got {shift} and {window}")

    def reach(axis: int, coordinates: Array) -> tuple[Array, Array]:
        starts = coordinates - (coordinates - shifts[axis]) % windows[axis]
        return starts, starts + windows[axis]

    return finished(Support(_grid_shape(sizes), _along_axes(sizes, reach)), block_size, device)
