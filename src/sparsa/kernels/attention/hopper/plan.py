"""Which calls the Gluon kernels serve."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor

from sparsa.kernels.attention.hopper.config import BACKWARD, FORWARD, FORWARD_CANDIDATES, Config
from sparsa.kernels.attention.problem import Gradients, Problem, Results, alignment
from sparsa.kernels.attention.triton import plan as portable
from sparsa.kernels.attention.triton.config import MOST_PACKED_QUERIES, grain_of
from sparsa.kernels.attention.tuning import describe_problem
from sparsa.runtime.env import is_deterministic
from sparsa.runtime.gpu_launch import first_that_fits, gluon_module
from sparsa.runtime.tuning.trial import Candidate
from sparsa.runtime.tuning.tuner import named, tuned


def _rule(table: dict[tuple[int, int], Config], problem: Problem) -> Config | None:
    """None where the portable kernels serve."""
    _, _, q_len, size = problem.q.shape
    return table.get((size, grain_of(problem.support))) if q_len > MOST_PACKED_QUERIES else None


def _with_gluon(name: str, *arguments: Any, config: Config) -> None:
    getattr(gluon_module("sparsa.kernels.attention.hopper.launches"), name)(*arguments, config)


def _gluon_or(fallback: Callable[..., None], name: str, config: Config | None, *arguments: Any) -> None:
    attempts = [] if config is None else [functools.partial(_with_gluon, name, *arguments, config=config)]
    first_that_fits([*attempts, functools.partial(fallback, *arguments)])


def _gluon_candidates(name: str, configs: list[Config], rule: Config | None) -> dict[str, Candidate]:
    others = [] if rule is None else [dataclasses.replace(rule, items=items) for items in (1, 8)]
    return named(functools.partial(_with_gluon, name), "gluon", [one for one in configs if one != rule] + others)


def _forward(problem: Problem, out: Tensor, lse: Tensor) -> None:
    config = _rule(FORWARD, problem) if alignment(out) > 1 else None
    _gluon_or(portable.forward_with, "forward", config, problem, out, lse)


def _forward_candidates(problem: Problem, out: Tensor, lse: Tensor) -> dict[str, Candidate]:
    if problem.q.shape[2] <= MOST_PACKED_QUERIES or alignment(out) == 1:
        return portable.forward_candidates(problem)
    configs = list(FORWARD_CANDIDATES[problem.q.shape[3]])
    return _gluon_candidates("forward", configs, _rule(FORWARD, problem)) | portable.forward_candidates(problem)


def _must_be_portable(grads: Gradients) -> bool:
    # Programs add to the queries' gradient in the order that they happen to run.
    return grads.alibi_slopes is not None or is_deterministic()


def _backward(problem: Problem, results: Results, grads: Gradients) -> None:
    config = None if _must_be_portable(grads) else _rule(BACKWARD, problem)
    _gluon_or(portable.backward_with, "backward", config, problem, results, grads)


def _backward_candidates(problem: Problem, results: Results, grads: Gradients) -> dict[str, Candidate]:
    if _must_be_portable(grads):
        return portable.backward_candidates(problem)
    configs = [config for (size, _), config in BACKWARD.items() if size == problem.q.shape[3]]
    return _gluon_candidates("backward", configs, _rule(BACKWARD, problem)) | portable.backward_candidates(problem)


forward = tuned("attention", _forward, describe_problem, _forward_candidates, written=(1, 2))
backward = tuned("attention backward", _backward, describe_problem, _backward_candidates, written=(2,))
