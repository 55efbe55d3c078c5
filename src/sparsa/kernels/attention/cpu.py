"""Attention on the CPU, in C++. See problem.py for what a back end provides."""

import math
from pathlib import Path

import torch
from torch import Tensor

from sparsa.kernels.attention import cpu_call, cpu_plan
from sparsa.kernels.attention.cpu_call import address, view
from sparsa.kernels.attention.cpu_plan import Config
from sparsa.kernels.attention.problem import Gradients, Problem
from sparsa.kernels.attention.tuning import describe_problem
from sparsa.pattern.validate import ceil_div
from sparsa.runtime.cpp import Library, load_library
from sparsa.runtime.tuning.trial import Candidate
from sparsa.runtime.tuning.tuner import named, tunable

_SOURCE = Path(__file__).with_name("cpu.cpp")
_ELEMENTS = {torch.float32: "float", torch.bfloat16: "bfloat16", torch.float16: "float16"}
_WIDEST_VECTOR = 16
_MIN_WORK_PER_THREAD = 1 << 18  # multiplications; less is not worth waking a thread for


def obstacle(problem: Problem) -> str | None:
    """Why the kernel cannot serve the call."""
    if problem.q.dtype not in _ELEMENTS:
        return f"it serves float32, bfloat16 and float16, got {problem.q.dtype}"
    bias = problem.scoring.bias
    if bias is not None and bias.values.dtype not in cpu_call.BIAS_TYPES:
        return f"it cannot read a bias of {bias.values.dtype}"
    return None


def _library(problem: Problem) -> Library:
    return load_library(_SOURCE, {"SPARSA_ELEMENT": _ELEMENTS[problem.q.dtype]})


def _apply(call: cpu_call.Call, problem: Problem, config: Config) -> tuple[int, int]:
    """Writes the tiling into `call`. Returns how many tiles all tasks have together, and the longest alone."""
    tiles, longest_row = cpu_plan.tiles_for(problem.support, config.height)
    call.tiles = cpu_call.describe_tiles(tiles, problem.mask_lead)
    call.heads_per_tile, call.by_entry = config.heads_per_tile, config.by_entry
    repeats = call.batch * call.heads // config.heads_per_tile // math.prod(problem.mask_lead)
    return tiles.columns.shape[0] * repeats, longest_row


def _config(call: cpu_call.Call, problem: Problem) -> Config:
    def survey(config: Config) -> cpu_call.Survey:
        found = cpu_call.Survey()
        _apply(call, problem, config)
        _library(problem).call("attention_survey", call, found)
        return found

    support, sharing = problem.support, cpu_plan.heads_sharing(problem)
    return support.cached(("cpu config", sharing), lambda: cpu_plan.choose_config(support, sharing, survey))


def _planned_call(problem: Problem, out: Tensor, lse: Tensor, config: Config | None) -> tuple[cpu_call.Call, int]:
    """The call, and the forward pass's number of key splits."""
    call = cpu_call.describe(problem)
    call.out, call.lse = view(out), lse.data_ptr()
    config = config or _config(call, problem)
    all_tiles, longest_row = _apply(call, problem, config)
    queries = lse.numel()
    work = (all_tiles * cpu_call.TILE_WIDTH * max(config.height, 8) + 8 * queries) * (call.dim + call.value_dim)
    call.threads = max(1, min(torch.get_num_threads(), work // _MIN_WORK_PER_THREAD))
    return call, cpu_plan.key_splits(all_tiles, longest_row, queries, call.threads)


def _forward_candidates(problem: Problem, *_: object) -> dict[str, Candidate]:
    return named(forward, "cpu", cpu_plan.candidates(problem))


def _backward_candidates(problem: Problem, *_: object) -> dict[str, Candidate]:
    return named(backward, "cpu", cpu_plan.candidates(problem))


@tunable("attention", describe_problem, _forward_candidates, written=(1, 2))
def forward(problem: Problem, out: Tensor, lse: Tensor, *, config: Config | None = None) -> None:
    """Writes `out` and `lse`."""
    _library(problem).call("attention_forward", *_planned_call(problem, out, lse, config))


def _independent_key_heads(problem: Problem, grad_bias: Tensor | None) -> int:
    """How many consecutive key heads never add to the same element of the bias's gradient."""
    batch, key_heads = problem.k.shape[:2]
    if grad_bias is None or problem.scoring.bias is None:
        return batch * key_heads
    own_batches, own_heads = map(max, grad_bias.shape[:2], problem.scoring.bias.lead)
    if own_heads == 1 and key_heads > 1:
        return 1
    return key_heads if own_batches == 1 else batch * key_heads


@tunable("attention backward", describe_problem, _backward_candidates, written=(5,))
def backward(
    problem: Problem,
    out: Tensor,
    lse: Tensor,
    grad_out: Tensor,
    grad_lse: Tensor | None,
    grads: Gradients,
    *,
    config: Config | None = None,
) -> None:
    """Writes the gradients of q, k and v, and adds to the others."""
    call, _ = _planned_call(problem, out, lse, config)
    slot_size = call.kv_len * sum(
        ceil_div(size, _WIDEST_VECTOR) * _WIDEST_VECTOR for size in (call.dim, call.value_dim)
    )
    parts, wave = cpu_plan.backward_waves(
        _independent_key_heads(problem, grads.bias),
        ceil_div(call.q_len, call.tiles.height),
        4 * slot_size,
        call.threads,
    )
    key_sums = lse.new_empty((min(wave * parts, call.threads), slot_size))
    grad_slopes = None if grads.alibi_slopes is None else torch.zeros_like(lse)
    targets = cpu_call.Gradients(view(grad_out), address(grad_lse), view(grads.q), view(grads.k), view(grads.v))
    targets.projected, targets.alibi_slopes = address(grads.projected), address(grad_slopes)
    targets.key_sums, targets.parts, targets.heads_per_wave = address(key_sums), parts, wave
    bias_parts = None
    if grads.bias is not None:
        targets.bias = cpu_call.broadcast_view(grads.bias)
        if parts > 1 and grads.bias.dim() == 4 and grads.bias.shape[2] == 1:
            bias_parts = grads.bias.new_zeros((parts, *grads.bias.shape))
            targets.bias.data, targets.bias_part_stride = address(bias_parts), bias_parts.stride(0)
    _library(problem).call("attention_backward", call, targets)
    if grads.bias is not None and bias_parts is not None:
        grads.bias.add_(bias_parts.sum(0))
    if grads.alibi_slopes is not None and grad_slopes is not None:
        grads.alibi_slopes.add_(grad_slopes.sum(-1))
