"""Plans for the indexed kernels."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from sparsa.kernels.attention.problem import LONGEST, Gradients, Problem, Results, alignment
from sparsa.kernels.attention.triton.arguments import tokens
from sparsa.kernels.attention.triton.config import head_shape
from sparsa.kernels.attention.triton.features import describe
from sparsa.kernels.attention.triton.indexed import arguments
from sparsa.kernels.attention.triton.indexed.arguments import Outputs
from sparsa.kernels.attention.triton.indexed.block_kernels import attn_blocks_bwd, attn_blocks_fwd, attn_blocks_merge
from sparsa.kernels.attention.triton.indexed.choosers import choosers
from sparsa.kernels.attention.triton.indexed.config import (
    Config,
    for_blocks,
    for_few_rows,
    for_many_rows,
    for_rows,
    limits,
)
from sparsa.kernels.attention.triton.indexed.merging import Partials
from sparsa.kernels.attention.triton.indexed.row_kernels import (
    attn_deltas,
    attn_rows_bwd,
    attn_rows_fwd,
    attn_rows_merge,
)
from sparsa.kernels.attention.triton.indexed.steps import Incoming
from sparsa.kernels.attention.triton.schedule import packable_heads
from sparsa.pattern.validate import INDEX_LIMIT, ceil_div
from sparsa.runtime.env import card_of
from sparsa.runtime.gpu_launch import first_that_fits, launch
from sparsa.runtime.symbols import larger, smaller
from sparsa.support.selection import Selection, has_selection, split

_MOST_SPLIT_LANES = 1 << 15  # in all rows. More keep a GPU busy unsplit.
_MERGED_ELEMENTS = 8192
_CACHED_BYTES = 20 << 20  # of keys, values and their gradients, in L2
_PARTIAL_BYTES = 1 << 29
_BACKWARD_CHOICES = 1024  # in an item, which adds to its keys' gradients once
_FEWEST_CHOOSERS = 32  # of a block, on average


def _fitting(plan: Callable[[Config], None], problem: Problem, is_backward: bool = False) -> None:
    first_that_fits(functools.partial(plan, limit) for limit in limits(problem, is_backward))


def _launch(kernel: Any, programs: int, config: Config, *given: Any) -> None:
    launch(kernel, programs, *given, num_warps=config.warps, num_stages=config.stages, maxnreg=config.registers)


def _partials(like: Tensor, slots: int, width: int) -> Partials:
    return Partials(like.new_empty((slots, width)), like.new_empty((slots, 2), dtype=torch.float32))


def _goes_by_blocks(problem: Problem, selection: Selection, is_backward: bool = False) -> bool:
    """Whether many choose each block, and moving their queries to it costs less than moving it to each of them."""
    size, choices = arguments.run_of(selection), problem.q.shape[2] * selection.starts.shape[1]
    if problem.cache is not None or size < 16 or size <= (1 if is_backward else 4) * packable_heads(problem):
        return False
    return _FEWEST_CHOOSERS * ceil_div(problem.k.shape[2], size) <= choices < INDEX_LIMIT // 2


def _by_rows(problem: Problem, selection: Selection | None, results: Outputs, earlier: Outputs | None) -> None:
    inputs, pages, target, is_latent, shapes = arguments.forward_arguments(problem, results, earlier)
    mask, (scores, features), lse = arguments.mask_of(problem), describe(problem), results[1]

    def plan(limit: Config) -> None:
        config, heads = for_rows(problem, limit, problem.q.shape[2] if selection is None else 1)
        run, lists, rows = 0, arguments.NO_LISTS, arguments.rows_of(problem, mask, heads, config.height)
        splits = bool(rows.total * config.lanes <= _MOST_SPLIT_LANES and rows.total * rows.capacity < 2**33)
        config = replace(
            config, page=0 if pages.table is None else int(problem.k.shape[2]), masked=mask.predicate is not None,
            latent=is_latent, splits=splits,
        )  # fmt: skip
        config = (for_few_rows if splits else for_many_rows)(problem, config)
        if selection is not None:
            run, lists = arguments.run_of(selection), arguments.listed_choices(problem, mask, selection)
        elif mask.predicate is not None:
            run = min(int(mask.predicate.grain), config.columns)
            kept = arguments.listed_positions(problem, run)
            config = replace(config, by_position=kept is not None)
            lists = kept or arguments.listed_tiles(problem, mask, config.height, run)
        config, programs, partials, cuts = replace(config, run=run), rows.total, Partials(lse, lse), None
        if splits:
            most = ceil_div(rows.total * ceil_div(rows.capacity, config.columns), 2)
            programs = smaller(most, config.shares * card_of(lse.device).processors)
            partials = _partials(lse, (programs + rows.total) * config.lanes, shapes[2].padded)
            cuts = lse.new_empty((rows.total, 2), dtype=torch.int32)
        given = inputs, pages, target, partials, cuts, rows, lists, scores, features, config, *shapes
        _launch(attn_rows_fwd, programs, config, *given)
        if splits:
            merging = target, partials, cuts, rows._replace(masking=None), scores._replace(function=None), config
            at_once = max(4, _MERGED_ELEMENTS // (shapes[2].padded * (1 if rows.total <= 32 else 8)))
            launch(attn_rows_merge, rows.total * heads * config.height, *merging, shapes[2], at_once)

    _fitting(plan, problem)


def _by_blocks(problem: Problem, whole: Any, selection: Selection, results: Outputs, earlier: Outputs | None) -> None:
    """Each choice leaves a partial result, so heads run a few at a time."""
    inputs, pages, target, is_latent, shapes = arguments.forward_arguments(problem, results, earlier)
    q, mask, (scores, features) = problem.q, arguments.mask_of(problem), describe(problem)
    rows, places = arguments.rows_of(problem, mask, 1, q.shape[2]), selection.starts.shape[1]
    size = q.shape[2] * places * shapes[2].padded * q.element_size()
    together = smaller(larger(_PARTIAL_BYTES // size, 1), rows.total)

    def plan(limit: Config) -> None:
        config = for_blocks(problem, limit, arguments.run_of(selection))
        config = replace(config, masked=mask.predicate is not None, latent=is_latent)
        who, partials = (
            choosers(whole, config.lanes, q.device),
            _partials(q, together * q.shape[2] * places, shapes[2].padded),
        )
        for turn in range(ceil_div(rows.total, together)):
            first, streams = turn * together, smaller(together, rows.total - turn * together)
            partials.statistics.zero_()
            given = inputs, pages, partials, first, rows, who, scores, features, config, *shapes
            _launch(attn_blocks_fwd, streams * who.item_count, config, *given)
            merging = target, partials, first, places, scores._replace(function=None), shapes[2]
            launch(attn_blocks_merge, streams * q.shape[2], *merging, num_warps=1 + (shapes[2].padded > 128))

    _fitting(plan, problem)


def in_parts(problem: Problem, out: Tensor, lse: Tensor, unselected: Callable[[Problem, Tensor, Tensor], None]) -> None:
    """Plans a mask's selections, after `unselected` has planned the rest."""
    if not has_selection(problem.support):
        return unselected(problem, out, lse)
    whole, earlier = problem.support, None
    selection, within, rest = split(whole, out.device)
    if rest is not None:
        earlier = out.new_empty(out.shape), lse.new_empty(lse.shape)
        in_parts(problem._replace(support=rest), *earlier, unselected)
        problem = problem._replace(scoring=problem.scoring._replace(sinks=None))
    problem = problem._replace(support=within)
    if _goes_by_blocks(problem, selection):
        return _by_blocks(problem, whole, selection, (out, lse), earlier)
    return _by_rows(problem, selection, (out, lse), earlier)


def cached_forward(problem: Problem, out: Tensor, lse: Tensor) -> None:
    in_parts(problem, out, lse, lambda rest, *results: _by_rows(rest, None, results, None))


def add_gradients(problem: Problem, results: Results, sums: Gradients) -> None:
    """Adds those of the selection that `split` finds to float32 sums."""
    (q, k, v), (out, lse, grad_out, grad_lse), whole = problem[:3], results, problem.support
    selection, within, _ = split(whole, q.device)
    problem = problem._replace(support=within)
    if grad_out.stride(3) != 1 or grad_out.stride(2) > LONGEST:
        grad_out = grad_out.new_empty(grad_out.shape).copy_(grad_out)
    align, mask = alignment(q, k, v, out, grad_out, *sums[:3]), arguments.mask_of(problem)
    (scores, features), shapes = describe(problem), (head_shape(q.shape[3], align), head_shape(v.shape[3], align))
    outputs, *read = (tokens(x, align, None) for x in (out, q, grad_out))
    incoming = Incoming(*read, lse, lse.stride(0), lse.new_empty(lse.shape[1:]))  # type: ignore[call-arg, arg-type]
    height = 32 if shapes[1].padded * q.element_size() <= 512 else 16  # More would not fit in registers.
    given = outputs, incoming, grad_lse, scores._replace(function=None), features, height, shapes[1]
    launch(attn_deltas, q.shape[0] * q.shape[1] * ceil_div(q.shape[2], height), *given)
    tensors = incoming, *(tokens(x, align, None) for x in (k, v, *sums[:3]))

    def plan(limit: Config) -> None:
        limit, run = replace(limit, masked=mask.predicate is not None), arguments.run_of(selection)
        if _goes_by_blocks(problem, selection, True):
            config = for_blocks(problem, limit, run, True)
            rows, who = arguments.rows_of(problem, mask, 1, q.shape[2]), choosers(whole, _BACKWARD_CHOICES, q.device)
            given = *tensors, rows, who, scores, features, config, *shapes
            return _launch(attn_blocks_bwd, rows.total * who.item_count, config, *given)
        config, heads = for_rows(problem, limit, 1)
        config = for_many_rows(problem, replace(config, run=run), True)
        rows, lists = arguments.rows_of(problem, mask, heads, 1), arguments.listed_choices(problem, mask, selection)
        size = k.shape[2] * (k.shape[3] + v.shape[3]) * (4 + k.element_size())
        parts = larger(smaller(ceil_div(size, _CACHED_BYTES), lists.room * run // (4 * heads)), 1)
        given = *tensors, rows, lists, parts, scores, features, config, *shapes
        return _launch(attn_rows_bwd, rows.total * parts, config, *given)

    _fitting(plan, problem, True)
