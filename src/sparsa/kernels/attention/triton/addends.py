"""The addends that are looked up entry by entry: a sparse bias, and relative positions."""

from typing import NamedTuple

import triton
import triton.language as tl

from sparsa.kernels.attention import problem
from sparsa.kernels.attention.triton.features import Places, Scores

INVALID_COORDINATE = tl.constexpr(problem.INVALID_COORDINATE)


class Spot(NamedTuple):
    """Where a tile of scores lies. All but `batch` broadcast to the tile, whichever way round it is held."""

    batch: tl.tensor
    head: tl.tensor
    query: tl.tensor
    key: tl.tensor
    # The same, or a value that stands for all those in the same block of a sparse bias, to share one search.
    query_group: tl.tensor
    key_group: tl.tensor
    # A query, a key and an offset, where `query - key + offset` is the spot's distance. See `hopper.heads.tile_spot`.
    near: tl.tuple | None = None


@triton.jit
def _find_block(s: Scores, at: Spot, BLOCK: tl.constexpr) -> tl.tensor:
    """The number of the bias's block at each spot, or -1."""
    index, wanted = s.bias_index, at.key_group // BLOCK
    row = (
        at.batch * index.batch.to(tl.int64)
        + at.head * index.head.to(tl.int64)
        + tl.minimum(at.query_group, s.q_len - 1) // BLOCK
    )
    first, stop = tl.load(index.row_offsets + row) + 0 * wanted, tl.load(index.row_offsets + row + 1)
    for halving in range(index.halvings - 1, -1, -1):
        leap = 1 << halving
        within = leap < stop - first
        passed = within & (tl.load(index.columns + first + leap, within, 0) <= wanted)
        first = tl.where(passed, first + leap, first)
    return tl.where(tl.load(index.columns + first, first < stop, -1) == wanted, first, -1)


@triton.jit
def bias_offsets(s: Scores, places: Places, at: Spot, F: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Each spot's offset in the bias or its gradient, and whether it has one."""
    start = at.batch * places.batch.to(tl.int64) + at.head * places.head.to(tl.int64)
    inside = (at.query < s.q_len) & (at.key < s.kv_len)
    block = _find_block(s, at, F.bias_block)
    row = block.to(tl.int64) * F.bias_block + at.query % F.bias_block
    return start + row * F.bias_block + at.key % F.bias_block, inside & (block >= 0)


@triton.jit
def relative_term(s: Scores, at: Spot, TERM: tl.constexpr, F: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Where each query's projections start, each spot's row in the term's table, its last row, and who takes part."""
    r, q_len, kv_len = s.relative, s.q_len, s.kv_len
    lo, hi, first = tl.load(r.ranges + 3 * TERM), tl.load(r.ranges + 3 * TERM + 1), tl.load(r.ranges + 3 * TERM + 2)
    term, query = at.batch.to(tl.int64) * F.terms + TERM, at.query - r.first_query
    projected = (query >= 0) & (query < r.queries)
    of_query = tl.load(r.q_coords + term * q_len + at.query, projected, INVALID_COORDINATE)
    of_key = tl.load(r.k_coords + term * kv_len + at.key, at.key < kv_len, INVALID_COORDINATE)
    distance = tl.minimum(tl.maximum(of_query.to(tl.int64) - of_key, lo), hi)
    start = ((at.batch * s.heads.to(tl.int64) + at.head) * r.queries.to(tl.int64) + query) * r.table_rows.to(
        tl.int64
    ) + first
    return start, (distance - lo).to(tl.int32), hi - lo, of_query != INVALID_COORDINATE, of_key != INVALID_COORDINATE


@triton.jit
def add_looked_up(scores: tl.tensor, s: Scores, at: Spot, F: tl.constexpr) -> tl.tensor:
    for term in tl.static_range(tl.constexpr(F.terms)):
        start, row, _, query_valid, key_valid = relative_term(s, at, term, F)
        scores += tl.load(s.relative.projected + start + row, query_valid & key_valid, 0.0)
    if s.bias is not None:
        offsets, present = bias_offsets(s, s.bias_places, at, F)
        scores += tl.load(s.bias + offsets, present, 0.0).to(tl.float32)
    return scores


@triton.jit
def add_bias_gradient(
    grad: tl.tensor, places: Places, d_scores: tl.tensor, s: Scores, at: Spot, F: tl.constexpr
) -> None:
    offsets, present = bias_offsets(s, places, at, F)
    tl.atomic_add(grad + offsets, d_scores, present & (d_scores != 0), sem="relaxed")


@triton.jit
def add_relative_gradient(grad: tl.tensor, d_scores: tl.tensor, s: Scores, at: Spot, F: tl.constexpr) -> None:
    """For a tile whose rows are queries. Most keys are clipped to the two ends, which are summed first."""
    for term in tl.static_range(tl.constexpr(F.terms)):
        start, row, last, query_valid, key_valid = relative_term(s, at, term, F)
        share = tl.where(query_valid & key_valid, d_scores, 0.0)
        below = tl.sum(tl.where(row == 0, share, 0.0), 1, keep_dims=True)
        above = tl.sum(tl.where((row == last) & (row > 0), share, 0.0), 1, keep_dims=True)
        tl.atomic_add(grad + start, below, query_valid, sem="relaxed")
        tl.atomic_add(grad + start + last, above, query_valid, sem="relaxed")
        tl.atomic_add(grad + start + row, share, (row > 0) & (row < last) & (share != 0), sem="relaxed")
