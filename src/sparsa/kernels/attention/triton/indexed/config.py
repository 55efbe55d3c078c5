"""The shapes of the indexed kernels. Those for half precision were tuned on an H100, at head size 128."""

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
    registers: int | None = None
    shares: int = 4  # programs for each multiprocessor, where rows are split
    height: int = 1  # queries in a row
    run: int = 0  # keys from each start in a row's list; 0 where the band gives them
    page: int = 0  # 0 without a page table
    masked: bool = False  # The mask has a predicate.
    latent: bool = False  # The values are the keys' first features.
    by_position: bool = False  # The lists belong to the mask, and not to the call.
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


def _is_tuned(problem: Problem) -> bool:
    """Anything more would spill under a bound on its registers."""
    return problem.q.element_size() == 2 and _row_bytes(problem) <= 256 and problem.scoring.function is None


def for_rows(problem: Problem, limit: Config, most_queries: int) -> tuple[Config, int]:
    """The configuration, and the heads in a row. Heads fill the lanes first, because they never lengthen a row."""
    heads = int(greatest_divisor(packable_heads(problem), limit.lanes))
    height = _power_of_two(smaller(most_queries, limit.lanes // _power_of_two(heads)))
    return _with_warps(problem, replace(limit, lanes=max(16, _power_of_two(heads) * height), height=height)), heads


def for_few_rows(problem: Problem, config: Config) -> Config:
    """The programs that fit a multiprocessor must divide its shares, or some would start late."""
    return replace(config, shares=3, registers=168) if _is_tuned(problem) and config.lanes == 16 else config


def for_many_rows(problem: Problem, config: Config, is_backward: bool = False) -> Config:
    """Rows that fill a GPU unsplit are bound by L2, and go quickest in many small programs."""
    if not (_is_tuned(problem) and config.lanes == 16):
        return config
    config = replace(config, columns=min(config.columns, 32), stages=2)
    return (
        replace(config, registers=128) if is_backward else replace(config, warps=1 + bool(config.masked or config.page))
    )


def for_blocks(problem: Problem, limit: Config, run: int, is_backward: bool = False) -> Config:
    config = replace(limit, columns=min(limit.columns, _power_of_two(run)), run=run)
    if _is_tuned(problem) and is_backward:
        config = replace(config, stages=3)
    elif _is_tuned(problem):
        config = replace(config, lanes=min(config.lanes, 64), stages=1, registers=128)
    return _with_warps(problem, config)


def _with_warps(problem: Problem, config: Config) -> Config:
    return replace(config, warps=8 if config.lanes * _row_bytes(problem) >= 32768 else 4)
