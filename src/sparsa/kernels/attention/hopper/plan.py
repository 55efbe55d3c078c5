"""Which calls the Gluon kernels serve, and with which configurations."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor

from sparsa.kernels.attention.hopper.config import FORWARD, FUSED, PASSES, Config, size_class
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
from sparsa.runtime.tuning.trial import Candidate
from sparsa.runtime.tuning.tuner import named, tuned
from sparsa.scores.expression import QUERIES


def _class_of(problem: Problem) -> int:
    return size_class(int(problem.k.shape[3]), int(problem.v.shape[3]))


def _with_gluon(name: str, *arguments: Any, config: Any) -> None:
    getattr(gluon_module("sparsa.kernels.attention.hopper.launches"), name)(*arguments, config)


def _stepping_down(configs: list[Any]) -> list[Any]:
    """The best, and then the same in less shared memory, of which a score function can need a little more."""
    if not configs or isinstance(configs[0], Config):
        return [*configs[:1], *(config.leaner for config in configs[:1])]
    best = configs[0]
    return [(*(config.leaner for config in best[:count]), *best[count:]) for count in range(len(best) + 1)]


def _gluon_or(fallback: Callable[..., None], name: str, configs: list[Any], *arguments: Any) -> None:
    attempts = [functools.partial(_with_gluon, name, *arguments, config=config) for config in _stepping_down(configs)]
    first_that_fits([*attempts, functools.partial(fallback, *arguments)])


def _forward_configs(problem: Problem, out: Tensor, grain: int) -> list[Config]:
    """The best first, and none where the portable kernels serve."""
    if problem.q.shape[2] <= MOST_PACKED_QUERIES or alignment(out) == 1 or grain < 64:
        return []
    return [FORWARD[_class_of(problem), grain]]


def _learns_by_queries(problem: Problem, grads: Gradients) -> bool:
    """Whether the score function has a gradient that only a pass with queries as rows can sum."""
    if (function := problem.scoring.function) is None or grads.captured is None:
        return False
    nodes = zip(function.program.nodes, function.program.sides, strict=True)
    return any(x.op == "lookup" and side & QUERIES and grads.captured[x.slot[0]] is not None for x, side in nodes)


def _backward_configs(problem: Problem, grads: Gradients, grain: int) -> list[tuple[Config, ...]]:
    if problem.q.shape[2] <= MOST_PACKED_QUERIES or grain < 64:
        return []
    key = _class_of(problem), grain
    passes, fused = PASSES[key], FUSED.get(key)
    if looks_up_each_score(problem.scoring):  # The indices need the registers.
        passes = tuple(dataclasses.replace(config, held=False) for config in passes)
    if key == (128, 128) and needs_remainder(problem):
        passes = passes[0].leaner, passes[1]
    if _learns_by_queries(problem, grads):
        return [passes]
    # The fused kernel's programs add to the queries' gradient in the order that they happen to run.
    if fused is None or is_deterministic() or (fused.groups == 1 and max(problem.k.shape[3], problem.v.shape[3]) <= 96):
        return [passes]
    return [(fused,), passes]


def _forward(problem: Problem, out: Tensor, lse: Tensor) -> None:
    configs = _forward_configs(problem, out, grain_of(problem.support))
    _gluon_or(portable.forward_with, "forward", configs, problem, out, lse)


def _backward(problem: Problem, results: Results, grads: Gradients) -> None:
    configs = _backward_configs(problem, grads, grain_of(problem.support))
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
