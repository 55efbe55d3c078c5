"""The rules that choose tile shapes and launch options for the portable kernels."""

import functools
from dataclasses import dataclass, replace

import torch

from sparsa.pattern.support import Support
from sparsa.runtime.backend import is_hopper

MOST_PACKED_QUERIES = 16
# The time of one entry of a tile, by the tile's side, relative to the largest. Side 1 is 16 rows by single columns.
_ENTRY_COST = {128: 1.0, 64: 1.4, 32: 2.2, 16: 4.0, 1: 5.0}


@dataclass(frozen=True)
class Config:
    """One kernel's tiles and launch options."""

    height: int
    width: int
    gather: int = 1  # Tiles taken together in a step; more than one needs a width of at most 32.
    warps: int = 4
    stages: int = 2
    packed: int = 0  # If not 0, an item has this many lanes, filled with the queries of several heads.
    pieces: int = 3  # Long rows are cut until each processor has about this many items.
    plain: bool = False  # Gathered tiles need no mask. The schedule decides.


@dataclass(frozen=True, eq=False)
class HeadShape:
    size: int
    padded: int
    align: int  # Every stride is a multiple of it.


@functools.cache
def head_shape(size: int, align: int) -> HeadShape:
    return HeadShape(size, max(16, 1 << (size - 1).bit_length()), align)


@functools.cache
def with_plain_tiles(config: Config) -> Config:
    return replace(config, plain=True)


def grain_of(support: Support) -> int:
    """The side of the tiles that cover the mask most cheaply, whatever blocks it is stored in."""
    return 128 if support.explicit is None else support.cached("grain", lambda: _cheapest_grain(support))


def _cheapest_grain(support: Support) -> int:
    assert support.explicit is not None
    size, partial = support.explicit.block_size, support.explicit._bitmaps.shape[0] > 0
    finest = 1 if size < 16 else 16 if partial else size

    def cost(side: int) -> float:
        height = max(side, 16)
        return support.tile_count(height, side) * height * side * _ENTRY_COST[side]

    return min((side for side in _ENTRY_COST if side >= finest), key=cost)


def _gathering(grain: int, row_bytes: int) -> Config:
    """One warp walks a row of small blocks. Wide heads take fewer columns at a time, to stay in registers."""
    height = max(grain, 16)
    if row_bytes > 512:
        return Config(16, min(grain, 16), 16 // min(grain, 16), 4, 1)
    columns = max(grain, 16 if grain == 16 else 32)
    warps = max(1, min(4, height * row_bytes // 4096))
    return Config(height, grain, columns // grain, warps, 3 if row_bytes < 512 else 2)


@functools.cache
def choose_config(kernel: str, grain: int, head: int, element: int, heavy: bool, device: torch.device) -> Config:
    """For "forward", "queries" or "keys". `head` is padded, `element` is in bytes, and `heavy` is a looked-up addend.

    Tuned on an H100. Elsewhere, every choice stays within 99 KB of shared memory.
    """
    row_bytes = head * element
    if grain <= 32:
        return _gathering(grain, row_bytes if kernel == "forward" else 2 * row_bytes)
    if element == 4:
        side = 32 if head <= 128 else 16
        return Config(64, 32) if head <= 64 else Config(32 if kernel == "forward" else side, side, stages=1)
    if head == 256:
        if kernel == "forward":
            return Config(64, 32)
        return Config(64, 32, warps=8, stages=1) if is_hopper(device) else Config(32, 32, stages=1)
    if heavy:
        return Config(64, 32, stages=1)
    stages = 3 if head <= 64 or is_hopper(device) else 2
    if kernel == "forward":
        return Config(128, 64, warps=8, stages=stages) if grain == 128 else Config(64, 64, stages=stages)
    return Config(64, 64, stages=stages if head <= 64 else 2)


@functools.cache
def packed_config(grain: int, head: int, element: int, lanes: int) -> Config:
    """For a few queries, where reading the keys and values is all that counts."""
    columns = max(16, min(64, 16384 // (head * element)))
    width = min(grain, columns)
    return Config(MOST_PACKED_QUERIES, width, columns // width, 4, 3 if element == 2 else 2, packed=lanes)
