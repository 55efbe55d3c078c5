"""The schedule that each pass over a problem needs."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from sparsa.kernels.attention.problem import Gradients, Problem
from sparsa.kernels.attention.triton.computed import band_schedule
from sparsa.kernels.attention.triton.listed import listed_schedule
from sparsa.kernels.attention.triton.planner import device_schedule
from sparsa.kernels.attention.triton.schedule import Demand, Schedule, packable_heads
from sparsa.runtime.plan import observed, step
from sparsa.runtime.symbols import larger
from sparsa.support.lowering import plans_on_device
from sparsa.support.outlook import sinks_and_window


def by_queries(problem: Problem, packed_heads: int = 1, **tiling: int) -> Schedule:
    """`tiling` is the fields of `Demand` from `height` to `items`."""
    q, k, v = problem[:3]
    read = k.shape[2] * ((q.shape[3] + v.shape[3]) * k.element_size()) * packed_heads // (q.shape[1] // k.shape[1])
    return _schedule(problem, False, packed_heads, larger(read, 1), tiling)


def by_keys(problem: Problem, sums_queries: bool = False, **tiling: int) -> Schedule:
    """With `sums_queries`, the cache must also hold the float32 gradient of the queries."""
    q, size, packed_heads = problem.q, problem.q.shape[3], packable_heads(problem)
    read = q.shape[2] * ((size + problem.v.shape[3]) * q.element_size() + 4 * size * sums_queries) * packed_heads
    return _schedule(problem, True, packed_heads, read, tiling)


def skips_a_gap(problem: Problem) -> bool:
    """Whether it is a decoding step under a window with sinks, which needs no table."""
    if problem.q.shape[2] != 1 or problem.scoring.bias is not None or problem.support.diagonals() is not None:
        return False
    return observed(sinks_and_window)(problem.support) is not None


def _schedule(problem: Problem, transposed: bool, packed_heads: int, head_bytes: int, tiling: Any) -> Schedule:
    q, k, _, support, mask_lead = problem[:5]
    demand = Demand(
        transposed, **tiling, batch=q.shape[0], heads=q.shape[1] // packed_heads, packed_heads=packed_heads,
        group=q.shape[1] // k.shape[1], mask_lead=(1, 1), head_bytes=head_bytes,
    )  # fmt: skip
    shape = (problem.lengths[1], problem.lengths[0]) if transposed else problem.lengths
    if (band := support.diagonals()) is not None and band[2] == 1:
        return band_schedule(demand, shape, *((-band[1], -band[0]) if transposed else band[:2]))
    if not transposed and skips_a_gap(problem) and tiling["gather"] == 1:
        count, start, stop = observed(sinks_and_window)(support)  # type: ignore[misc]
        schedule = band_schedule(demand, (1, count + stop - start), -1, shape[1])
        return schedule._replace(walk=schedule.walk._replace(gap_at=count, gap=start - count))
    demand = demand._replace(mask_lead=mask_lead)
    planned = device_schedule(support, demand, q.device) if observed(plans_on_device)(support) else None
    return planned or listed_schedule(support, demand, q.device)


@contextlib.contextmanager
def key_gradients(problem: Problem, grads: Gradients) -> Iterator[tuple[Tensor, Tensor]]:
    """Where to write the gradients of keys and values. Query heads with masks of their own are summed afterwards."""
    heads, key_heads = problem.q.shape[1] // packable_heads(problem), problem.k.shape[1]
    if heads == key_heads:
        yield grads.k, grads.v
        return
    grad_k, grad_v = (grad.new_empty((grad.shape[0], heads, *grad.shape[2:])) for grad in (grads.k, grads.v))
    yield grad_k, grad_v
    for grad, parts in ((grads.k, grad_k), (grads.v, grad_v)):
        step(_sum_heads, parts.unflatten(1, (key_heads, heads // key_heads)), grad)


def _sum_heads(parts: Tensor, grad: Tensor) -> None:
    torch.sum(parts, 2, out=grad)
