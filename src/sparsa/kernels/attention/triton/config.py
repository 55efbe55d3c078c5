"""The rules that choose tile shapes and launch options for the portable kernels."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch

from sparsa.kernels.attention.problem import ENTRY_COST
from sparsa.runtime.env import is_hopper
from sparsa.runtime.plan import observed
from sparsa.runtime.tables import derived
from sparsa.support.lowering import planned_grain
from sparsa.support.support import Support

MOST_PACKED_QUERIES = 16


@dataclass(frozen=True)
class Config:
    """One kernel's tiles and launch options."""

    height: int
    width: int
    gather: int = 1  # Tiles taken together in a step; more than one needs a width of at most 32.
    warps: int = 4
    stages: int = 2
    packed: int = 0  # If not 0, an item has this many lanes, filled with the queries of several heads.
    items: int = 3  # Long rows are split until each processor has about this many.
    plain: bool = False  # Gathered tiles need no mask. The schedule decides.


@dataclass(frozen=True)
class HeadShape:
    size: int
    padded: int
    align: int  # Every stride is a multiple of it.


def head_shape(size: int, align: int) -> HeadShape:
    return HeadShape(int(size), max(16, 1 << (int(size) - 1).bit_length()), align)


def grain_of(support: Support) -> int:
    """The side of the tiles that cover the mask most cheaply, whatever blocks it is stored in."""
    if grain := int(observed(planned_grain)(support)):
        return grain
    return 128 if support.explicit is None else int(_cheapest_grain(support))


@derived
def _cheapest_grain(support: Support) -> int:
    assert support.explicit is not None
    size, partial = support.explicit.block_size, support.explicit._bitmaps.shape[0] > 0
    finest = 1 if size < 16 else 16 if partial else size

    def cost(side: int) -> float:
        height = max(side, 16)
        return support.tile_count(height, side) * height * side * ENTRY_COST[side]

    return min((side for side in ENTRY_COST if side >= finest), key=cost)


def _gathering(grain: int, row_bytes: int) -> Config:
    """One warp walks a row of small blocks. Wide heads take fewer columns at a time, to stay in registers."""
    height = max(grain, 16)
    if row_bytes > 512:
        return Config(16, min(grain, 16), 16 // min(grain, 16), 4, 1)
    columns = max(grain, 16 if grain == 16 else 32)
    warps = max(1, min(4, height * row_bytes // 4096))
    return Config(height, grain, columns // grain, warps, 3 if row_bytes < 512 else 2)


def choose_config(kernel: str, grain: int, head: int, element: int, looks_up: bool, device: torch.device) -> Config:
    """For "forward", "queries" or "keys". Tuned on an H100.

    `head` is the padded head size and `element` is in bytes. With `looks_up`, a bias or relative terms are loaded for
    each score, which takes registers.
    """
    row_bytes = head * element
    if grain <= 32:
        return _gathering(grain, row_bytes if kernel == "forward" else 2 * row_bytes)
    if head > 256:
        return Config(32 if kernel != "keys" or head == 512 else 16, 16 if head > 512 else 32, warps=8, stages=1)
    if element == 4:
        side = 32 if head <= 128 else 16
        return Config(64, 32) if head <= 64 else Config(32 if kernel == "forward" else side, side, stages=1)
    if head == 256:
        if kernel == "forward":
            return Config(64, 32)
        return Config(64, 32, warps=8, stages=1) if is_hopper(device) else Config(32, 32, stages=1)
    if looks_up:
        return Config(64, 32, stages=1)
    stages = 3 if head <= 64 or is_hopper(device) else 2
    if kernel == "forward":
        return Config(128, 64, warps=8, stages=stages) if grain == 128 else Config(64, 64, stages=stages)
    return Config(64, 64, stages=stages if head <= 64 else 2)


def packed_config(grain: int, head: int, element: int, lanes: int) -> Config:
    """For a few queries, where reading the keys and values is all that counts."""
    columns = max(16, min(64, 16384 // (head * element)))
    width = min(grain, columns)
    return Config(MOST_PACKED_QUERIES, width, columns // width, 4, 3 if element == 2 else 2, packed=lanes)


def stepping_down(config: Config) -> Iterator[Config]:
    """The configuration, then ever smaller ones for a card that it does not fit."""
    while True:
        yield config
        if config.packed > 16:
            config = replace(config, packed=config.packed // 2)
        elif config.height > max(16, config.width * config.gather):
            config = replace(config, height=config.height // 2, warps=min(config.warps, 4))
        elif config.width * config.gather > 16 and config.gather > 1:
            config = replace(config, gather=config.gather // 2)
        elif config.width > 16:
            config = replace(config, width=config.width // 2)
        else:
            return


def alternatives(rule: Config) -> list[Config]:
    """What the tuner tries besides the rule's configuration."""
    if rule.packed:
        found = [replace(rule, warps=2), replace(rule, stages=2), replace(rule, stages=4)]
    elif rule.gather > 1 or rule.height == rule.width <= 32:
        found = [replace(rule, stages=2), replace(rule, stages=4), replace(rule, gather=2 * rule.gather)]
        found += [replace(rule, warps=2 * rule.warps), Config(64, 64)]
    else:
        found = [Config(64, width, stages=stages) for width, stages in ((32, 1), (32, 3), (64, 2), (64, 3))]
        found += [Config(128, 64, warps=8, stages=2), Config(32, 32, warps=2)]
    return [config for config in found if config != rule] + [replace(rule, items=items) for items in (1, 8)]
