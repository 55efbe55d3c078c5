"""Checks on shapes and indices that come from outside."""

import math
import operator
import os
from collections.abc import Sequence

import torch
from torch import Tensor

from sparsa.pattern.bitmaps import FULL, word_count

INDEX_LIMIT = 2**31 - 1
BLOCK_SIZES = (1, 2, 4, 8, 16, 32, 64, 128)


def ceil_div(size: int, step: int) -> int:
    return (size + step - 1) // step


def check_block_size(block_size: int) -> None:
    if isinstance(block_size, bool) or not isinstance(block_size, int):
        raise TypeError(f"block_size must be an int, got {block_size!r}")
    if block_size not in BLOCK_SIZES:
        raise ValueError(f"block_size must be a power of two from 1 to 128, got {block_size}")


def check_block_count(count: int) -> None:
    if not isinstance(count, torch.SymInt) and count > INDEX_LIMIT:  # A graph may not know its counts yet.
        raise ValueError(f"a pattern holds at most {INDEX_LIMIT} blocks, got {count}")


def check_memory(what: str, nbytes: int, device: torch.device) -> None:
    """Refuses what cannot fit, before the work that would lead up to allocating it."""
    if device.type == "cuda":
        total = torch.cuda.get_device_properties(device).total_memory
    elif device.type == "cpu" and hasattr(os, "sysconf"):
        total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    else:
        return
    if nbytes > total:
        raise ValueError(f"{what} needs {nbytes / 1e9:.0f} GB or more, but {device} has {total / 1e9:.0f} GB")


def checked_shape(shape: Sequence[int], block_size: int) -> torch.Size:
    """`shape` as a `torch.Size`, if it is `(*lead, M, N)` within the limits."""
    check_block_size(block_size)
    try:
        sizes = tuple(map(operator.index, shape))
    except TypeError:
        raise TypeError(f"shape must be a sequence of ints, got {shape!r}") from None
    if len(sizes) < 2 or min(sizes) < 0:
        raise ValueError(f"shape must have at least two dimensions, none negative, got {sizes}")
    if max(sizes) > INDEX_LIMIT or math.prod(sizes[:-2]) * ceil_div(sizes[-2], block_size) > INDEX_LIMIT:
        raise ValueError(f"a pattern has at most {INDEX_LIMIT} rows and columns, got shape {sizes}")
    return torch.Size(sizes)


def layout_shape(layout: torch.Size, block_size: int, shape: Sequence[int] | None) -> torch.Size:
    """The shape that a layout of blocks covers: `shape`, if that is given and fits."""
    check_block_size(block_size)
    if len(layout) < 2:
        raise ValueError(f"a layout needs at least two dimensions, got shape {tuple(layout)}")
    lead, grid = layout[:-2], layout[-2:]
    given = checked_shape([size * block_size for size in grid] if shape is None else shape, block_size)
    if tuple(ceil_div(size, block_size) for size in given[-2:]) != grid or given[:-2] not in ((), lead):
        raise ValueError(
            f"a layout of shape {tuple(layout)} with blocks of {block_size} does not fit shape {tuple(given)}"
        )
    return checked_shape((*lead, *given[-2:]), block_size)


def check_index_tensor(name: str, indices: Tensor, dimensions: int = 1) -> None:
    if not isinstance(indices, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(indices).__name__}")
    if indices.is_floating_point() or indices.is_complex() or indices.dtype == torch.bool:
        raise TypeError(f"{name} must hold integers, got {indices.dtype}")
    if indices.layout != torch.strided or indices.dim() != dimensions:
        raise ValueError(f"{name} must be a {dimensions}-D strided tensor, got shape {tuple(indices.shape)}")


def check_range(name: str, indices: Tensor, low: int, high: int) -> None:
    if indices.numel():
        least, most = torch.stack(torch.aminmax(indices)).tolist()
        check_bounds(name, least, most, low, high)


def check_bounds(name: str, least: int, most: int, low: int, high: int) -> None:
    if least < low or most >= high:
        raise ValueError(f"{name} must lie in [{low}, {high}), got {least if least < low else most}")


def check_structure(row_offsets: Tensor, column_indices: Tensor, shape: torch.Size, block_size: int) -> None:
    """Everything about a CSR structure except the order of a row's columns."""
    check_index_tensor("row_offsets", row_offsets)
    check_index_tensor("column_indices", column_indices)
    if row_offsets.device != column_indices.device:
        raise ValueError(f"row_offsets is on {row_offsets.device} but column_indices is on {column_indices.device}")
    count = column_indices.shape[0]
    check_block_count(count)
    rows = math.prod(shape[:-2]) * ceil_div(shape[-2], block_size)
    if row_offsets.shape[0] != rows + 1:
        raise ValueError(f"shape {tuple(shape)} needs {rows + 1} row offsets, got {row_offsets.shape[0]}")
    first, last = int(row_offsets[0]), int(row_offsets[-1])
    if first != 0 or last != count:
        raise ValueError(f"row_offsets must run from 0 to the {count} column indices, got {first} to {last}")
    falls = (row_offsets[1:] < row_offsets[:-1]).nonzero()
    if falls.numel():
        row = int(falls[0])
        raise ValueError(f"row_offsets must not go down, got {row_offsets[row : row + 2].tolist()} at row {row}")
    check_range("column_indices", column_indices, 0, ceil_div(shape[-1], block_size))


def check_bitmaps(bitmap_ids: Tensor, bitmaps: Tensor, count: int, block_size: int) -> None:
    check_index_tensor("bitmap ids", bitmap_ids)
    check_index_tensor("bitmaps", bitmaps, 3)
    expected = (block_size, word_count(block_size))
    if bitmaps.dtype != torch.int32 or bitmaps.shape[1:] != expected:
        raise ValueError(f"each bitmap must be int32 {expected}, got {bitmaps.dtype} {tuple(bitmaps.shape[1:])}")
    if bitmap_ids.shape[0] not in (0, count):
        raise ValueError(f"expected a bitmap id for each of {count} blocks, got {bitmap_ids.shape[0]}")
    check_range("bitmap ids", bitmap_ids, FULL, bitmaps.shape[0])
