"""blksprs's `ops.misc`. A row's number lies in the first column of one block for each row of blocks that has any."""

import torch
import torch.nn.functional as F
from torch import Tensor

from sparsa.compat.blksprs._packed import pack, pattern_of, unpack
from sparsa.compat.blksprs.validation import check_divides
from sparsa.functional.rows import outer_add
from sparsa.tensor.entries import widened

__all__ = ["broadcast_add", "broadcast_sub", "row_wise_add", "row_wise_max", "row_wise_sub", "row_wise_sum"]


def _as_blocks(numbers: Tensor, layout: Tensor, size: int, slice_only: bool, padding: float) -> tuple[Tensor, Tensor]:
    used = layout.amax(-1, keepdim=True)
    column = numbers.reshape(-1, size, 1)[used.flatten().bool()]
    return column if slice_only else F.pad(column, (0, size - 1), value=padding), used


def row_wise_sum(
    x: Tensor, sparsity_layout: Tensor, sparsity_block_size: int, flag_slice_only: bool = False
) -> tuple[Tensor, Tensor]:
    sums = unpack(x, sparsity_layout, sparsity_block_size).sum(-1)
    return _as_blocks(sums, sparsity_layout, sparsity_block_size, flag_slice_only, 0)


def row_wise_max(
    x: Tensor, sparsity_layout: Tensor, sparsity_block_size: int, flag_slice_only: bool = False
) -> tuple[Tensor, Tensor]:
    lowest = torch.finfo(x.dtype).min
    peaks = unpack(x, sparsity_layout, sparsity_block_size).amax(-1).clamp(min=lowest)
    return _as_blocks(peaks, sparsity_layout, sparsity_block_size, flag_slice_only, lowest)


def row_wise_add(x: Tensor, sparsity_layout_x: Tensor, y: Tensor, sparsity_block_size: int) -> Tensor:
    unpack(x, sparsity_layout_x, sparsity_block_size)
    counts = sparsity_layout_x.bool().sum(-1)
    counts = counts[counts > 0]
    if y.dim() != 3 or y.shape[:2] != (len(counts), sparsity_block_size):
        raise ValueError(f"y must have shape ({len(counts)}, {sparsity_block_size}, ...), got {tuple(y.shape)}")
    return (x + widened(y[..., :1]).repeat_interleave(counts, 0, output_size=len(x))).to(x.dtype)


def row_wise_sub(x: Tensor, sparsity_layout_x: Tensor, y: Tensor, sparsity_block_size: int) -> Tensor:
    return row_wise_add(x, sparsity_layout_x, -y, sparsity_block_size)


def broadcast_add(x: Tensor, y: Tensor, sparsity_layout_output: Tensor, sparsity_block_size: int) -> Tensor:
    for slices in (x, y):
        check_divides(slices.shape, sparsity_block_size, dims=2)
    return pack(outer_add(x, y, pattern_of(sparsity_layout_output, sparsity_block_size)), sparsity_block_size)


def broadcast_sub(x: Tensor, y: Tensor, sparsity_layout_output: Tensor, sparsity_block_size: int) -> Tensor:
    return broadcast_add(x, -y, sparsity_layout_output, sparsity_block_size)
