"""Plans for the portable kernels."""

import functools
from collections.abc import Callable
from dataclasses import replace

from torch import Tensor

from sparsa.kernels.attention.problem import LONGEST, Gradients, Problem, Results, alignment, looks_up_each_score
from sparsa.kernels.attention.triton import demands
from sparsa.kernels.attention.triton.arguments import tokens
from sparsa.kernels.attention.triton.backward_kernel import AddendGradients, attn_bwd_dkdv, attn_bwd_dq
from sparsa.kernels.attention.triton.combine import combine, scratch_for
from sparsa.kernels.attention.triton.config import (
    MOST_PACKED_QUERIES,
    Config,
    alternatives,
    choose_config,
    grain_of,
    head_shape,
    packed_config,
    stepping_down,
)
from sparsa.kernels.attention.triton.features import describe, places_of
from sparsa.kernels.attention.triton.forward_kernel import attn_fwd
from sparsa.kernels.attention.triton.function import summing
from sparsa.kernels.attention.triton.schedule import Schedule, greatest_divisor, packable_heads
from sparsa.kernels.attention.tuning import describe_problem
from sparsa.runtime.env import card_of, is_hopper
from sparsa.runtime.gpu_launch import first_that_fits, launch
from sparsa.runtime.tuning.trial import Candidate
from sparsa.runtime.tuning.tuner import named, tuned


def rule(kernel: str, problem: Problem) -> Config:
    """The configuration for "forward", "queries" or "keys"."""
    q, scoring = problem.q, problem.scoring
    grain = 128 if demands.skips_a_gap(problem) else grain_of(problem.support)
    head = head_shape(max(q.shape[3], problem.v.shape[3]), 1).padded
    if kernel == "forward" and q.shape[2] <= MOST_PACKED_QUERIES:
        many = q.shape[2] * packable_heads(problem) > 16 and head * q.element_size() <= 256
        return packed_config(grain, head, q.element_size(), 64 if many else 16)
    looks_up = scoring.bias is not None or scoring.relative is not None or looks_up_each_score(scoring)
    return choose_config(kernel, grain, head, q.element_size(), looks_up, q.device)


def _tiling(config: Config, q: Tensor) -> dict[str, int]:
    processors = card_of(q.device).processors * max(1, 8 // config.warps)
    return {name: getattr(config, name) for name in ("height", "width", "gather", "items")} | {"processors": processors}


def _launch(
    kernel: object, schedule: Schedule, config: Config, problem: Problem, align: int, *arguments: object
) -> None:
    shapes = head_shape(problem.q.shape[3], align), head_shape(problem.v.shape[3], align)
    config = replace(config, plain=config.gather > 1 and schedule.plain)
    if schedule.looks_up and config.height >= 64 and shapes[1].padded > 64 and is_hopper(problem.q.device):
        config = replace(config, stages=1)  # Triton 3.6 fails to pipeline this loop, and prints the whole kernel.
    launch(
        kernel, schedule.walk.programs, *arguments, schedule.walk, *describe(problem), config, *shapes,
        num_warps=config.warps, num_stages=config.stages,
    )  # fmt: skip


def _fitting(plan: Callable[[Config], None], config: Config) -> None:
    first_that_fits(functools.partial(plan, smaller) for smaller in stepping_down(config))


def forward_with(problem: Problem, out: Tensor, lse: Tensor, config: Config | None = None) -> None:
    (q, k, v), scoring, align = problem[:3], problem.scoring, alignment(*problem[:3], out)
    shape, target = head_shape(v.shape[3], align), tokens(out, align, problem.order)

    def plan(config: Config) -> None:
        packed_heads = 1
        if config.packed and (packed_heads := packable_heads(problem)) * q.shape[2] > config.packed:
            packed_heads = greatest_divisor(packed_heads, config.packed // q.shape[2])
        schedule = demands.by_queries(problem, packed_heads, **_tiling(config, q))
        scratch = scratch_for(schedule, config.packed or config.height, shape, lse)
        inputs = (tokens(x, align, problem.order) for x in (q, k, v))
        _launch(attn_fwd, schedule, config, problem, align, *inputs, target, lse[0], lse[1], scratch)
        weights = lse if scoring.activation == "softmax" else None
        combine(schedule, scratch, target, shape, weights, scoring.sinks, config.packed > 0)

    _fitting(plan, config or rule("forward", problem))


def backward_with(
    problem: Problem, results: Results, grads: Gradients, configs: tuple[Config, Config] | None = None
) -> None:
    (q, k, v), (out, lse, grad_out, grad_lse) = problem[:3], results
    if grad_out.stride(3) != 1 or grad_out.stride(2) > LONGEST:
        grad_out = grad_out.new_empty(grad_out.shape).copy_(grad_out)
    deltas = lse.new_empty(lse.shape[1:])
    with demands.key_gradients(problem, grads) as (grad_k, grad_v), summing(problem, grads) as problem:
        tensors = q, k, v, out, grad_out, grads.q, grad_k, grad_v
        align = alignment(*tensors)
        *inputs, outputs, incoming, d_queries, d_keys, d_values = (tokens(x, align, problem.order) for x in tensors)
        shapes = head_shape(q.shape[3], align), head_shape(v.shape[3], align)

        def plan_queries(config: Config) -> None:
            schedule = demands.by_queries(problem, **_tiling(config, q))
            scratch = scratch_for(schedule, config.height, shapes[0], deltas)
            places = None if grads.bias is None else places_of(grads.bias)
            _launch(
                attn_bwd_dq, schedule, config, problem, align, *inputs, outputs, incoming, d_queries, lse[0], lse[1],
                grad_lse, deltas, scratch, AddendGradients(grads.bias, places, grads.projected),
            )  # fmt: skip
            combine(schedule, scratch, d_queries, shapes[0])

        def plan_keys(config: Config) -> None:
            schedule = demands.by_keys(problem, False, **_tiling(config, q))
            scratches = [scratch_for(schedule, config.height, shape, deltas) for shape in shapes]
            _launch(
                attn_bwd_dkdv, schedule, config, problem, align, *inputs, incoming, d_keys, d_values, lse[0], lse[1],
                deltas, *scratches,
            )  # fmt: skip
            for scratch, target, shape in zip(scratches, (d_keys, d_values), shapes, strict=True):
                combine(schedule, scratch, target, shape)

        for_queries, for_keys = configs or (rule("queries", problem), rule("keys", problem))
        _fitting(plan_queries, for_queries)
        _fitting(plan_keys, for_keys)


def forward_candidates(problem: Problem, *_: object) -> dict[str, Candidate]:
    config = rule("forward", problem)
    return named(forward_with, "portable", [config, *alternatives(config)])


def backward_candidates(problem: Problem, *_: object) -> dict[str, Candidate]:
    """Each varies one of the two kernels."""
    queries, keys = rule("queries", problem), rule("keys", problem)
    pairs = [(other, keys) for other in alternatives(queries)] + [(queries, other) for other in alternatives(keys)]
    return named(backward_with, "portable", [(queries, keys), *pairs], "configs")


forward = tuned("attention", forward_with, describe_problem, forward_candidates, written=(1, 2))
backward = tuned("attention backward", backward_with, describe_problem, backward_candidates, written=(2,))
