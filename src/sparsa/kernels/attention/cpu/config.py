"""How the C++ kernel tiles a mask, and shares the work between threads."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from sparsa.kernels.attention.problem import Problem
from sparsa.pattern.validate import ceil_div
from sparsa.runtime.plan import observed
from sparsa.runtime.tables import derived
from sparsa.support.support import Support
from sparsa.support.tiles import Tiles

TILE_WIDTH = 32
MAX_LANES = 64
_MIN_HEIGHT = 16
_MOST_DECODING_HEADS = 8
# Costs, in units of one vector of queries against one key; fitted with AVX-512 at head size 64.
_KEY_COST = 0.35
_ENTRY_COST = 0.3
_ENTRY_VECTOR_COST = 0.2
_MIN_KEYS_PER_SPLIT = 256
_MOST_PARTIAL_ROWS = 1 << 14
_SCRATCH_BYTES = 1 << 30


class Survey(NamedTuple):
    """What a sample of the tiles holds, scaled up to all of them."""

    entries: float
    keys: float
    vectors: float
    lanes_per_vector: float


class Config(NamedTuple):
    """A tile is `height` queries in each of `heads_per_tile` heads. `by_entry` computes kept entries one by one."""

    height: int
    heads_per_tile: int = 1
    by_entry: bool = False


@derived
def tiles_for(support: Support, height: int) -> tuple[Tiles, int]:
    """The support's tiles, contiguous and on the host, and how many the longest row has."""
    tiles = support.tiles(height, TILE_WIDTH)
    fields: list[Any] = [field.cpu().contiguous() if isinstance(field, Tensor) else field for field in tiles]
    return Tiles(*fields), int(tiles.row_offsets.diff().max())


def heads_sharing(problem: Problem) -> int:
    """How many neighbouring heads have the same keys and the same mask, and so can be in one tile."""
    heads = problem.q.shape[1]
    return math.gcd(heads // problem.k.shape[1], heads // problem.mask_lead[1])


def _is_scattered(support: Support) -> bool:
    """Whether small blocks lie so far apart that taller tiles would share no keys, and only have larger bitmaps."""
    pattern = support.explicit
    if pattern is None or pattern.block_size >= _MIN_HEIGHT:
        return False
    return pattern.nnz * pattern.block_size**2 * MAX_LANES < math.prod(pattern.shape)


def choose_config(support: Support, sharing: int, survey: Callable[[Config], Survey]) -> Config:
    """The tallest tiles, unless shorter ones or single entries waste so much less that they are quicker."""
    q_len = support.shape[-2]
    if q_len == 1 and sharing <= _MOST_DECODING_HEADS:  # A new length at each step would not repay a survey.
        return Config(1, sharing, True)
    height = min(MAX_LANES, 1 << (q_len - 1).bit_length())
    if _is_scattered(support):
        height = min(height, _MIN_HEIGHT)
    costs: dict[Config, float] = {}
    while True:
        heads = _heads_per_tile(height, q_len, sharing)
        found = survey(Config(height, heads))
        fixed = found.keys * _KEY_COST
        costs[Config(height, heads)] = fixed + found.vectors
        costs[Config(height, heads, True)] = fixed + found.vectors * _ENTRY_VECTOR_COST + found.entries * _ENTRY_COST
        if height <= _MIN_HEIGHT or found.entries >= 0.75 * found.vectors * found.lanes_per_vector:
            return min(costs, key=costs.__getitem__)
        height //= 2


def cached_config(q_len: int, sharing: int) -> Config:
    """For queries that take a few rows of the mask's tallest tiles."""
    heads = _heads_per_tile(MAX_LANES, q_len, sharing)
    return Config(MAX_LANES, heads, q_len * heads <= _MOST_DECODING_HEADS)


def candidates(problem: Problem) -> list[Config]:
    """What the tuner tries."""
    q_len, sharing = problem.q.shape[2], heads_sharing(problem)
    heights = sorted({min(height, 1 << (q_len - 1).bit_length()) for height in (_MIN_HEIGHT, 32, MAX_LANES)})
    configs = [Config(height, _heads_per_tile(height, q_len, sharing)) for height in heights]
    return [*configs, configs[0]._replace(by_entry=True)]


def _heads_per_tile(height: int, q_len: int, sharing: int) -> int:
    most_heads = min(sharing, MAX_LANES // min(height, q_len))
    return next(count for count in range(most_heads, 0, -1) if sharing % count == 0)


@observed
def key_splits(all_tiles: int, longest_row: int, queries: int, threads: int) -> int:
    """Into how many ranges the forward pass cuts each row's keys, so that no task is a large share of a thread's."""
    if threads == 1:
        return 1
    wanted = ceil_div(4 * threads * longest_row, max(all_tiles, 1))
    return max(1, min(wanted, longest_row * TILE_WIDTH // _MIN_KEYS_PER_SPLIT, _MOST_PARTIAL_ROWS // queries))


@observed
def backward_waves(independent_heads: int, tile_rows: int, slot_bytes: int, threads: int) -> tuple[int, int]:
    """Into how many parts each key head's queries are cut, and how many key heads run between two barriers.

    Each part sums its own copy of the keys' gradients, so the fewest parts that keep the threads busy are best.
    """

    def busy_share(parts: int) -> float:
        return independent_heads * parts / threads / ceil_div(independent_heads, threads // parts)

    choices = [1] + [
        parts
        for parts in range(2, min(threads, tile_rows) + 1)
        if min(independent_heads, threads // parts) * parts * slot_bytes <= _SCRATCH_BYTES or parts == 2
    ]
    parts = max(choices, key=lambda parts: min(busy_share(parts), 0.8))
    return parts, independent_heads if parts == 1 else min(independent_heads, threads // parts)
