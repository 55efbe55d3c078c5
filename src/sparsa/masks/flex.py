"""FlexAttention's block masks."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from sparsa.masks.arguments import Device, finished
from sparsa.masks.function import reason_of, rule_of, warn_untraced
from sparsa.masks.mask import Mask
from sparsa.masks.tracing import placed
from sparsa.pattern import Pattern, bitmaps
from sparsa.pattern.validate import ceil_div, check_range, checked_shape
from sparsa.scores.tracer import Trace
from sparsa.support import covering
from sparsa.support.rules import EVERYTHING, Rule
from sparsa.support.support import Support
from sparsa.tensor.tracing import untraced

if TYPE_CHECKING:
    from torch.nn.attention.flex_attention import BlockMask

_PARTIAL, _FULL = 1, 2


@untraced
def from_flex(block_mask: BlockMask, *, block_size: int | None = None, device: Device = None) -> Mask:
    """Keeps a `BlockMask`'s full blocks and, in its other blocks, the entries where its `mask_mod` is True.

    `mask_mod` is traced as in `from_function`, for the block mask's own batch and head counts.
    """
    from torch.nn.attention.flex_attention import BlockMask

    if not isinstance(block_mask, BlockMask):
        raise TypeError(f"block_mask must be a FlexAttention BlockMask, got {type(block_mask).__name__}")
    size = math.gcd(*block_mask.BLOCK_SIZE, 128)
    shape = checked_shape(block_mask.shape, size)
    kinds = _kinds(block_mask, size)
    rows, columns = kinds.nonzero(as_tuple=True)
    place = placed(device, kinds)
    try:
        rule = _traced(block_mask, size, kinds, place)
    except Exception as error:
        reason = reason_of(error)
    else:
        listed = Pattern._from_blocks(rows, columns, shape, size)
        return finished(Support(shape, rule, covering.plannable(listed)), block_size, place)

    def words(part: slice) -> Tensor:
        partial = kinds[rows[part], columns[part]] == _PARTIAL
        result = torch.full((len(partial), size, bitmaps.word_count(size)), -1, dtype=torch.int32, device=kinds.device)
        if partial.any():
            result[partial] = bitmaps.pack(_evaluate(block_mask, size, rows[part][partial], columns[part][partial]))
        return result

    pattern = covering.plannable(Pattern._from_blocks(rows, columns, shape, size, words))
    warn_untraced(reason, "the partial blocks", 3)
    return finished(Support.of(pattern), block_size, place)


def _traced(block_mask: BlockMask, size: int, kinds: Tensor, device: torch.device) -> Rule:
    """What is kept of the listed blocks."""
    if not (kinds == _PARTIAL).any():
        return EVERYTHING
    trace, full, mask_mod = Trace(block_mask.shape, device), kinds == _FULL, block_mask.mask_mod
    if not full.any():
        return rule_of(trace, trace.follow(mask_mod))
    full = full.view(*trace.counts[:2], -1, kinds.shape[-1])
    return rule_of(trace, trace.follow(lambda b, h, i, j: full[b, h, i // size, j // size] | mask_mod(b, h, i, j)))


def _kinds(block_mask: BlockMask, size: int) -> Tensor:
    """0, `_PARTIAL` or `_FULL` for each block of `size`, with the rows of all leading entries stacked."""
    (height, width), (q_len, kv_len) = block_mask.BLOCK_SIZE, block_mask.shape[-2:]
    counts = block_mask.kv_num_blocks
    kinds = counts.new_zeros(
        *counts.shape, max(ceil_div(kv_len, width), block_mask.kv_indices.shape[-1]), dtype=torch.int8
    )
    for kind, counts, indices in (  # type: ignore[assignment]
        (_PARTIAL, block_mask.kv_num_blocks, block_mask.kv_indices),
        (_FULL, block_mask.full_kv_num_blocks, block_mask.full_kv_indices),
    ):
        if counts is not None and indices is not None:
            listed = torch.arange(indices.shape[-1], device=indices.device) < counts[..., None]
            check_range("the block mask's indices", indices[listed], 0, kinds.shape[-1])
            kinds[(*listed.nonzero(as_tuple=True)[:-1], indices[listed])] = kind
    kinds = kinds.repeat_interleave(height // size, -2).repeat_interleave(width // size, -1)
    if kinds.shape[-2] < ceil_div(q_len, size):
        raise ValueError(f"the block mask lists {block_mask.kv_indices.shape[-2]} rows of {height} for {q_len} queries")
    return kinds[..., : ceil_div(q_len, size), : ceil_div(kv_len, size)].flatten(0, -2)


def _evaluate(block_mask: BlockMask, size: int, rows: Tensor, columns: Tensor) -> Tensor:
    """`mask_mod` on some blocks, as `(blocks, size, size)`. Past the lengths it repeats the last token."""
    from torch.nn.attention.flex_attention import create_mask

    heads, q_len, kv_len = [1, *block_mask.shape][-3:]
    entry, tops = rows // ceil_div(q_len, size), rows % ceil_div(q_len, size) * size
    batch, head, lefts = entry // heads, entry % heads, columns * size

    def in_block(n: Tensor, _: Tensor, down: Tensor, across: Tensor) -> Tensor:
        i, j = (tops[n] + down).clamp(max=q_len - 1), (lefts[n] + across).clamp(max=kv_len - 1)
        return block_mask.mask_mod(batch[n], head[n], i, j)

    return create_mask(in_block, len(rows), 1, size, size, rows.device)[:, 0]
