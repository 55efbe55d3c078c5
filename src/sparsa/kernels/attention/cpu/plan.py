"""Plans for the C++ kernel."""

import math
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from sparsa.kernels.attention.cpu import config as rules
from sparsa.kernels.attention.cpu.call import Structure, broadcast_view, describe, view
from sparsa.kernels.attention.cpu.config import Config, Survey
from sparsa.kernels.attention.problem import Gradients, Problem, Results, Scoring
from sparsa.kernels.attention.tuning import describe_problem
from sparsa.kernels.common.dtypes import ELEMENT_NAMES
from sparsa.pattern.validate import ceil_div
from sparsa.runtime.build.cpp import Library, load_library
from sparsa.runtime.cpu_launch import call_kernel
from sparsa.runtime.env import is_deterministic, thread_count
from sparsa.runtime.plan import Planned, step
from sparsa.runtime.symbols import larger, smaller
from sparsa.runtime.tables import derived
from sparsa.runtime.tuning.tuner import named, tuned
from sparsa.support.support import Support
from sparsa.support.tiles import Tiles

_WIDEST_VECTOR = 16
_MOST_SUMS = 1 << 24
_MIN_WORK_PER_THREAD = 1 << 18  # multiplications; less is not worth waking a thread for


def _library(dtype: torch.dtype) -> Library:
    return load_library(Path(__file__).with_name("cpu.cpp"), {"SPARSA_ELEMENT": ELEMENT_NAMES[dtype]})


@Planned
def _survey(problem: Problem, config: Config) -> Tensor:
    found, (tiles, _) = problem.q.new_empty((4,), dtype=torch.float64), rules.tiles_for(problem.support, config.height)
    call_kernel(_library(problem.q.dtype), "attention_survey", describe(problem, None, None, tiles, config, 1), found)
    return found


@derived
def _config(support: Support, sharing: int, dtype: torch.dtype) -> Config:
    one = torch.empty((), dtype=dtype, device="cpu")  # The survey reads only sizes.
    q, k = (one.expand(support.entries, sharing, length, 1) for length in support.shape[-2:])
    problem = Problem(q, k, k, support, (support.entries, 1), Scoring(1.0))
    return rules.choose_config(support, sharing, lambda config: Survey(*_survey(problem, config).tolist()))


def _call(
    problem: Problem, out: Tensor, lse: Tensor, config: Config | None, alone: bool = False
) -> tuple[Structure, Config, int, int]:
    """The call, its configuration and threads, and the forward pass's number of key splits."""
    q, queries = problem.q, math.prod(out.shape[:3])
    config = config or _config(problem.support, rules.heads_sharing(problem), q.dtype)
    tiles, longest_row = rules.tiles_for(problem.support, config.height)
    all_tiles = tiles.columns.shape[0] * (
        math.prod(q.shape[:2]) // config.heads_per_tile // math.prod(problem.mask_lead)
    )
    work = (all_tiles * rules.TILE_WIDTH * larger(config.height, 8) + 8 * queries) * (q.shape[3] + out.shape[3])
    threads = 1 if alone else larger(smaller(thread_count(), work // _MIN_WORK_PER_THREAD), 1)
    splits = rules.key_splits(all_tiles, longest_row, queries, threads)
    return describe(problem, out, lse, tiles, config, threads), config, threads, splits


def _forward(problem: Problem, out: Tensor, lse: Tensor, config: Config | None = None) -> None:
    library, (call, _, _, splits) = _library(out.dtype), _call(problem, out, lse, config)
    call_kernel(library, "attention_forward", call, splits)


def cached_forward(problem: Problem, out: Tensor, lse: Tensor) -> None:
    """The host's tiles cover the whole mask, so they are planned once for all steps. A band needs none."""
    assert problem.cache is not None
    (batch, heads, q_len, size), support, sharing = problem.q.shape, problem.support, rules.heads_sharing(problem)
    band, keys = support.diagonals(), problem.lengths[1]
    is_band = band is not None and band[2] == 1
    if is_band or (problem.cache.is_whole and q_len < rules.MAX_LANES):
        config = rules.cached_config(int(smaller(q_len, rules.MAX_LANES)), int(sharing))
    else:
        config = _config(support, sharing, out.dtype)
    if is_band:
        band = larger(band[0], -support.shape[-2]), smaller(band[1], keys)
        tiles: Any = Tiles(config.height, rules.TILE_WIDTH, *[None] * 4, band, None)  # type: ignore[arg-type, call-arg]
        keys = larger(smaller(keys, band[1] - band[0] + 1), 1)
    else:
        tiles, longest_row = rules.tiles_for(support, config.height)
        keys = longest_row * rules.TILE_WIDTH
    tasks, queries = batch * heads // config.heads_per_tile * ceil_div(q_len, config.height), batch * heads * q_len
    work = larger(queries, 8 * tasks) * keys * (size + out.shape[3])
    threads = larger(smaller(thread_count(), work // _MIN_WORK_PER_THREAD), 1)
    longest = ceil_div(keys, rules.TILE_WIDTH)
    splits = rules.key_splits(tasks * longest, longest, queries, threads)
    call_kernel(_library(out.dtype), "attention_forward", describe(problem, out, lse, tiles, config, threads), splits)


def _independent_key_heads(problem: Problem, grad_bias: Tensor | None) -> int:
    """How many consecutive key heads never add to the same element of the bias's gradient."""
    batch, key_heads = problem.k.shape[:2]
    if grad_bias is None or problem.scoring.bias is None:
        return batch * key_heads
    own_batches, own_heads = map(larger, grad_bias.shape[:2], problem.scoring.bias.lead)
    if own_heads == 1 and key_heads > 1:
        return 1
    return key_heads if own_batches == 1 else batch * key_heads


def _backward(problem: Problem, results: Results, grads: Gradients, config: Config | None = None) -> None:
    (q, k, v), (out, lse, grad_out, grad_lse) = problem[:3], results
    library, (call, config, threads, _) = _library(out.dtype), _call(problem, out, lse, config)
    sums = [None if x is None else _sums_for(x, threads) for x in grads.captured or ()]
    if sums and (function := problem.scoring.function):
        problem = problem._replace(scoring=problem.scoring._replace(function=function._replace(sums=tuple(sums))))
        # Which thread takes which head varies, and with it the order of the sums.
        call, _, threads, _ = _call(problem, out, lse, config, alone=is_deterministic())
    slot_size = k.shape[2] * sum(ceil_div(x.shape[3], _WIDEST_VECTOR) * _WIDEST_VECTOR for x in (q, v))
    parts, wave = rules.backward_waves(
        _independent_key_heads(problem, grads.bias), ceil_div(q.shape[2], config.height), 4 * slot_size, threads
    )
    key_sums = lse.new_empty((smaller(wave * parts, threads), slot_size))
    bias_parts, grad_bias = None, grads.bias
    if grad_bias is not None and grad_bias.ndim == 4 and grad_bias.shape[2] == 1 and parts > 1:
        bias_parts = grad_bias.new_zeros((parts, *grad_bias.shape))
        grad_bias = bias_parts[0]
    targets = (
        view(grad_out), grad_lse, view(grads.q), view(grads.k), view(grads.v), broadcast_view(grad_bias),
        0 if bias_parts is None else bias_parts.stride(0), grads.projected, key_sums, parts, wave,
    )  # fmt: skip
    call_kernel(library, "attention_backward", call, targets)
    for partial, grad in zip((bias_parts, *sums), (grads.bias, *(grads.captured or ())), strict=True):
        if partial is not None:
            step(_add_sum, partial, grad)


def _sums_for(grad: Tensor, threads: int) -> Tensor:
    """A copy of a small table's gradient for each thread. Threads share that of a large one."""
    if grad.numel() * threads <= _MOST_SUMS:
        return grad.new_zeros((threads, *grad.shape), dtype=torch.float64)
    shared = grad.new_zeros(grad.shape, dtype=torch.float64)
    return shared.as_strided((1, *shared.shape), (0, *shared.stride()))


def _add_sum(partial: Tensor, grad: Tensor) -> None:
    grad.add_(partial.sum(0))


forward, backward = (
    tuned(
        name, plan, describe_problem, lambda problem, *_, plan=plan: named(plan, "cpu", rules.candidates(problem)), at
    )
    for name, plan, at in (("attention", _forward, (1, 2)), ("attention backward", _backward, (2,)))
)
