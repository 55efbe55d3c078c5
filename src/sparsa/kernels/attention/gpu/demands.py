"""The schedule that each pass over a problem needs."""

import contextlib
from collections.abc import Iterator

from torch import Tensor

from sparsa.kernels.attention.gpu.schedule import Demand, Schedule, schedule_for
from sparsa.kernels.attention.problem import Gradients, Problem


def sharers(problem: Problem) -> int:
    """How many consecutive query heads share both a key head and a mask."""
    heads = problem.q.shape[1]
    return 1 if problem.mask_lead[1] == heads else heads // problem.k.shape[1]


def by_queries(
    problem: Problem, height: int, width: int, gather: int, processors: int, pieces: int, members: int = 1
) -> Schedule:
    q, k, v, support, mask_lead, _ = problem
    (batch, heads, _, size), (_, key_heads, kv_len, value_size) = q.shape, v.shape
    group = heads // key_heads
    read = max(1, kv_len * (size + value_size) * k.element_size() * members // group)
    demand = Demand(
        False, height, width, gather, processors, pieces, batch, heads // members, members, group, mask_lead, read
    )
    return schedule_for(support, demand, q.device)


def by_keys(
    problem: Problem, height: int, width: int, gather: int, processors: int, pieces: int, sums_queries: bool
) -> Schedule:
    """With `sums_queries`, the cache must also hold the float32 gradient of the queries."""
    q, _, v, support, mask_lead, _ = problem
    (batch, heads, q_len, size), (_, key_heads, _, value_size) = q.shape, v.shape
    members, group = sharers(problem), heads // key_heads
    read = q_len * ((size + value_size) * q.element_size() + 4 * size * sums_queries) * members
    demand = Demand(
        True, height, width, gather, processors, pieces, batch, heads // members, members, group, mask_lead, read
    )
    return schedule_for(support, demand, q.device)


@contextlib.contextmanager
def key_gradients(problem: Problem, grads: Gradients) -> Iterator[tuple[Tensor, Tensor]]:
    """Where to write the gradients of keys and values. Query heads with masks of their own are summed afterwards."""
    heads, key_heads = problem.q.shape[1] // sharers(problem), problem.k.shape[1]
    if heads == key_heads:
        yield grads.k, grads.v
        return
    grad_k, grad_v = (grad.new_empty((grad.shape[0], heads, *grad.shape[2:])) for grad in (grads.k, grads.v))
    yield grad_k, grad_v
    for grad, parts in ((grads.k, grad_k), (grads.v, grad_v)):
        grad.copy_(parts.unflatten(1, (key_heads, -1)).sum(2))
