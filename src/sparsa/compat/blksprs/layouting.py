"""blksprs's `layouting` functions, which give bool layouts."""

from collections.abc import Sequence

import torch
from torch import Tensor

from sparsa.compat.blksprs._causal import (
    build_causal_self_attention_layout,
    build_causal_self_attention_mask,
    build_causal_window_self_attention_layout,
    build_causal_window_self_attention_mask,
)
from sparsa.compat.blksprs._packed import LARGEST_BLOCK, unpack
from sparsa.compat.blksprs.validation import check_divides
from sparsa.functional.indexed import unshared
from sparsa.kernels.indexed.reference import named_entries
from sparsa.pattern.validate import ceil_div

__all__ = [
    "build_causal_self_attention_layout",
    "build_causal_self_attention_mask",
    "build_causal_window_self_attention_layout",
    "build_causal_window_self_attention_mask",
    "build_distribution_layout",
    "build_sparsity_layout",
    "build_sparsity_layout_adaption",
    "build_sparsity_layout_full",
    "build_sparsity_layout_matmul",
    "build_sparsity_layout_matmul_fast",
    "build_sparsity_layout_matmul_outer",
]


def _marked(shape: Sequence[int], lead: Tensor, rows: Tensor, columns: Tensor, block_size: int) -> Tensor:
    layout = lead.new_zeros(
        (shape[0], ceil_div(shape[1], block_size), ceil_div(shape[2], block_size)), dtype=torch.bool
    )
    return layout.index_put_((lead, rows // block_size, columns // block_size), layout.new_ones(()))


def build_distribution_layout(
    indices: Tensor, sparsity_layout_indices: Tensor, dim: int, size_target: Sequence[int], sparsity_block_size: int
) -> Tensor:
    """The blocks of a tensor of shape `size_target` that a gather reads, or a scatter writes."""
    check_divides(size_target, sparsity_block_size)
    blocks, pattern = unshared(unpack(indices, sparsity_layout_indices, sparsity_block_size))
    named = named_entries(blocks, pattern, dim % 3 - 3, torch.Size(size_target))
    inside = (blocks >= 0) & (named[0] < size_target[0]) & (named[1] < size_target[1]) & (named[2] < size_target[2])
    lead, rows, columns = (x[inside] for x in named)
    return _marked(size_target, lead, rows, columns, sparsity_block_size)


def build_sparsity_layout(x: Tensor, sparsity_block_size: int) -> Tensor:
    """The blocks of a dense tensor that hold a non-zero."""
    batch, rows, columns = build_sparsity_layout_full(x, sparsity_block_size).shape
    return x.ne(0).reshape(batch, rows, sparsity_block_size, columns, sparsity_block_size).any(4).any(2)


def build_sparsity_layout_adaption(
    x: Tensor, sparsity_layout_from: Tensor, sparsity_block_size_from: int, sparsity_block_size_to: int
) -> Tensor:
    """The blocks of another size that hold a non-zero of a compressed tensor."""
    size = min(sparsity_block_size_from, sparsity_block_size_to, LARGEST_BLOCK)
    fine = unpack(x.detach(), sparsity_layout_from, sparsity_block_size_from).reblock(size)
    used = fine.values().ne(0).reshape(-1, size * size).any(1)
    lead, rows, columns = (coordinate[used] for coordinate in fine.pattern._coordinates())
    return _marked(fine.shape, lead, rows * size, columns * size, sparsity_block_size_to)


def build_sparsity_layout_full(x: Tensor, sparsity_block_size: int) -> Tensor:
    """Every block of a dense tensor."""
    check_divides(x.shape, sparsity_block_size)
    return x.new_ones((len(x), *(size // sparsity_block_size for size in x.shape[1:])), dtype=torch.bool)


def build_sparsity_layout_matmul(sparsity_layout_x: Tensor, sparsity_layout_y: Tensor) -> Tensor:
    """The blocks that a product can reach."""
    return sparsity_layout_x.float() @ sparsity_layout_y.float() > 0


def build_sparsity_layout_matmul_fast(sparsity_layout_x: Tensor, sparsity_layout_y: Tensor) -> Tensor:
    """The blocks whose row of `x` and column of `y` both hold a block."""
    return sparsity_layout_x.bool().any(-1, keepdim=True) & sparsity_layout_y.bool().any(-2, keepdim=True)


def build_sparsity_layout_matmul_outer(sparsity_layout_x: Tensor, sparsity_layout_y: Tensor) -> Tensor:
    """The blocks whose row of `x` or column of `y` holds a block."""
    return sparsity_layout_x.bool().any(-1, keepdim=True) | sparsity_layout_y.bool().any(-2, keepdim=True)
