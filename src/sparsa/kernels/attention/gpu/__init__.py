"""Attention on any GPU that Triton serves. The Hopper back end shares its schedules, masking and scoring."""

import torch
from torch import Tensor

from sparsa.kernels.attention import reference
from sparsa.kernels.attention.gpu import demands
from sparsa.kernels.attention.gpu.arguments import alignment, tokens
from sparsa.kernels.attention.gpu.backward_kernel import AddendGradients, differentiate_keys, differentiate_queries
from sparsa.kernels.attention.gpu.candidates import alternatives
from sparsa.kernels.attention.gpu.config import (
    MOST_PACKED_QUERIES,
    Config,
    choose_config,
    grain_of,
    head_shape,
    packed_config,
    with_plain_tiles,
)
from sparsa.kernels.attention.gpu.features import describe, places_of
from sparsa.kernels.attention.gpu.forward_kernel import attend
from sparsa.kernels.attention.gpu.merge import merge, scratch_for
from sparsa.kernels.attention.gpu.schedule import Schedule
from sparsa.kernels.attention.problem import Gradients, Problem
from sparsa.kernels.attention.tuning import describe_problem
from sparsa.runtime.launch import launch_known, multiprocessors
from sparsa.runtime.tuning.trial import Candidate
from sparsa.runtime.tuning.tuner import named, tunable

_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_LONGEST = 2**30 - 256  # so that the sum of two positions fits 32 bits


def obstacle(problem: Problem) -> str | None:
    q, k, v = problem[:3]
    if q.dtype not in _DTYPES:
        return f"it takes float32, bfloat16 and float16, got {q.dtype}"
    if max(q.shape[3], v.shape[3]) > 256:
        return f"it takes head sizes up to 256, got {q.shape[3]} and {v.shape[3]}"
    if max(q.shape[2], k.shape[2], q.stride(2), k.stride(2), v.stride(2)) > _LONGEST:
        return f"it takes lengths and token strides up to {_LONGEST}, got lengths {q.shape[2]} and {k.shape[2]}"
    return None


def rule(kernel: str, problem: Problem) -> Config:
    """The configuration for "forward", "queries" or "keys"."""
    q, scoring = problem.q, problem.scoring
    grain, head = grain_of(problem.support), head_shape(max(q.shape[3], problem.v.shape[3]), 1).padded
    if kernel == "forward" and q.shape[2] <= MOST_PACKED_QUERIES:
        many = q.shape[2] * demands.sharers(problem) > 16 and head * q.element_size() <= 256
        return packed_config(grain, head, q.element_size(), 64 if many else 16)
    heavy = scoring.bias is not None or scoring.relative is not None
    return choose_config(kernel, grain, head, q.element_size(), heavy, q.device)


def _processors(config: Config, device: torch.device) -> int:
    return multiprocessors(device) * max(1, 8 // config.warps)


def _for_schedule(config: Config, schedule: Schedule) -> Config:
    return with_plain_tiles(config) if config.gather > 1 and schedule.plain else config


def forward_candidates(problem: Problem, *_: object) -> dict[str, Candidate]:
    config = rule("forward", problem)
    return named(forward, "portable", [config, *alternatives(config)])


def backward_candidates(problem: Problem, *_: object) -> dict[str, Candidate]:
    """Each varies one of the two kernels."""
    queries, keys = rule("queries", problem), rule("keys", problem)
    pairs = [(other, keys) for other in alternatives(queries)] + [(queries, other) for other in alternatives(keys)]
    return named(backward, "portable", [(queries, keys), *pairs], "configs")


@tunable("attention", describe_problem, forward_candidates, written=(1, 2))
def forward(problem: Problem, out: Tensor, lse: Tensor, *, config: Config | None = None) -> None:
    q, k, v = problem[:3]
    config, device, members = config or rule("forward", problem), q.device, 1
    if config.packed:
        sharers = demands.sharers(problem)
        members = next(n for n in range(min(sharers, config.packed // q.shape[2]), 0, -1) if sharers % n == 0)
    processors = _processors(config, device)
    schedule = demands.by_queries(
        problem, config.height, config.width, config.gather, processors, config.pieces, members
    )
    config, align = _for_schedule(config, schedule), alignment(q, k, v, out)
    scores, features, key = describe(problem)
    shapes = head_shape(q.shape[3], align), head_shape(v.shape[3], align)
    scratch, target = scratch_for(schedule, config.packed or config.height, shapes[1], lse), tokens(out, align)
    known = key and align > 1 and lse.data_ptr() % 16 == 0
    launch_known(
        attend, (key, config, shapes) if known else None, device, schedule.programs,
        tokens(q, align), tokens(k, align), tokens(v, align), target, lse, scratch, schedule.walk, scores,
        features, config, *shapes, num_warps=config.warps, num_stages=config.stages,
    )  # fmt: skip
    weighted = features.activation == "softmax"
    merge(schedule, scratch, target, shapes[1], lse if weighted else None, scores.sinks, config.packed > 0)


def adds_atomically(grads: Gradients) -> bool:
    return grads.bias is not None or grads.projected is not None or grads.alibi_slopes is not None


@tunable("attention backward", describe_problem, backward_candidates, written=(5,))
def backward(
    problem: Problem,
    out: Tensor,
    lse: Tensor,
    grad_out: Tensor,
    grad_lse: Tensor | None,
    grads: Gradients,
    *,
    configs: tuple[Config, Config] | None = None,
) -> None:
    if adds_atomically(grads) and torch.are_deterministic_algorithms_enabled():
        return reference.backward(problem, out, lse, grad_out, grad_lse, grads)
    q, k, v = problem[:3]
    if grad_out.stride(3) != 1 or grad_out.stride(2) > _LONGEST:
        grad_out = grad_out.new_empty(grad_out.shape).copy_(grad_out)
    for_queries, for_keys = configs or (rule("queries", problem), rule("keys", problem))
    scores, features, key = describe(problem)
    device, corrections = q.device, torch.empty_like(lse)
    with demands.key_gradients(problem, grads) as (grad_k, grad_v):
        tensors = q, k, v, out, grad_out, grads.q, grad_k, grad_v
        align = alignment(*tensors)
        *inputs, outputs, incoming, d_queries, d_keys, d_values = (tokens(x, align) for x in tensors)
        shapes = head_shape(q.shape[3], align), head_shape(v.shape[3], align)
        known = key and align > 1 and lse.data_ptr() % 16 == 0 and grad_lse is None and not adds_atomically(grads)

        config = for_queries
        schedule = demands.by_queries(
            problem, config.height, config.width, config.gather, _processors(config, device), config.pieces
        )
        config, scratch = _for_schedule(config, schedule), scratch_for(schedule, config.height, shapes[0], corrections)
        places = None if grads.bias is None else places_of(grads.bias)
        launch_known(
            differentiate_queries, (key, config, shapes) if known else None, device, schedule.programs,
            *inputs, outputs, incoming, d_queries, lse, grad_lse, corrections, scratch,
            AddendGradients(grads.bias, places, grads.projected, grads.alibi_slopes), schedule.walk, scores,
            features, config, *shapes, num_warps=config.warps, num_stages=config.stages,
        )  # fmt: skip
        merge(schedule, scratch, d_queries, shapes[0])

        config = for_keys
        schedule = demands.by_keys(
            problem, config.height, config.width, config.gather, _processors(config, device), config.pieces, False
        )
        config = _for_schedule(config, schedule)
        scratches = [scratch_for(schedule, config.height, shape, corrections) for shape in shapes]
        launch_known(
            differentiate_keys, (key, config, shapes) if known else None, device, schedule.programs,
            *inputs, incoming, d_keys, d_values, lse, corrections, *scratches, schedule.walk, scores,
            features, config, *shapes, num_warps=config.warps, num_stages=config.stages,
        )  # fmt: skip
        for scratch, target, shape in zip(scratches, (d_keys, d_values), shapes, strict=True):
            merge(schedule, scratch, target, shape)
