"""Masks given entry by entry or block by block."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sparsa.masks.arguments import Device, finished, shape_of_integers
from sparsa.masks.blocks import unread_layout
from sparsa.masks.lines import lines_support
from sparsa.masks.mask import Mask
from sparsa.masks.tracing import builder
from sparsa.pattern import Pattern, bitmaps
from sparsa.pattern.bitmaps import BitmapPool
from sparsa.pattern.pattern import as_blocks, offsets_of
from sparsa.pattern.validate import ceil_div, checked_shape
from sparsa.support import covering
from sparsa.support.rules import Lines
from sparsa.support.support import DEFAULT_BLOCK_SIZE, Support

_ENTRIES_AT_ONCE = 1 << 22


def _layout_shape(layout: Any, block_size: Any, *, shape: Any = None) -> tuple[Any, ...]:
    *lead, rows, columns = shape_of_integers(layout)
    return *lead, *((rows * block_size, columns * block_size) if shape is None else shape[-2:])


@builder(_layout_shape)
def from_layout(layout: Tensor, block_size: int, *, shape: Sequence[int] | None = None, device: Device = None) -> Mask:
    """Keeps the blocks where a 0/1 `layout` `(*lead, R, C)` is 1. `shape` gives lengths that blocks do not divide.

    The host does not read a bool layout on a GPU, if its blocks are 64 or 128.
    """
    if type(layout) is Tensor and layout.is_cuda and (unread := unread_layout(layout, block_size, shape)):
        return finished(unread, block_size, device)
    return finished(Support.of(covering.plannable(Pattern.from_layout(layout, block_size, shape))), None, device)


@builder(lambda mask, **_: mask.shape)
def from_dense(mask: Tensor, *, block_size: int | None = None, device: Device = None) -> Mask:
    """Keeps the True entries of a bool tensor `(*lead, q_len, kv_len)`."""
    if not isinstance(mask, Tensor) or mask.dtype != torch.bool:
        raise TypeError(f"mask must be a bool tensor, got {getattr(mask, 'dtype', type(mask).__name__)}")
    if isinstance(mask, Mask):
        return finished(mask._support, block_size, device)
    shape = checked_shape(mask.shape, size := DEFAULT_BLOCK_SIZE if block_size is None else block_size)
    # What an expanded tensor repeats is read, and stored, once.
    distinct = mask[tuple(slice(1) if stride == 0 else slice(None) for stride in mask.stride()[:-2])]
    if mask.numel() and shape[-2] > 1 and mask.stride(-2) == 0:
        support = _key_support(distinct[..., 0, :], shape[-2])
    else:
        support = scanned(lambda entry, rows, columns: distinct[(*entry, rows, columns)], distinct.shape, size)  # type: ignore[index]
    return finished(support.expand(shape[:-2]), size, device)


def _key_support(kept: Tensor, q_len: int) -> Support:
    """The same keys for every query, as a rule: padding then costs kernels two comparisons and no bitmaps."""
    keys, kv_len = kept.cpu().numpy(), kept.shape[-1]
    # Each entry lists `kv_len` columns, repeating its first; one that keeps none lists a column outside the shape.
    spare = np.where(keys.any(-1), keys.argmax(-1), kv_len)[..., None]
    return lines_support(np.where(keys, np.arange(kv_len), spare), Lines.COLUMNS, q_len, kv_len)


def scanned(read: Callable[[tuple[int, ...], slice, slice], Tensor], shape: Sequence[int], size: int) -> Support:
    """Reads a mask in rectangles, in the order of its blocks, keeping only their coordinates and distinct bitmaps."""
    if math.prod(shape) == 0:
        return Support(shape)
    row_count, column_count = shape[-2:]
    width = min(ceil_div(column_count, size) * size, _ENTRIES_AT_ONCE // max(size, 32) // size * size)
    height = size if width < column_count else max(size, _ENTRIES_AT_ONCE // width // size * size)
    block_rows, pool, found = ceil_div(row_count, size), None, []
    corners = enumerate(np.ndindex(*shape[:-2])), range(0, row_count, height), range(0, column_count, width)
    for (number, entry), top, left in itertools.product(*corners):
        part = read(entry, slice(top, min(top + height, row_count)), slice(left, min(left + width, column_count)))
        blocks = as_blocks(part, size)
        # `amax` over bytes is vectorised, and `any` is not.
        rows, columns = blocks.view(torch.uint8).amax(1).amax(-1).nonzero(as_tuple=True)
        ids = torch.full_like(rows, bitmaps.FULL)
        pool = pool or BitmapPool(size, size, part.device)
        if size > 1 and len(rows):
            words = bitmaps.pack(blocks[rows, :, columns])
            ids = pool.add(words, part.shape[0] - rows * size, part.shape[1] - columns * size)[0]
        found.append((rows + (number * block_rows + top // size), columns + left // size, ids))
    assert pool is not None
    rows, columns, ids = (torch.cat(field) for field in zip(*found, strict=True))
    offsets = offsets_of(rows, math.prod(shape[:-2]) * block_rows)
    return Support.of(covering.plannable(Pattern._from_csr(offsets, columns, shape, size, *pool.finish(ids))))
