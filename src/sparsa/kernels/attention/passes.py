"""The forward and backward passes on real tensors: allocate the results, pick a route, and finish the gradients."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sparsa.kernels.attention import entrywise, regroup, relative
from sparsa.kernels.attention.backends import backend_for
from sparsa.kernels.attention.call import Operands, Settings
from sparsa.kernels.attention.problem import Bias, Gradients, Problem, Scoring
from sparsa.pattern import Pattern
from sparsa.pattern.support import Support
from sparsa.runtime.replay import may_replay, replayed


def accumulator_dtype(dtype: torch.dtype) -> torch.dtype:
    """The type of `lse`, and of everything that is summed."""
    return dtype if dtype is torch.float64 else torch.float32


def empty_in_order_of(x: Tensor, width: int) -> Tensor:
    """A dense `(B, H, L, width)` tensor whose first three dimensions lie in memory in the order of `x`'s."""
    batch, heads, length, _ = x.shape
    if x.is_contiguous():
        return x.new_empty((batch, heads, length, width))
    given, order = x.stride(), [2, 1, 0]
    for inner, outer in ((0, 1), (1, 2), (0, 1)):  # a sorting network; broadcast dimensions go outside
        if given[order[outer]] != 0 and (given[order[inner]] == 0 or given[order[outer]] < given[order[inner]]):
            order[inner], order[outer] = order[outer], order[inner]
    sizes, strides, stride = (batch, heads, length, width), [1, 1, 1, 1], width
    for dim in order:
        strides[dim] = stride
        stride = stride * sizes[dim]
    return x.new_empty_strided(sizes, strides)


def allocate_results(q: Tensor, v: Tensor, out: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """`out` and `lse`, unwritten."""
    if out is None:
        out = empty_in_order_of(q, v.shape[3])
    elif (out.shape, out.dtype, out.device, out.stride(3)) != ((*q.shape[:3], v.shape[3]), q.dtype, q.device, 1):
        raise ValueError(f"out, {tuple(out.shape)} {out.dtype} with strides {out.stride()}, does not fit q and v")
    return out, q.new_empty(q.shape[:3], dtype=accumulator_dtype(q.dtype))


def _with_unit_stride(x: Tensor) -> Tensor:
    return x if x.stride(3) == 1 else x.new_empty(x.shape).copy_(x)


def _problem(operands: Operands, support: Support, bias_pattern: Pattern | None, settings: Settings) -> Problem:
    q, k, v, values, slopes, sinks, _, _, _, seed = operands
    bias = None
    if values is not None and values.numel():
        bias = Bias(values, None if bias_pattern is None else bias_pattern.to(q.device), settings.bias_lead)
    scale = 1 / math.sqrt(q.shape[3]) if settings.scale is None else settings.scale
    scoring = Scoring(
        scale, settings.softcap, None, slopes, bias, sinks,
        settings.activation, settings.out_scale, settings.dropout_p, seed
    )  # fmt: skip
    return Problem(
        _with_unit_stride(q), _with_unit_stride(k), _with_unit_stride(v), support, settings.mask_lead, scoring
    )


def forward(
    operands: Operands, support: Support, bias_pattern: Pattern | None, settings: Settings, out: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """`out` and `lse`."""
    if out is not None or bias_pattern is not None or not may_replay(operands.q.device, settings.backend):
        return _forward(operands, support, bias_pattern, settings, out)
    results: Any = replayed(support.replays, settings, operands, lambda: _forward(operands, support, None, settings))
    return results[0], results[1]


def _forward(
    operands: Operands, support: Support, bias_pattern: Pattern | None, settings: Settings, out: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    out, lse = allocate_results(operands.q, operands.v, out)
    if not (out.numel() and operands.k.numel()):
        lse[:] = -math.inf if operands.sinks is None else operands.sinks[:, None]
        return out.zero_(), lse
    problem = _problem(operands, support, bias_pattern, settings)
    if operands.table is not None:
        relative.forward(problem, operands, settings, out, lse)
    elif regroup.applies(problem):
        regroup.forward(problem, settings.backend, out, lse)
    elif entrywise.applies(problem):
        entrywise.forward(problem, settings.backend, out, lse)
    else:
        backend_for(problem, settings.backend).forward(problem, out, lse)
    return out, lse


def backward(
    operands: Operands,
    support: Support,
    bias_pattern: Pattern | None,
    settings: Settings,
    results: tuple[Tensor, Tensor, Tensor, Tensor | None],
    needed: Sequence[bool],
) -> list[Tensor | None]:
    """The gradients of the differentiable operands, given `(out, lse, grad_out, grad_lse)`.

    Those of `q`, `k` and `v` are always made, and the others where `needed`.
    """
    run = functools.partial(_backward, operands, support, bias_pattern, settings, results, needed)
    if bias_pattern is not None or not may_replay(operands.q.device, settings.backend):
        return run()
    return list(replayed(support.replays, (settings, *needed), (*operands, *results), run))


def _backward(
    operands: Operands,
    support: Support,
    bias_pattern: Pattern | None,
    settings: Settings,
    results: tuple[Tensor, Tensor, Tensor, Tensor | None],
    needed: Sequence[bool],
) -> list[Tensor | None]:
    out, lse, grad_out, grad_lse = results
    if grad_lse is not None:
        results = out, lse, grad_out, grad_lse.contiguous()
    grad_q, grad_k, grad_v = (empty_in_order_of(x, x.shape[3]) for x in (operands.q, operands.k, operands.v))
    grad_bias, grad_slopes, grad_sinks, grad_table = (
        lse.new_zeros(x.shape) if x is not None and wanted else None
        for x, wanted in zip(operands[3:], needed[3:], strict=False)
    )
    if out.numel() and grad_k.numel():
        problem = _problem(operands, support, bias_pattern, settings)
        bias = problem.scoring.bias
        if grad_bias is not None and bias is not None and _shifts_whole_rows(bias, settings):
            grad_bias, bias = _shift_gradient(operands.sinks, *results).unsqueeze(3).sum_to_size(grad_bias.shape), None
        grads = Gradients(grad_q, grad_k, grad_v, None if bias is None else grad_bias, None, grad_slopes)
        if operands.table is not None:
            relative.backward(problem, operands, settings, results, grads, grad_table)
        elif regroup.applies(problem):
            regroup.backward(problem, settings.backend, results, grads)
        elif entrywise.applies(problem):
            entrywise.backward(problem, settings.backend, results, grads)
        else:
            backend_for(problem, settings.backend).backward(problem, *results, grads)
        if grads.bias is not None and bias is not None and bias.pattern is not None:
            present = bias.pattern._present()
            if present is not None:
                grads.bias.masked_fill_(~present, 0)
    else:
        for grad in (grad_q, grad_k, grad_v):
            grad.zero_()
    if grad_sinks is not None and operands.sinks is not None:
        grad_sinks = _sink_gradient(operands.sinks, *results).sum((0, 2))
    if grad_bias is not None and operands.bias is not None:
        grad_bias = grad_bias.to(operands.bias.dtype)
    return [grad_q, grad_k, grad_v, grad_bias, grad_slopes, grad_sinks, grad_table]


def _sink_gradient(sinks: Tensor, out: Tensor, lse: Tensor, grad_out: Tensor, grad_lse: Tensor | None) -> Tensor:
    """For each row. A sink is a key of value zero: it raises `lse` by its weight, and shrinks the output by as much."""
    weights = torch.exp(sinks[:, None] - lse).masked_fill_(lse == -math.inf, 0)
    per_weight = -(out.to(lse.dtype) * grad_out).sum(-1)
    return weights * (per_weight if grad_lse is None else per_weight + grad_lse)


def _shifts_whole_rows(bias: Bias, settings: Settings) -> bool:
    return settings.activation == "softmax" and bias.pattern is None and bias.values.shape[3] == 1


def _shift_gradient(
    sinks: Tensor | None, out: Tensor, lse: Tensor, grad_out: Tensor, grad_lse: Tensor | None
) -> Tensor:
    """Of a number added to all of a row's scores. A kernel would sum terms that cancel, and keep their rounding."""
    gradient = torch.zeros_like(lse) if grad_lse is None else grad_lse.masked_fill(lse == -math.inf, 0)
    return gradient if sinks is None else gradient - _sink_gradient(sinks, out, lse, grad_out, grad_lse)
