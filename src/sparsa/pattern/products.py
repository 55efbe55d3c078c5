"""Which blocks meet in a product of two patterns, and the pattern of the result."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from sparsa.pattern import compiled, gpu
from sparsa.pattern.algebra import alike, common_lead, find
from sparsa.pattern.bitmaps import chunks, pack, unpack
from sparsa.pattern.csr import rows_of
from sparsa.pattern.validate import INDEX_LIMIT, check_block_count, checked_shape

if TYPE_CHECKING:
    from sparsa.pattern.pattern import Pattern

_PAIRS_AT_ONCE = 1 << 22
_SAMPLED_ROWS = 64


class Pairs(NamedTuple):
    """Block `left[n]` meets block `right[n]` at position `keys[n]` of the product's flattened layout. All int64."""

    left: Tensor
    right: Tensor
    keys: Tensor


def partners_of(left: Pattern, right: Pattern) -> tuple[Tensor, Tensor, Tensor]:
    """For each block of `left`: the pairs before it (and then their total), its row, and its first partner."""
    lead, _, inner = left._coordinates()
    partner_rows, rows = lead * right._grid[0] + inner, left._rows()
    starts = right.row_offsets[partner_rows].long()
    return F.pad((right.row_offsets[partner_rows + 1] - starts).cumsum(0), (1, 0)), rows, starts


def _pairs_of(partners: tuple[Tensor, Tensor, Tensor], right: Pattern, first: int, stop: int) -> Pairs:
    """Of a range of the left blocks."""
    ends, rows, starts = partners
    offsets = ends[first : stop + 1] - ends[first]
    owner = rows_of(offsets, int(offsets[-1]))
    partner = (starts[first:stop] - offsets[:-1])[owner] + torch.arange(len(owner), device=ends.device)
    owner += first
    return Pairs(owner, partner, rows[owner] * right._grid[1] + right.column_indices[partner])


def matching_pairs(left: Pattern, right: Pattern) -> Iterator[Pairs]:
    """All pairs, a few million at a time. The patterns have one block size and the same leading dimensions."""
    ends = (partners := partners_of(left, right))[0]
    limits = torch.arange(0, int(ends[-1]), _PAIRS_AT_ONCE, device=left.device)
    cuts = dict.fromkeys([*torch.searchsorted(ends, limits).tolist(), left.nnz])
    return (_pairs_of(partners, right, *span) for span in itertools.pairwise(cuts))


def _check_size(left: Pattern, right: Pattern) -> None:
    """Refuses a product with too many blocks from a sample of its rows, as counting them all takes minutes."""
    if left.nnz * min(right.nnz, right._grid[1]) <= INDEX_LIMIT:
        return
    ends = (partners := partners_of(left, right))[0]
    if (total := int(ends[-1])) <= INDEX_LIMIT:
        return
    # Rows are drawn in proportion to their pairs, so each stands for an equal share of the total.
    share, blocks = total // _SAMPLED_ROWS, 0
    marks = torch.arange(_SAMPLED_ROWS, device=left.device) * share + share // 2
    for row in torch.searchsorted(ends[left.row_offsets], marks, right=True).tolist():
        keys = _pairs_of(partners, right, *left.row_offsets[row - 1 : row + 1].tolist()).keys
        blocks += share * len(keys.unique()) // len(keys)
    if blocks > INDEX_LIMIT:
        raise ValueError(
            f"a pattern holds at most {INDEX_LIMIT} blocks, and this product has about {blocks:.2g}; "
            "sparsa.matmul(a, b, pattern=...) computes only the entries that you choose"
        )


def pairs_within(left: Pattern, right: Pattern, result: Pattern) -> Iterator[Pairs]:
    """The pairs that land in a block of `result`, with that block's number as their key."""
    stored = result._keys()
    for pairs in matching_pairs(left, right):
        blocks = find(stored, pairs.keys)
        wanted = (blocks >= 0).nonzero()[:, 0]
        yield Pairs(pairs.left[wanted], pairs.right[wanted], blocks[wanted])


def product(left: Pattern, right: Pattern) -> Pattern:
    """Entry `(i, j)` is present if some `k` has `(i, k)` in `left` and `(k, j)` in `right`."""
    if left.shape[-1] != right.shape[-2]:
        raise ValueError(f"cannot multiply patterns of shapes {tuple(left.shape)} and {tuple(right.shape)}")
    size = min(left.block_size, right.block_size)
    shape = checked_shape((*common_lead(left, right), left.shape[-2], right.shape[-1]), size)
    left, right = alike(left, right)
    if compiled.serves(left.row_offsets, right.row_offsets):
        if compiled.has_more_pairs(left, right, INDEX_LIMIT):
            _check_size(left, right)
        offsets, columns = compiled.product(left, right)
    else:
        _check_size(left, right)
        offsets, columns = _reached(left, right)
    blocks = left._from_csr(offsets, columns, shape, size)
    if not (len(left._bitmaps) or len(right._bitmaps)) or not blocks.nnz:
        return blocks
    words = _product_bitmaps(left, right, blocks)
    return left._from_blocks(blocks._rows(), blocks.column_indices.long(), shape, size, lambda part: words[part])


def _reached(left: Pattern, right: Pattern) -> list[Tensor]:
    """The offsets and columns. It takes a few million pairs at a time, so that the memory follows the result."""
    partners, offsets, width = partners_of(left, right), left.row_offsets.long(), right._grid[1]
    ends, found, columns, count = partners[0][offsets], torch.zeros_like(offsets), [left.column_indices[:0]], 0
    in_triton = gpu.serves(left.column_indices, right.column_indices)
    at_once = _PAIRS_AT_ONCE << in_triton  # The kernel lists only the keys.
    limits = torch.arange(0, int(ends[-1]) + at_once, at_once, device=left.device)
    cuts = torch.searchsorted(ends, limits).clamp_(max=len(ends) - 1)
    bounds = torch.stack([cuts, offsets[cuts], ends[cuts]], 1).tolist()
    for (top, first, before), (bottom, stop, after) in itertools.pairwise(bounds):
        if after == before:
            found[top : bottom + 1] = count
            continue
        # Keys count from the first of these rows, because 32 bits sort four times as fast as 64.
        dtype = torch.int32 if (bottom - top + 1) * width <= INDEX_LIMIT else torch.int64
        if in_triton:
            keys = gpu.pair_keys(partners, right, (first, stop, top), offsets.new_empty(after - before, dtype=dtype))
        else:
            keys = (_pairs_of(partners, right, first, stop).keys - top * width).to(dtype)
        keys = keys.unique()
        stops = torch.arange(width, (bottom - top + 1) * width, width, dtype=dtype, device=keys.device)
        torch.add(torch.searchsorted(keys, stops), count, out=found[top + 1 : bottom + 1])
        check_block_count(count := count + len(keys))
        columns.append(keys.remainder_(width).int())
    found[bounds[-1][0] :] = count
    return [found, torch.cat(columns)]


def _product_bitmaps(left: Pattern, right: Pattern, result: Pattern) -> Tensor:
    size, left_words, right_words = left.block_size, left._words(), right._words()
    words = left._bitmaps.new_zeros(result.nnz, *left._bitmaps.shape[1:])
    for pairs in pairs_within(left, right, result):
        for part in chunks(len(pairs.keys), 4 * size * size):
            x, y = unpack(left_words(pairs.left[part]), size), unpack(right_words(pairs.right[part]), size)
            # A full block's bitmap passes the shape, where two of them must not meet.
            inner = left.column_indices[pairs.left[part], None] * size + torch.arange(size, device=left.device)
            met = (x & (inner < left.shape[-1])[:, None]).float() @ y.float()
            blocks, slots = pairs.keys[part].unique(return_inverse=True)
            words[blocks] |= pack(met.new_zeros(len(blocks), size, size).index_add_(0, slots, met) > 0)
    return words
