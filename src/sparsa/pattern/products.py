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


def _partners(left: Pattern, right: Pattern) -> tuple[Tensor, Tensor, Tensor]:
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
    ends = (partners := _partners(left, right))[0]
    limits = torch.arange(0, int(ends[-1]), _PAIRS_AT_ONCE, device=left.device)
    cuts = dict.fromkeys([*torch.searchsorted(ends, limits).tolist(), left.nnz])
    return (_pairs_of(partners, right, *span) for span in itertools.pairwise(cuts))


def _check_size(left: Pattern, right: Pattern) -> None:
    """Refuses a product with too many blocks from a sample of its rows, as counting them all takes minutes."""
    if left.nnz * min(right.nnz, right._grid[1]) <= INDEX_LIMIT:
        return
    ends = (partners := _partners(left, right))[0]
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
        blocks = left._from_csr(offsets, columns, shape, size)
    else:
        _check_size(left, right)
        keys, width = _reached_keys(left, right), max(1, right._grid[1])
        blocks = left._from_blocks(keys // width, keys % width, shape, size)
    if not (len(left._bitmaps) or len(right._bitmaps)) or not blocks.nnz:
        return blocks
    words = _product_bitmaps(left, right, blocks)
    return left._from_blocks(blocks._rows(), blocks.column_indices.long(), shape, size, lambda part: words[part])


def _reached_keys(left: Pattern, right: Pattern) -> Tensor:
    """A few million pairs at a time, in whole rows, so that the memory follows the result."""
    partners, offsets = _partners(left, right), left.row_offsets.long()
    ends, parts = partners[0][offsets], [offsets.new_zeros(0)]
    limits = torch.arange(0, int(ends[-1]) + _PAIRS_AT_ONCE, _PAIRS_AT_ONCE, device=left.device)
    cuts = torch.searchsorted(ends, limits).clamp_(max=len(ends) - 1)
    for (first, before), (stop, after) in itertools.pairwise(torch.stack([offsets[cuts], ends[cuts]], 1).tolist()):
        if after > before and gpu.serves(left.column_indices, right.column_indices):
            parts.append(gpu.pair_keys(partners, right, first, stop, after - before).unique())
        else:
            parts.append(_pairs_of(partners, right, first, stop).keys.unique())
        check_block_count(sum(map(len, parts)))
    return torch.cat(parts)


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
