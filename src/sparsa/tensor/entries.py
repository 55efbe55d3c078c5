"""Moving plain values between a pattern and a dense tensor or another pattern. Everything here is differentiable.

Values are `(*batch, nnz, b, b)`, or `(*batch, nnz)` for block size 1, and hold 0 at absent entries.
"""

import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from sparsa.kernels.moves.op import Moves, can_move, move_tiles, places
from sparsa.pattern import Pattern
from sparsa.pattern.algebra import find, places_in_union
from sparsa.runtime.torch_private.interception import is_eager, may_need_gradient

Number = bool | int | float | complex
HALF_TYPES = (torch.float16, torch.bfloat16)


def block_dimension(pattern: Pattern) -> int:
    """The dimension of the values that counts blocks."""
    return -1 if pattern.block_size == 1 else -3


def entry_shape(pattern: Pattern) -> tuple[int, ...]:
    """The shape of the values, less their batch dimensions."""
    size = pattern.block_size
    return (pattern.nnz,) if size == 1 else (pattern.nnz, size, size)


def batch_shape(values: Tensor, pattern: Pattern) -> torch.Size:
    return values.shape[: block_dimension(pattern)]


def to_blocks(values: Tensor, pattern: Pattern) -> Tensor:
    """The values as `(*batch, nnz, b, b)`, even for block size 1."""
    return values.view(*values.shape, 1, 1) if pattern.block_size == 1 else values


def from_blocks(blocks: Tensor, pattern: Pattern) -> Tensor:
    """The inverse of `to_blocks`."""
    return blocks.squeeze((-2, -1)) if pattern.block_size == 1 else blocks


def absent_entries(pattern: Pattern) -> Tensor | None:
    """Bool `(nnz, b, b)`, True where a stored block lacks an entry; None if none does."""
    if pattern.block_size == 1:
        return None

    def build() -> Tensor | None:
        present = pattern._present()
        return None if present is None else ~present

    return pattern._cached("absent", build)


def fill_absent(values: Tensor, pattern: Pattern, value: Number = 0) -> Tensor:
    """The values with `value` at absent entries; the same tensor if there are none."""
    absent = absent_entries(pattern)
    return values if absent is None else values.masked_fill(absent, value)


def widened(x: Tensor) -> Tensor:
    """`x` for an index that may repeat: in float32 if it is a half type and gets a gradient. Cast the result back.

    Autograd adds up the gradient of an index in the tensor's own type, and in bfloat16 a count stops at 256.
    """
    return x.float() if x.dtype in HALF_TYPES and may_need_gradient(x) and torch.is_grad_enabled() else x


def is_same(first: Pattern, second: Pattern) -> bool:
    """Whether two patterns are known to be equal. While tracing, only those over the very same tensors are."""
    if first is second:
        return True
    if not (first._has_data and second._has_data):
        return all(map(operator.is_, first._tensors, second._tensors)) and first.shape == second.shape
    return first._cached_with(second, "equal", lambda: first == second)


def transpose(values: Tensor, pattern: Pattern) -> tuple[Tensor, Pattern]:
    """The values and pattern of the transpose."""
    transposed, order = pattern._transposed()
    if pattern.block_size == 1:
        return values.index_select(-1, order), transposed
    if can_move(values, pattern.block_size):
        shape = (pattern.nnz, pattern.block_size, pattern.block_size)
        moves = pattern._cached("transposing", lambda: Moves(shape[1], places(order), _in_order(pattern), shape, shape))
        return _move_blocks(values.mT, moves), transposed
    return values.mT.index_select(-3, order), transposed


def _in_order(pattern: Pattern) -> Tensor:
    return places(torch.arange(pattern.nnz, device=pattern.device))


def _move_blocks(values: Tensor, moves: Moves, fill_value: Number = 0) -> Tensor:
    moved = move_tiles(values.reshape(-1, *values.shape[-3:]), moves, fill_value)
    return moved.view(*values.shape[:-3], *moves.target_shape)


def _to_dense_moves(pattern: Pattern) -> Moves:
    size, shape = pattern.block_size, (math.prod(pattern.shape[:-2]), pattern.shape[-2], pattern.shape[-1])
    return pattern._cached(
        "expanding",
        lambda: Moves(size, _in_order(pattern), places(*pattern._coordinates()), (pattern.nnz, size, size), shape),
    )


def broadcast_pattern(
    pattern: Pattern, leading: Sequence[int], lead_count: int | None = None
) -> tuple[Pattern, Tensor | None]:
    """The pattern of a tensor broadcast to the dimensions `leading`, and its blocks' sources if it had to grow.

    It spans at least the last `lead_count` of those dimensions, and is shared by as many of the others as it can be.
    """
    lead = tuple(pattern.shape[:-2])
    if lead_count is not None or lead != tuple(leading[len(leading) - len(lead) :]):
        while len(lead) > (lead_count or 0) and lead[0] == 1:
            lead = lead[1:]
    wanted = tuple(leading[len(leading) - max(lead_count or 0, len(lead)) :])
    if (*[1] * (len(wanted) - len(lead)), *lead) == wanted:
        return pattern._reshaped(wanted), None
    return pattern._reshaped(lead)._expansion(wanted)


def broadcast(
    values: Tensor, pattern: Pattern, leading: Sequence[int], lead_count: int | None = None
) -> tuple[Tensor, Pattern]:
    """A sparse tensor broadcast to `(*leading, M, N)`, on the pattern that `broadcast_pattern` gives."""
    grown, source = broadcast_pattern(pattern, leading, lead_count)
    dim, old_count, count = block_dimension(pattern), len(pattern.shape) - 2, len(grown.shape) - 2
    batch, entry = tuple(leading[: len(leading) - count]), values.shape[dim:]
    if count < old_count:
        values = values.reshape(*values.shape[:dim], *[1] * (old_count - count), *entry)
    elif count > old_count:
        # Batch dimensions become part of the pattern, whose leading entries follow one another in the values.
        folded = grown.shape[: count - old_count]
        values = values.expand(*batch, *folded, *entry).flatten(len(batch), dim)
        if source is not None:
            copy = grown._coordinates()[0] // max(1, math.prod(grown.shape[count - old_count : -2]))
            source = source + copy * pattern.nnz
    if source is not None:
        values = widened(values).index_select(dim, source).to(values.dtype)
    return values if values.shape[:dim] == batch else values.expand(*batch, *values.shape[dim:]), grown


def gather(dense: Tensor, pattern: Pattern) -> Tensor:
    """What lies in `dense` under each block, absent entries included, in a shape that broadcasts to the values'.

    Each of the last dimensions of `dense` has the pattern's size or 1, and one of size 1 is not expanded.
    """
    count = len(pattern.shape)
    dense = dense.reshape(*[1] * (count - dense.dim()), *dense.shape)
    if all(extent == 1 for extent in dense.shape[-count:]):
        return dense.reshape(*dense.shape[:-count], *[1] * -block_dimension(pattern))
    repeats = dense.shape[-count:] != pattern.shape
    return _under_blocks(widened(dense) if repeats else dense, pattern).to(dense.dtype)


def _under_blocks(dense: Tensor, pattern: Pattern) -> Tensor:
    size, (*lead, height, width) = pattern.block_size, dense.shape[-len(pattern.shape) :]
    entries, rows, columns = pattern._coordinates()
    spots: Any = []
    zero = entries.new_zeros(1)
    for extent, own in zip(reversed(lead), reversed(pattern.shape[:-2]), strict=True):
        spots.insert(0, zero if extent == 1 else entries % max(1, own))
        entries = entries // max(1, own)
    rows, columns = zero if height == 1 else rows, zero if width == 1 else columns
    tall, wide = 1 if height == 1 else size, 1 if width == 1 else size
    if size == 1:
        return dense[(..., *spots, rows, columns)]
    if height % tall == 0 and width % wide == 0:
        blocks = dense.unflatten(-1, (width // wide, wide)).unflatten(-3, (height // tall, tall)).transpose(-3, -2)
        return blocks[(..., *spots, rows, columns, slice(None), slice(None))]
    down, across = (torch.arange(extent, device=dense.device) for extent in (tall, wide))
    rows = (rows[:, None, None] * size + down[:, None]).clamp(max=height - 1)
    columns = (columns[:, None, None] * size + across).clamp(max=width - 1)
    return dense[(..., *[place[:, None, None] for place in spots], rows, columns)]


def _stacks_evenly(dense: Tensor) -> bool:
    """Whether the leading dimensions merge without a copy."""
    steps = [(size, stride) for size, stride in zip(dense.shape[:-2], dense.stride(), strict=False) if size > 1]
    return all(outer == size * inner for (_, outer), (size, inner) in itertools.pairwise(steps))


def sample(dense: Tensor, pattern: Pattern) -> Tensor:
    """The values of `dense` on the pattern, in new memory."""
    count = len(pattern.shape)
    if can_move(dense, pattern.block_size) and dense.shape[-count:] == pattern.shape and _stacks_evenly(dense):
        moves = _to_dense_moves(pattern).reversed()
        values = move_tiles(dense.view(-1, *moves.source_shape), moves)
        return fill_absent(values.view(*dense.shape[:-count], *moves.target_shape), pattern)
    gathered = gather(dense, pattern)
    shape = (*batch_shape(gathered, pattern), *entry_shape(pattern))
    if all(extent == 1 for extent in dense.shape[-len(pattern.shape) :]):
        gathered = gathered.clone()
    return fill_absent(gathered.expand(shape), pattern).contiguous()


def scatter(values: Tensor, pattern: Pattern, fill_value: Number = 0) -> Tensor:
    """The contiguous dense tensor, with `fill_value` at absent entries."""
    size, (block_rows, block_columns) = pattern.block_size, pattern._grid
    batch, stacked = batch_shape(values, pattern), math.prod(pattern.shape[:-2]) * block_rows
    if can_move(values, size):
        dense = _move_blocks(fill_absent(values, pattern, fill_value), _to_dense_moves(pattern), fill_value)
        return dense.view(*batch, *pattern.shape)
    copies, rows, columns = math.prod(batch), pattern._rows(), pattern.column_indices.long()
    if size == 1:
        dense = values.new_full((*batch, stacked * block_columns), fill_value)
        dense[..., rows * block_columns + columns] = values
        return dense.view(*batch, *pattern.shape)
    # Each row of a block is one row of `lines`, so a single write to a tensor that is no view places them all.
    lines = values.new_full((copies, stacked * size * block_columns, size), fill_value)
    spots = (rows[:, None] * size + torch.arange(size, device=values.device)) * block_columns + columns[:, None]
    lines[:, spots] = fill_absent(values, pattern, fill_value).reshape(copies, *values.shape[-3:])
    padded = lines.view(*batch, *pattern.shape[:-2], block_rows * size, block_columns * size)
    if padded.shape[-2:] == pattern.shape[-2:]:
        return padded
    return padded[..., : pattern.shape[-2], : pattern.shape[-1]].contiguous()


def _containing_blocks(small: Pattern, large: Pattern) -> tuple[Tensor, Tensor, Tensor]:
    """For each block of `small`: the block of `large` around it (or one past the last), and its place in there."""
    ratio, (entries, rows, columns) = large.block_size // small.block_size, small._coordinates()
    block_rows, block_columns = large._grid
    found = find(large._keys(), (entries * block_rows + rows // ratio) * block_columns + columns // ratio)
    return torch.where(found < 0, large.nnz, found), rows % ratio, columns % ratio


def _resampling_moves(source: Pattern, target: Pattern) -> Moves:
    if target.block_size < source.block_size:
        return _resampling_moves(target, source).reversed()
    around = places(*_containing_blocks(source, target))
    kept = (around[:, 0] < target.nnz).nonzero()[:, 0]
    shapes = [(one.nnz, one.block_size, one.block_size) for one in (source, target)]
    return Moves(source.block_size, places(kept), around[kept], *shapes)


def placed(values: Tensor, places: Tensor, count: int) -> Tensor:
    """`(*batch, count)`, with the values at these distinct places and 0 elsewhere."""
    return values.new_zeros(*values.shape[:-1], count).scatter_(-1, places.expand(values.shape), values)


def resample(values: Tensor, source: Pattern, target: Pattern) -> Tensor:
    """Values on `source` as values on `target`, of the same shape and any block size. New entries are 0."""
    if is_same(source, target):
        return values
    if is_eager(values) and (spots := places_in_union(source, target)) is not None:
        return placed(values, spots, target.nnz)
    if can_move(values, min(source.block_size, target.block_size)):
        moves = source._cached_with(target, "resampling", lambda: _resampling_moves(source, target))
        return fill_absent(_move_blocks(values, moves), target)
    blocks = to_blocks(values, source)
    small, large = (target, source) if target.block_size <= source.block_size else (source, target)
    size, ratio = small.block_size, large.block_size // small.block_size
    index = (..., *_containing_blocks(small, large), slice(None), slice(None))
    if small is target:
        spare = F.pad(blocks, (0, 0, 0, 0, 0, 1))
        moved = spare.unflatten(-1, (ratio, size)).unflatten(-3, (ratio, size)).transpose(-3, -2)[index]
    else:
        parts = blocks.new_zeros(*blocks.shape[:-3], target.nnz + 1, ratio, ratio, size, size)
        parts[index] = blocks
        moved = parts[..., :-1, :, :, :, :].transpose(-3, -2).flatten(-2).flatten(-3, -2)
    return fill_absent(from_blocks(moved, target), target).contiguous()


def conform(values: Tensor, source: Pattern, target: Pattern) -> Tensor:
    """`resample` between patterns whose leading dimensions differ. The tensor's shape ends with `target`'s."""
    if source is target:
        return values
    leading = (*batch_shape(values, source), *source.shape[:-2])
    if len(source.shape) <= len(target.shape):
        return resample(*broadcast(values, source, leading, len(target.shape) - 2), target)
    moved = resample(values, source, target._expanded(source.shape[:-2]))
    return moved.unflatten(block_dimension(target), (*source.shape[: -len(target.shape)], target.nnz))
