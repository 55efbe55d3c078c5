"""The plans of the forward and the backward pass: allocate the results, pick the route, and finish the gradients."""

import math
from typing import Any

import torch
from torch import Tensor

from sparsa.kernels.attention.call import CAPTURED, DIFFERENTIABLE, Call, function_of
from sparsa.kernels.attention.problem import Bias, Cache, Gradients, Problem, Results, Scoring, capacity_of
from sparsa.kernels.attention.routes import cached, dilated, entrywise, gathered, grid, relative, selected, tiled
from sparsa.kernels.common.dtypes import wide_dtype
from sparsa.runtime.plan import step
from sparsa.scores.mods.program import check_tables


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


def allocate_results(call: Call) -> tuple[Tensor, Tensor]:
    q = call.q
    lse = q.new_empty((2, *q.shape[:3]) if call.split_lse else q.shape[:3], dtype=wide_dtype(q.dtype))
    return empty_in_order_of(q, call.v.shape[3]), lse


def _needed(call: Any) -> list[str]:
    return [name for name, needed in zip(DIFFERENTIABLE + CAPTURED, call.needed, strict=False) if needed]


def allocate_gradients(call: Any) -> list[Tensor]:
    wanted = [(name, getattr(call, name)) for name in _needed(call)]
    return [empty_in_order_of(x, x.shape[3]) if name in ("q", "k", "v") else x.new_empty(x.shape) for name, x in wanted]


def _problem(call: Call, cache: Cache | None = None) -> Problem:
    q, k, v = (x if x.stride(3) == 1 else x.new_empty(x.shape).copy_(x) for x in (call.q, call.k, call.v))
    bias = None
    if call.bias is not None and call.bias.numel() != 0:
        bias = Bias(call.bias, call.bias_pattern and call.bias_pattern.to(q.device), call.bias_lead)
    if (function := function_of(call)) is not None:
        tokens = (q.shape[2], k.shape[2]) if cache is None else (capacity_of(k, cache.pages),) * 2
        check_tables(function, (*q.shape[:2], *tokens))
        if any(table.device != q.device for table in function.tables):
            raise ValueError(
                f"score_mod reads tensors on {[x.device for x in function.tables]}, but q is on {q.device}"
            )
    scoring = Scoring(
        scale=1 / math.sqrt(q.shape[3]) if call.scale is None else call.scale,
        softcap=call.softcap,
        alibi_slopes=None if call.alibi_slopes is None else call.alibi_slopes.contiguous(),
        bias=bias,
        sinks=call.sinks,
        activation=call.activation,
        out_scale=call.out_scale,
        dropout_p=call.dropout_p,
        seed=call.seed,
        function=function,
    )
    return Problem(q, k, v, call.mask, call.mask_lead, scoring, cache=cache)


def _route(problem: Problem, forced: str | None) -> Any:
    if selected.applies(problem, forced):
        return selected
    return next((route for route in (dilated, entrywise, gathered, grid) if route.applies(problem)), tiled)


def _terms(call: Any) -> relative.Terms:
    return relative.Terms(call.table, call.q_coords, call.k_coords, call.relative_bounds)


def forward(call: Call, out: Tensor | None = None) -> tuple[Tensor, Tensor]:
    q, v = call.q, call.v
    allocated, lse = allocate_results(call._replace(split_lse=True))
    if out is None:
        out = allocated
    elif (out.shape, out.dtype, out.device, out.stride(3)) != ((*q.shape[:3], v.shape[3]), q.dtype, q.device, 1):
        raise ValueError(f"out, {tuple(out.shape)} {out.dtype} with strides {out.stride()}, does not fit q and v")
    if not all(size != 0 for size in (*out.shape, call.k.shape[2])):
        step(tiled.write_empty_rows, out, lse, call.sinks)
    elif call.table is not None:
        step(relative.forward, _problem(call), _terms(call), call.backend, out, lse)
    else:
        problem = _problem(call)
        _route(problem, call.backend).forward(problem, call.backend, out, lse)
    return out, lse if call.split_lse else lse[0]


def cached_forward(call: Any) -> tuple[Tensor, Tensor]:
    out, lse = allocate_results(call._replace(split_lse=True))
    if all(size != 0 for size in (*out.shape, capacity_of(call.k, call.page_table))):
        cached.forward(_problem(call, Cache(call.kv_lengths, call.page_table, call.is_whole)), call.backend, out, lse)
    else:
        step(tiled.write_empty_rows, out, lse, call.sinks)
    return out, lse if call.split_lse else lse[0]


def backward(call: Any) -> list[Tensor]:
    """The gradients that are `needed`."""
    lse, grad_lse, needed = call.lse.contiguous(), call.grad_lse, _needed(call)
    if not call.split_lse:
        lse = lse.new_zeros((2, *lse.shape))
        lse[0].copy_(call.lse)
    if grad_lse is not None:
        grad_lse = (grad_lse[0] if call.split_lse else grad_lse).contiguous()
    results = Results(call.out if call.out.stride(3) == 1 else call.out.contiguous(), lse, call.grad_out, grad_lse)
    found = {name: empty_in_order_of(x, x.shape[3]) for name, x in (("q", call.q), ("k", call.k), ("v", call.v))}
    found |= {name: lse.new_zeros(getattr(call, name).shape) for name in needed if name not in found}
    if all(size != 0 for size in (*call.out.shape, call.k.shape[2])):
        _plan_gradients(call, results, found)
    else:
        for name in ("q", "k", "v"):
            found[name].zero_()
    if "sinks" in needed:
        step(_write_sink_gradient, call.sinks, results, found["sinks"])
    return [found[name].to(getattr(call, name).dtype) for name in needed]


def _plan_gradients(call: Any, results: Results, found: dict[str, Tensor]) -> None:
    problem = _problem(call)
    bias, grad_bias = problem.scoring.bias, None if problem.scoring.bias is None else found.get("bias")
    if (
        bias
        and grad_bias is not None
        and call.activation == "softmax"
        and problem.scoring.function is None
        and not bias.pattern
        and bias.values.shape[3] == 1
    ):
        step(_write_shift_gradient, call.sinks, results, grad_bias)
        grad_bias = None
    grads = Gradients(found["q"], found["k"], found["v"], grad_bias, None, found.get("alibi_slopes"))
    if found.keys() & CAPTURED:
        grads = grads._replace(captured=tuple(map(found.get, CAPTURED)))
    if call.table is not None:
        step(relative.backward, problem, _terms(call), call.backend, results, grads, found.get("table"))
    else:
        _route(problem, call.backend).backward(problem, call.backend, results, grads)
    if bias and grad_bias is not None and bias.pattern:
        step(_clear_absent, grad_bias, bias.pattern)


def _clear_absent(values: Tensor, pattern: Any) -> None:
    if (present := pattern._present()) is not None:
        values.masked_fill_(~present, 0)


def sink_gradient(sinks: Tensor, results: Results) -> Tensor:
    """For each row. A sink is a key of value zero: it raises `lse` by its weight, and shrinks the output by as much."""
    out, (lse, remainder), grad_out, grad_lse = results
    weights = torch.exp(sinks[:, None] - lse - remainder).masked_fill_(lse == -math.inf, 0)
    per_weight = -(out.to(lse.dtype) * grad_out).sum(-1)
    return weights * (per_weight if grad_lse is None else per_weight + grad_lse)


def _write_sink_gradient(sinks: Tensor, results: Results, grad: Tensor) -> None:
    torch.sum(sink_gradient(sinks, results), (0, 2), out=grad)


def _write_shift_gradient(sinks: Tensor | None, results: Results, grad: Tensor) -> None:
    """Of a number added to all of a row's scores. A kernel would sum terms that cancel, and keep their rounding."""
    lse, grad_lse = results.lse[0], results.grad_lse
    of_rows = torch.zeros_like(lse) if grad_lse is None else grad_lse.masked_fill(lse == -math.inf, 0)
    if sinks is not None:
        of_rows -= sink_gradient(sinks, results)
    grad.copy_(of_rows.unsqueeze(3).sum_to_size(grad.shape))
