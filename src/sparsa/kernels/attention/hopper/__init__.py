"""Attention on Hopper: Gluon kernels for wide tiles, and the portable kernels where those are quicker."""

import dataclasses
import functools
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from sparsa.kernels.attention import gpu
from sparsa.kernels.attention.gpu.arguments import alignment
from sparsa.kernels.attention.gpu.config import MOST_PACKED_QUERIES, grain_of
from sparsa.kernels.attention.hopper.config import BACKWARD, FORWARD, FORWARD_CANDIDATES, Config
from sparsa.kernels.attention.problem import Gradients, Problem
from sparsa.kernels.attention.tuning import describe_problem
from sparsa.runtime.backend import disable_hopper
from sparsa.runtime.tuning.trial import Candidate
from sparsa.runtime.tuning.tuner import named, tunable


def obstacle(problem: Problem) -> str | None:
    q, k, v, _, _, scoring = problem
    if q.dtype is not torch.bfloat16 and q.dtype is not torch.float16:
        return f"it takes bfloat16 and float16, got {q.dtype}"
    if q.shape[3] not in (64, 128, 256) or v.shape[3] != q.shape[3]:
        return f"it takes equal head sizes of 64, 128 or 256, got {q.shape[3]} and {v.shape[3]}"
    if scoring.bias is not None or scoring.relative is not None or scoring.activation != "softmax":
        return "it takes no bias, relative terms or activation other than softmax"
    if alignment(q, k, v) == 1:
        return f"it needs rows aligned to 16 bytes, got strides {q.stride()}, {k.stride()} and {v.stride()}"
    return gpu.obstacle(problem)


def rule(table: dict[tuple[int, int], Config], problem: Problem) -> Config | None:
    """None where the portable kernels serve."""
    _, _, q_len, size = problem.q.shape
    return table.get((size, grain_of(problem.support))) if q_len > MOST_PACKED_QUERIES else None


@functools.cache
def _launches() -> ModuleType:
    from sparsa.kernels.attention.hopper import launches

    return launches


def _ran(name: str, *arguments: Any) -> bool:
    try:
        getattr(_launches(), name)(*arguments)
    except (torch.OutOfMemoryError, torch.AcceleratorError):
        raise
    except Exception as error:  # Gluon's API is experimental, and fails in many ways when it changes.
        disable_hopper(error)
        return False
    return True


def _gluon_candidates(name: str, configs: list[Config], rule: Config | None) -> dict[str, Candidate]:
    others = [] if rule is None else [dataclasses.replace(rule, pieces=pieces) for pieces in (1, 8)]
    return named(getattr(_launches(), name), "gluon", [config for config in configs if config != rule] + others)


def _forward_candidates(problem: Problem, out: Tensor, lse: Tensor) -> dict[str, Candidate]:
    if problem.q.shape[2] <= MOST_PACKED_QUERIES or alignment(out) == 1:
        return gpu.forward_candidates(problem)
    configs = list(FORWARD_CANDIDATES[problem.q.shape[3]])
    return _gluon_candidates("forward", configs, rule(FORWARD, problem)) | gpu.forward_candidates(problem)


def _must_be_portable(grads: Gradients) -> bool:
    # Programs add to the queries' gradient in the order that they happen to run.
    return torch.are_deterministic_algorithms_enabled() or grads.alibi_slopes is not None


def _backward_candidates(problem: Problem, *arguments: Any) -> dict[str, Candidate]:
    if _must_be_portable(arguments[-1]):
        return gpu.backward_candidates(problem)
    configs = [config for (size, _), config in BACKWARD.items() if size == problem.q.shape[3]]
    return _gluon_candidates("backward", configs, rule(BACKWARD, problem)) | gpu.backward_candidates(problem)


@tunable("attention", describe_problem, _forward_candidates, written=(1, 2))
def forward(problem: Problem, out: Tensor, lse: Tensor) -> None:
    config = rule(FORWARD, problem)
    if config is None or alignment(out) == 1 or not _ran("forward", problem, out, lse, config):
        gpu.forward(problem, out, lse)


@tunable("attention backward", describe_problem, _backward_candidates, written=(5,))
def backward(
    problem: Problem, out: Tensor, lse: Tensor, grad_out: Tensor, grad_lse: Tensor | None, grads: Gradients
) -> None:
    config = None if _must_be_portable(grads) else rule(BACKWARD, problem)
    if config is None or not _ran("backward", problem, out, lse, grad_out, grad_lse, grads, config):
        gpu.backward(problem, out, lse, grad_out, grad_lse, grads)
