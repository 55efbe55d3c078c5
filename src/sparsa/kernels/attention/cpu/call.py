"""The structures of call.h, as tuples with the same fields in the same order."""

from typing import Any

import torch
from torch import Tensor

from sparsa.kernels.attention.cpu.emitter import addresses_of
from sparsa.kernels.attention.dropout import drop_threshold
from sparsa.kernels.attention.problem import ACTIVATIONS, Bias, Cache, Problem, RelativeTerms
from sparsa.scores.mods.program import MOST_DIMENSIONS, ScoreFunction
from sparsa.support.tiles import Tiles

Structure = tuple[Any, ...]

_BIAS_TYPES = (torch.float32, torch.float64, torch.bfloat16, torch.float16)
_NO_VIEW = (None, 0, 0, 0, 0)


def view(x: Tensor | None) -> Structure:
    return _NO_VIEW if x is None else (x, *x.stride())


def broadcast_view(x: Tensor | None) -> Structure:
    """The first four dimensions, where those of size 1 serve every index."""
    return _NO_VIEW if x is None else (x, *(x.stride(dim) * (x.shape[dim] > 1) for dim in range(4)))


def _tiles(tiles: Tiles, mask_lead: tuple[int, int]) -> Structure:
    spans_stride = 0 if tiles.spans is None else tiles.spans.stride(0) * (tiles.spans.shape[0] > 1)
    tensors = tiles.row_offsets, tiles.columns, tiles.kinds, tiles.bitmaps, tiles.spans
    return *tensors, spans_stride, tiles.height, *tiles.band, *mask_lead


def _bias(bias: Bias | None) -> Structure:
    if bias is None:
        return _NO_VIEW, 0, None, None, 0, 0, 0
    values, pattern, lead = bias
    indices = (None, None, 0) if pattern is None else (pattern.row_offsets, pattern.column_indices, pattern.block_size)
    return broadcast_view(values), _BIAS_TYPES.index(values.dtype), *indices, *lead


def _relative(terms: RelativeTerms | None) -> Structure:
    if terms is None:
        return _NO_VIEW, None, None, None, 0, 0, 0
    projected, q_coords, k_coords, ranges, first_query = terms
    return view(projected), q_coords, k_coords, ranges, ranges.shape[0], first_query, projected.shape[2]


def _integers(x: Tensor | None) -> Structure:
    return (None, 0, 0, 0) if x is None else (x, int(x.dtype is torch.int64), *x.stride(), 0)[:4]


def _cache(cache: Cache | None, k: Tensor) -> Structure:
    if cache is None:
        return _integers(None), _integers(None), 0, 0, 0
    return _integers(cache.lengths), _integers(cache.pages), int(cache.is_whole), k.shape[2], k.shape[0] - 1


def _table(x: Tensor | None, slot_stride: int = 0) -> Structure:
    sizes, strides = ((), ()) if x is None else (x.shape, x.stride())
    padding = (0,) * (MOST_DIMENSIONS - len(sizes))
    return x, slot_stride, *sizes, *padding, *strides, *padding


def _function(function: ScoreFunction | None) -> Structure:
    if function is None:
        return None, None, 0
    program, numbers, tables, sums = function
    sums = sums or (None,) * len(tables)
    return (
        *addresses_of(program), len(tables), *map(_table, tables),
        *(_table(None) if x is None else _table(x[0], x.stride(0)) for x in sums), *numbers,
    )  # fmt: skip


def describe(
    problem: Problem, out: Tensor | None, lse: Tensor | None, tiles: Tiles, config: Any, threads: int
) -> Structure:
    """A `Call`."""
    q, k, v, _, mask_lead, scoring = problem[:6]
    return (
        view(q), view(k), view(v), view(out), *((None, None) if lse is None else (lse[0], lse[1])),
        q.shape[0], q.shape[1], k.shape[1], *problem.lengths, q.shape[3], v.shape[3],
        _tiles(tiles, mask_lead), config.heads_per_tile, config.by_entry, threads,
        scoring.scale * 1.0, scoring.out_scale / (1 - scoring.dropout_p), ACTIVATIONS.index(scoring.activation),
        scoring.sinks, scoring.seed,
        0 if scoring.seed is None else drop_threshold(scoring.dropout_p),
        _bias(scoring.bias), _relative(scoring.relative), _cache(problem.cache, k), _function(scoring.function),
    )  # fmt: skip
