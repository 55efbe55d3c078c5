"""Images and video, on tiles that are shaped like the grid.

In row order a tile's tokens lie along one axis, so most of a window's tiles are nearly empty. The GPU kernels instead
number the tokens brick by brick, and find them where they are through a table. Other back ends get reordered copies.
"""

import contextlib
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from sparsa.kernels.attention.problem import (
    ENTRY_COST,
    LONGEST,
    NO_TOKEN,
    Gradients,
    Order,
    Problem,
    Results,
    may_renumber,
)
from sparsa.kernels.attention.routes import tiled
from sparsa.runtime.gpu_launch import CannotLaunch, first_that_fits
from sparsa.runtime.plan import observed, step
from sparsa.runtime.tables import derived
from sparsa.support import bricks, transfer
from sparsa.support.support import Support

_LEAST_SAVING = 64  # keys for each query, which is about what reordering `lse` costs


class _Renumbering(NamedTuple):
    support: Support
    order: Order
    sources: Tensor  # for each position, its token, or any in its brick
    places: Tensor  # for each token, its position


def applies(problem: Problem) -> bool:
    """Whether bricks save time, and no score depends on where its tokens are."""
    support, scoring = problem.support, problem.scoring
    if not isinstance(support, Support) or problem.q.shape[2] == 1 or support.diagonals() or not _has_bricks(support):
        return False
    return scoring.alibi_slopes is None and scoring.bias is None and scoring.seed is None and may_renumber(scoring)


@observed
def _has_bricks(support: Support) -> bool:
    return bricks.has_axes(support.rule) and support._cached(_best_brick, _best_brick, support) is not None


def _best_brick(support: Support) -> bricks.Brick | None:
    if (grid := bricks.grid_of(support)) is None or (length := support.shape[-1]) > LONGEST >> len(grid.axes):
        return None
    in_rows = Support((length, length), support.rule).tile_count(128, 128)
    costs: dict[Any, float] = {None: in_rows * 128**2}
    for size in 128, 64, 32:
        for brick in bricks.bricks_of(grid, size):
            costs[brick] = bricks.block_count(grid, brick) * size**2 * ENTRY_COST[size] + _LEAST_SAVING * length
    return min(costs, key=costs.__getitem__)


@derived
def _renumbering(support: Support, device: torch.device) -> _Renumbering:
    grid, brick = bricks.grid_of(support), support._cached(_best_brick, _best_brick, support)
    assert grid is not None and brick is not None
    sources, real = bricks.numbering(grid, brick)
    places = np.flatnonzero(real)[sources[real].argsort()]
    tokens, *maps = transfer.uploaded([np.where(real, sources, NO_TOKEN), sources, places], device)
    return _Renumbering(
        Support.of(bricks.renumbered(grid, brick, real)), Order(tokens, tuple(grid.sizes), brick), *maps
    )


def _select(x: Tensor, dim: int, index: Tensor, out: Tensor) -> None:
    torch.index_select(x, dim, index, out=out)


def _resized(x: Tensor, length: int, dim: int = 2) -> Tensor:
    return x.new_empty((*x.shape[:dim], length, *x.shape[dim + 1 :]))


def _taken(x: Tensor, index: Tensor, dim: int = 2) -> Tensor:
    step(_select, x, dim, index, out := _resized(x, index.shape[0], dim))
    return out


def _in_place(plan: Any, problem: Problem, order: Order, forced: str | None, *arguments: Any) -> bool:
    """Plans with the back end named, so that none that ignores the order can stand in for it."""
    if (backend := tiled.backend_for(problem, forced)) in ("hopper", "triton"):
        with contextlib.suppress(CannotLaunch):
            first_that_fits([lambda: plan(problem._replace(order=order), backend, *arguments)])
            return True
    return False


def _copied(problem: Problem, sources: Tensor) -> Problem:
    return problem._replace(**{name: _taken(getattr(problem, name), sources) for name in "qkv"})  # type: ignore[arg-type]


def forward(problem: Problem, forced: str | None, out: Tensor, lse: Tensor) -> None:
    support, order, sources, places = _renumbering(problem.support, problem.q.device)
    problem, own_lse = problem._replace(support=support, mask_lead=(1, 1)), _resized(lse, sources.shape[0], 3)
    if not _in_place(tiled.forward, problem, order, forced, out, own_lse):
        tiled.forward(_copied(problem, sources), forced, own_out := _resized(out, sources.shape[0]), own_lse)
        step(_select, own_out, 2, places, out)
    step(_select, own_lse, 3, places, lse)


def backward(problem: Problem, forced: str | None, results: Results, grads: Gradients) -> None:
    support, order, sources, places = _renumbering(problem.support, problem.q.device)
    problem, (out, lse, grad_out, grad_lse) = problem._replace(support=support, mask_lead=(1, 1)), results
    results = Results(out, _taken(lse, sources, 3), grad_out, None if grad_lse is None else _taken(grad_lse, sources))
    if not _in_place(tiled.backward, problem, order, forced, results, grads):
        results = results._replace(out=_taken(out, sources), grad_out=_taken(grad_out, sources))
        own = Gradients(*(_resized(grad, sources.shape[0]) for grad in grads[:3]))
        tiled.backward(_copied(problem, sources), forced, results, own)
        for own_grad, grad in zip(own[:3], grads, strict=False):
            step(_select, own_grad, 2, places, grad)
