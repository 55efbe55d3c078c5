"""Which blocks meet in a product of two patterns, and the pattern of the result."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from sparsa.pattern import compiled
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


def _pairing(left: Pattern, right: Pattern) -> tuple[Tensor, Callable[[int, int], Pairs]]:
    """The number of pairs before each block of `left`, then their total; and the pairs of a range of those blocks."""
    lead, _, inner = left._coordinates()
    partner_rows, rows = lead * right._grid[0] + inner, left._rows()
    starts = right.row_offsets[partner_rows].long()
    ends = F.pad((right.row_offsets[partner_rows + 1] - starts).cumsum(0), (1, 0))

    def pairs_of(first: int, stop: int) -> Pairs:
        offsets = ends[first : stop + 1] - ends[first]
        owner = rows_of(offsets, int(offsets[-1]))
        partner = (starts[first:stop] - offsets[:-1])[owner] + torch.arange(len(owner), device=left.device)
        owner += first
        return Pairs(owner, partner, rows[owner] * right._grid[1] + right.column_indices[partner])

    return ends, pairs_of


def matching_pairs(left: Pattern, right: Pattern) -> Iterator[Pairs]:
    """All pairs, a few million at a time. The patterns have one block size and the same leading dimensions."""
    ends, pairs_of = _pairing(left, right)
    limits = torch.arange(0, int(ends[-1]), _PAIRS_AT_ONCE, device=left.device)
    cuts = dict.fromkeys([*torch.searchsorted(ends, limits).tolist(), left.nnz])
    return itertools.starmap(pairs_of, itertools.pairwise(cuts))


def _check_size(left: Pattern, right: Pattern) -> None:
    """Refuses a product with too many blocks from a sample of its rows, as counting them all takes minutes."""
    if left.nnz * min(right.nnz, right._grid[1]) <= INDEX_LIMIT:
        return
    ends, pairs_of = _pairing(left, right)
    if (total := int(ends[-1])) <= INDEX_LIMIT:
        return
    # Rows are drawn in proportion to their pairs, so each stands for an equal share of the total.
    share, blocks = total // _SAMPLED_ROWS, 0
    marks = torch.arange(_SAMPLED_ROWS, device=left.device) * share + share // 2
    for row in torch.searchsorted(ends[left.row_offsets], marks, right=True).tolist():
        keys = pairs_of(*left.row_offsets[row - 1 : row + 1].tolist()).keys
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
    parts = [left.row_offsets.new_zeros(0, dtype=torch.int64)]
    for pairs in matching_pairs(left, right):
        parts.append(pairs.keys.unique())
        check_block_count(sum(map(len, parts[::2])))  # Only neighbouring parts can share a row.
    return torch.cat(parts).unique()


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
