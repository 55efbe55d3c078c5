"""Relative positions above the back ends: queries are multiplied by the tables a bounded range at a time.

The products are never saved: the backward pass makes them again.
"""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from sparsa.kernels.attention.call import NO_COORDINATE
from sparsa.kernels.attention.problem import INVALID_COORDINATE, Gradients, Problem, RelativeTerms, Results
from sparsa.kernels.attention.routes import tiled
from sparsa.runtime.autocast import without_autocast
from sparsa.runtime.plan import Planned
from sparsa.runtime.tables import Tables

PROJECTION_BYTES = 256 * 2**20
_ROW_ALIGNMENT = 128

_forward, _backward = Planned(tiled.forward), Planned(tiled.backward)
_tables = Tables()  # A new copy to the GPU at each call would wait for it.


class Terms(NamedTuple):
    """As in `Call`."""

    table: Tensor
    q_coords: Tensor
    k_coords: Tensor
    bounds: tuple[int, ...]


def _ranges(bounds: tuple[int, ...], device: torch.device) -> Tensor:
    rows, start = [], 0
    for lo, hi in zip(bounds[::2], bounds[1::2], strict=True):
        rows.append((lo, hi, start))
        start += hi - lo + 1
    return torch.tensor(rows, dtype=torch.int32, device=device)


def _narrow_coordinates(q_coords: Tensor, k_coords: Tensor, bounds: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    """int32 coordinates with the same clipped differences, so that any int64 values (timestamps, say) are exact.

    A gap between neighbouring values that is wider than every bound clips the same when shortened to that width.
    """
    widest = max(max(bounds), -min(bounds), 1)
    ordered, order = torch.cat([q_coords, k_coords], -1).sort(-1)
    gaps = ordered.diff(dim=-1, prepend=ordered[..., :1])
    narrow = gaps.masked_fill(gaps < 0, widest).clamp_(max=widest).cumsum(-1)  # a negative gap has overflowed
    if widest * ordered.shape[-1] >= 2**31 and (span := int(narrow.max())) >= 2**31:
        raise ValueError(f"relative coordinates must span less than 2**31, but these span at least {span}")
    narrow.masked_fill_(ordered == NO_COORDINATE, INVALID_COORDINATE)
    of_queries, of_keys = narrow.scatter(-1, order, narrow).int().split([q_coords.shape[-1], k_coords.shape[-1]], -1)
    return of_queries, of_keys


def _parts(problem: Problem, terms: Terms) -> Iterator[tuple[slice, Problem]]:
    """Ranges of queries, each with the problem that keeps only those."""
    (table, *coordinates, bounds), (batch, heads, q_len, _) = terms, problem.q.shape
    q_coords, k_coords = (x.expand(batch, -1, -1).contiguous() for x in _narrow_coordinates(*coordinates, bounds))  # type: ignore[call-arg, arg-type]
    ranges = _tables.get((bounds, table.device), _ranges, bounds, table.device)
    row_bytes = batch * heads * table.shape[1] * table.element_size()
    height = max(PROJECTION_BYTES // row_bytes // _ROW_ALIGNMENT, 1) * _ROW_ALIGNMENT
    for start in range(0, q_len, height):
        stop = min(start + height, q_len)
        support = problem.support
        if height < q_len:
            support = support._cached(("rows", start, stop), functools.partial(support.rows, start, stop))
        with without_autocast(table.device):
            projected = (problem.q[:, :, start:stop].to(table.dtype) @ table.mT).contiguous()
        scoring = problem.scoring._replace(relative=RelativeTerms(projected, q_coords, k_coords, ranges, start))
        yield slice(start, stop), problem._replace(support=support, scoring=scoring)


def forward(problem: Problem, terms: Terms, forced: str | None, out: Tensor, lse: Tensor) -> None:
    """A back end's `forward`, with the relative terms added."""
    for rows, part in _parts(problem, terms):
        # A back end writes every row, so only the first range may go straight to the results.
        part_out, part_lse = (torch.empty_like(out), torch.empty_like(lse)) if rows.start else (out, lse)
        _forward(part, forced, part_out, part_lse)
        if rows.start:
            out[:, :, rows], lse[..., rows] = part_out[:, :, rows], part_lse[..., rows]


def backward(
    problem: Problem, terms: Terms, forced: str | None, results: Results, grads: Gradients, grad_table: Tensor | None
) -> None:
    """A back end's `backward`. It also adds to `grad_table`."""
    table = terms.table
    grad_q = torch.empty_like(grads.q, dtype=table.dtype)
    key_sums, value_sums = table.new_zeros(grads.k.shape), table.new_zeros(grads.v.shape)
    for rows, part in _parts(problem, terms):
        assert part.scoring.relative is not None
        grad_projected = torch.zeros_like(part.scoring.relative.projected)
        _backward(part, forced, results, grads._replace(projected=grad_projected))
        key_sums += grads.k
        value_sums += grads.v
        with without_autocast(table.device):
            grad_q[:, :, rows] = grads.q[:, :, rows] + grad_projected @ table
            if grad_table is not None:
                of_items = grad_projected.mT @ problem.q[:, :, rows].to(table.dtype)
                grad_table += of_items.sum_to_size(grad_table.shape)
    grads.q.copy_(grad_q)
    grads.k.copy_(key_sums)
    grads.v.copy_(value_sums)
