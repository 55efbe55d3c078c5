"""Which calls the Gluon kernels serve, and with which configurations."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor

from sparsa.kernels.attention.hopper.config import (
    FORWARD,
    FUSED,
    LONG_ROWS,
    MOST_SUMMED_BYTES,
    PASSES,
    SHORT_ROWS,
    Config,
    size_class,
)
from sparsa.kernels.attention.problem import (
    Gradients,
    Problem,
    Results,
    alignment,
    looks_up_each_score,
    needs_remainder,
)
from sparsa.kernels.attention.triton import plan as portable
from sparsa.kernels.attention.triton.config import MOST_PACKED_QUERIES, grain_of
from sparsa.kernels.attention.tuning import describe_problem
from sparsa.runtime.env import is_deterministic
from sparsa.runtime.gpu_launch import first_that_fits, gluon_module
from sparsa.runtime.plan import observed
from sparsa.runtime.symbols import smaller
from sparsa.runtime.tuning.trial import Candidate
from sparsa.runtime.tuning.tuner import named, tuned
from sparsa.scores.expression import BOTH, QUERIES
from sparsa.support.outlook import typical_row

_SHORT = 8  # operations for each score


def _class_of(problem: Problem) -> int:
    return size_class(int(problem.k.shape[3]), int(problem.v.shape[3]))


def _row_length(problem: Problem) -> int:
    if (band := problem.support.diagonals()) is None:
        return observed(typical_row)(problem.support)
    return smaller(band[1] - band[0], problem.k.shape[2])


def _grain(problem: Problem) -> int:
    """0 for a few queries, which the portable kernels pack."""
    if problem.q.shape[2] <= MOST_PACKED_QUERIES:
        return 0
    grain, short = grain_of(problem.support), SHORT_ROWS.get(_class_of(problem), 0)
    return 64 if grain == 128 and _row_length(problem) < short else grain


def _with_gluon(name: str, *arguments: Any, config: Any) -> None:
    getattr(gluon_module("sparsa.kernels.attention.hopper.launches"), name)(*arguments, config)


def _gluon_or(fallback: Callable[..., None], name: str, configs: list[Any], *arguments: Any) -> None:
    """Features can take the last bytes of shared memory, so the best configuration has stand-ins."""
    attempts = [functools.partial(_with_gluon, name, *arguments, config=config) for config in configs]
    first_that_fits([*attempts, functools.partial(fallback, *arguments)])


def _roomy(problem: Problem, config: Config) -> Config:
    """Three programs on a multiprocessor leave too few registers for a long score function."""
    function = problem.scoring.function
    if function is None or not (function.program.has_joint_lookups or function.program.sides.count(BOTH) > _SHORT):
        return config
    return dataclasses.replace(config, programs=min(config.programs, 2))


def _forward_configs(problem: Problem, out: Tensor, grain: int) -> list[Config]:
    """The best first, and none where the portable kernels serve."""
    if problem.q.shape[2] <= MOST_PACKED_QUERIES or alignment(out) == 1 or grain < 64:
        return []
    return [_roomy(problem, FORWARD[_class_of(problem), grain])]


def _learns_by_queries(problem: Problem, grads: Gradients) -> bool:
    """Whether the score function has a gradient that only a pass with queries as rows can sum."""
    if (function := problem.scoring.function) is None or grads.captured is None:
        return False
    nodes = zip(function.program.nodes, function.program.sides, strict=True)
    return any(x.op == "lookup" and side & QUERIES and grads.captured[x.slot[0]] is not None for x, side in nodes)


def _backward_configs(problem: Problem, grads: Gradients, grain: int) -> list[tuple[Config, ...]]:
    if problem.q.shape[2] <= MOST_PACKED_QUERIES or grain < 64:
        return []
    passes, fused = PASSES[_class_of(problem), grain], FUSED.get(_class_of(problem))
    passes = tuple(_roomy(problem, config) for config in passes)
    if (_class_of(problem), grain) == (128, 128) and needs_remainder(problem):  # It takes the last of shared memory.
        passes = dataclasses.replace(passes[0], stages=2), passes[1]
    if looks_up_each_score(problem.scoring):  # The indices need the registers.
        return [tuple(dataclasses.replace(config, width=min(config.width, 64)) for config in passes)]
    if _learns_by_queries(problem, grads):
        return [passes]
    # The fused kernel's programs add to the queries' gradient in the order that they happen to run.
    if fused is None or grain < 128 or is_deterministic():
        return [passes]
    summed_bytes = 4 * problem.q.shape[2] * problem.q.shape[3]
    is_cached = problem.support.explicit is None or problem.order is not None or summed_bytes <= MOST_SUMMED_BYTES
    return [(fused,), passes] if _row_length(problem) >= LONG_ROWS and is_cached else [passes, (fused,)]


def _forward(problem: Problem, out: Tensor, lse: Tensor) -> None:
    configs = _forward_configs(problem, out, grain := _grain(problem))
    configs += _forward_configs(problem, out, 64) if grain == 128 else []
    _gluon_or(portable.forward_with, "forward", configs, problem, out, lse)


def _backward(problem: Problem, results: Results, grads: Gradients) -> None:
    configs = _backward_configs(problem, grads, grain := _grain(problem))
    configs += _backward_configs(problem, grads, 64) if grain == 128 else []
    _gluon_or(portable.backward_with, "backward", configs, problem, results, grads)


def _forward_candidates(problem: Problem, out: Tensor, lse: Tensor) -> dict[str, Candidate]:
    configs = [config for grain in (128, 64) for config in _forward_configs(problem, out, grain)]
    configs += [dataclasses.replace(config, items=items) for config in configs[:1] for items in (1, 8)]
    return named(functools.partial(_with_gluon, "forward"), "gluon", configs) | portable.forward_candidates(problem)


def _backward_candidates(problem: Problem, results: Results, grads: Gradients) -> dict[str, Candidate]:
    configs = [config for grain in (128, 64) for config in _backward_configs(problem, grads, grain)]
    others = portable.backward_candidates(problem)
    return named(functools.partial(_with_gluon, "backward"), "gluon", configs) | others


forward = tuned("attention", _forward, describe_problem, _forward_candidates, written=(1, 2))
backward = tuned("attention backward", _backward, describe_problem, _backward_candidates, written=(2,))
