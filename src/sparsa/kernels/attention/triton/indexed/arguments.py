"""A problem as the arguments of the indexed kernels."""

import functools
from typing import Any

import torch
from torch import Tensor

from sparsa.kernels.attention.problem import LONGEST, Problem, alignment
from sparsa.kernels.attention.triton.arguments import tokens
from sparsa.kernels.attention.triton.config import HeadShape, head_shape
from sparsa.kernels.attention.triton.indexed.list_kernels import Chosen, attn_list_chosen, attn_list_tiles
from sparsa.kernels.attention.triton.indexed.merging import Target
from sparsa.kernels.attention.triton.indexed.rows import LISTED_ROWS, Lists, Rows
from sparsa.kernels.attention.triton.indexed.steps import Inputs, Pages
from sparsa.kernels.attention.triton.planner import row_capacity
from sparsa.kernels.attention.triton.schedule import Masking
from sparsa.pattern.validate import ceil_div
from sparsa.runtime.env import is_capturing
from sparsa.runtime.gpu_launch import launch
from sparsa.runtime.plan import Planned, empty, observed
from sparsa.runtime.specs import starts_with
from sparsa.runtime.symbols import either, larger, smaller
from sparsa.runtime.tables import derived
from sparsa.scores.expression import Expression
from sparsa.scores.triton import emitted, kernel_inputs
from sparsa.support.banded import Banded, banded
from sparsa.support.selection import Selection
from sparsa.support.support import Support

_MOST_KEPT_TILES = 1 << 22
NO_LISTS = Lists(None, None, 0)
Outputs = tuple[Tensor, Tensor]  # `out` and `lse`


def mask_of(problem: Problem) -> Banded:
    """A plain band needs no table, so a new one costs nothing."""
    if (band := problem.support.diagonals()) is None or band[2] != 1:
        return banded(problem.support, problem.q.device)
    *_, rows, columns = problem.support.shape
    return Banded(smaller(larger(band[0], -rows), columns), larger(smaller(band[1], columns), -rows), None)


def _masking(mask: Banded) -> Masking | None:
    if mask.predicate is None:
        return None
    return Masking(observed(emitted)(mask.predicate.expression).value, kernel_inputs(mask.predicate), None)


def rows_of(problem: Problem, mask: Banded, packed_heads: int, height: int) -> Rows:
    (batch, heads, q_len, _), (mask_items, mask_heads), cache = problem.q.shape, problem.mask_lead, problem.cache
    capacity, tiles, is_whole = problem.lengths[1], ceil_div(q_len, height), cache is not None and cache.is_whole
    groups, masking = heads // packed_heads, _masking(mask)
    return Rows(
        batch * groups * tiles, groups, tiles, packed_heads, heads // problem.k.shape[1],
        heads // mask_heads, mask_heads, either(mask_items > 1, mask_heads, 0), q_len, capacity, mask.lo, mask.hi,
        int(is_whole), capacity if is_whole else q_len, masking,
        *((None, 0) if cache is None else (cache.lengths, cache.lengths.stride(0))),
    )  # fmt: skip


def run_of(selection: Selection) -> int:
    return min(int(selection.size), LONGEST)


def _empty_lists(rows: Rows, room: int, device: torch.device) -> Lists:
    return Lists(empty((rows.total,), torch.int32, device), empty((rows.total, room), torch.int32, device), room)


def listed_choices(problem: Problem, mask: Banded, selection: Selection) -> Lists:
    numbers, starts, _ = selection
    rows = rows_of(problem, mask._replace(predicate=None), problem.q.shape[1] // problem.mask_lead[1], 1)
    lists = _empty_lists(rows, starts.shape[1], problem.q.device)
    chosen = Chosen(numbers, either(numbers.shape[0] > 1, numbers.shape[1], 0), starts, starts.shape[0])
    together, warps = (32, 1) if lists.room <= 64 else (512, 4)
    launch(attn_list_chosen, rows.total, rows, lists, chosen, run_of(selection), together, num_warps=warps)
    return lists


@observed
@functools.lru_cache(1024)
def _looks_up(expression: Expression) -> bool:
    return any(node.op == "lookup" for node in expression.nodes)


def listed_tiles(problem: Problem, mask: Banded, height: int, width: int) -> Lists:
    rows = rows_of(problem, mask, problem.q.shape[1] // problem.mask_lead[1], height)
    return _tiles_for(rows, mask, height, width, problem.q.device)


def _tiles_for(rows: Rows, mask: Banded, height: int, width: int, device: torch.device) -> Lists:
    assert mask.predicate is not None
    lists = _empty_lists(rows, row_capacity((mask.lo, mask.hi), height, width, rows.capacity), device)
    (of_queries, of_keys, _), examines = kernel_inputs(mask.predicate), _looks_up(mask.predicate.expression)
    bounds = observed(emitted)(mask.predicate.expression).bounds
    is_long = bool(of_keys and not examines and rows.capacity > 16384)  # One program reads the whole row.
    together = (16384 if is_long else 4096) // width if examines or of_keys else 512
    given = rows, lists, of_queries, of_keys, bounds, height, width, together, examines
    launch(attn_list_tiles, rows.total, *given, num_warps=16 if is_long else 8)
    return lists


def listed_positions(problem: Problem, width: int) -> Lists | None:
    """For single queries, lists that last as long as the mask does, which saves each later call a launch."""
    if problem.cache is None or problem.q.shape[2] != 1:
        return None
    return _lists_of_mask(problem.support, width, problem.q.device)


@derived
def _lists_of_mask(support: Support, width: int, device: torch.device) -> Lists | None:
    """None where listing every row of the mask could cost much more than listing a step's."""
    rows, columns = support.shape[-2:]
    if is_capturing() or (rows > 1 and (support.rule.holds_tensors or support.explicit is not None)):
        return None
    if support.entries * ceil_div(rows, LISTED_ROWS.value) * ceil_div(columns, width) > _MOST_KEPT_TILES:
        return None
    return _planned_lists(banded(support, device), support.entries, rows, columns, width, device)


def _plan_lists(mask: Banded, entries: int, height: int, keys: int, width: int, device: torch.device) -> Lists:
    tiles = ceil_div(height, LISTED_ROWS.value)
    rows = Rows(entries * tiles, 1, tiles, 1, 1, 1, 1, 1, height, keys, *mask[:2], 0, height, _masking(mask), None, 0)
    return _tiles_for(rows, mask, 1 if height == 1 else LISTED_ROWS.value, int(width), device)


_planned_lists = Planned(_plan_lists)


def forward_arguments(
    problem: Problem, results: Outputs, earlier: Outputs | None
) -> tuple[Inputs, Pages, Target, bool, tuple[HeadShape, Any, HeadShape]]:
    """The first three, whether attention is latent, and the shapes of the keys, their tails and the values."""
    (q, k, v), (out, lse), table = problem[:3], results, problem.cache and problem.cache.pages
    first, first_lse = earlier or (out, None)
    align, size = alignment(q, k, v, out, first), int(q.shape[3])
    main = 1 << size.bit_length() - 1
    is_latent = v.shape[3] in (main, size) and starts_with(k, v)
    is_shorter = is_latent and v.shape[3] < size
    if not (16 <= main < size and (is_shorter or (not is_latent and head_shape(size - main, 1).padded < main))):
        main = size
    parts = q, q[..., main % size :], k, k[..., main % size :], v
    return (
        Inputs(*(tokens(x, align, None) for x in parts)),
        Pages(None, 0, 0, 0) if table is None else Pages(table, table.stride(0), table.stride(1), k.shape[0] - 1),
        Target(tokens(out, align, None), lse, lse.stride(0), tokens(first, align, None), first_lse),
        bool(is_latent and v.shape[3] == main),
        (
            head_shape(main, align),
            head_shape(size - main, align) if main < size else None,
            head_shape(v.shape[3], align),
        ),
    )
