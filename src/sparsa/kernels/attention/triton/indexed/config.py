"""The shapes of the indexed kernels. They follow the portable kernels' rules, and have not been tuned on a GPU."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from sparsa.kernels.attention.problem import Problem
from sparsa.kernels.attention.triton.config import head_shape
from sparsa.kernels.attention.triton.schedule import greatest_divisor, packable_heads
from sparsa.runtime.symbols import smaller


@dataclass(frozen=True)
class Config:
    lanes: int  # each a query in one head
    columns: int  # keys in one step
    warps: int = 4
    stages: int = 2
    height: int = 1  # queries in a row
    run: int = 0  # keys from each start in a row's list; 0 where the band gives them
    page: int = 0  # 0 without a page table
    masked: bool = False  # The mask has a predicate.
    latent: bool = False  # The values are the keys' first features.
    splits: bool = False  # Rows share their keys out between programs.


def _power_of_two(count: int) -> int:
    return 1 << int((count - 1).bit_length())


def _row_bytes(problem: Problem) -> int:
    return head_shape(max(problem.q.shape[3], problem.v.shape[3]), 1).padded * problem.q.element_size()


def limits(problem: Problem, is_backward: bool = False) -> Iterator[Config]:
    """The most lanes and columns that suit the head size, then ever fewer for a card that they do not fit."""
    size = _row_bytes(problem) * (2 if is_backward else 1)
    if problem.q.element_size() != 4 and not is_backward:
        config = Config(128, 64, stages=3) if size <= 256 else Config(64, 32)
    elif size <= 512:
        config = Config(64 if size <= 256 else 32, 64)
    else:  # More lanes would spill most of their registers.
        config = Config(32 if is_backward and size <= 1024 else 16, 16, stages=1)
    yield config
    while config.lanes > 16 or config.columns > 16:
        name = "lanes" if config.lanes >= config.columns else "columns"
        yield (config := replace(config, **{name: getattr(config, name) // 2}))


def for_rows(problem: Problem, limit: Config, most_queries: int) -> tuple[Config, int]:
    """The configuration, and the heads in a row. Heads fill the lanes first, because they never lengthen a row."""
    heads = int(greatest_divisor(packable_heads(problem), limit.lanes))
    height = _power_of_two(smaller(most_queries, limit.lanes // _power_of_two(heads)))
    return with_warps(problem, replace(limit, lanes=max(16, _power_of_two(heads) * height), height=height)), heads


def with_warps(problem: Problem, config: Config) -> Config:
    return replace(config, warps=8 if config.lanes * _row_bytes(problem) >= 32768 else 4)
