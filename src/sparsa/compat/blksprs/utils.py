"""blksprs's `utils`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from sparsa.compat.blksprs import validation
from sparsa.compat.blksprs._packed import pack, unpack
from sparsa.compat.blksprs.ops import to_sparse
from sparsa.compat.blksprs.validation import (
    check_divides,
    disable_contiguous,
    disable_validation,
    enable_contiguous,
    enable_validation,
)
from sparsa.functional.rows import map_rows

__all__ = [
    "apply_function_applicable_row_wise",
    "apply_torch_dropout",
    "apply_torch_linear",
    "apply_torch_linear_cached",
    "apply_torch_normalisation",
    "disable_contiguous",
    "disable_validation",
    "do_shape_blocksparse",
    "enable_contiguous",
    "enable_validation",
    "undo_shape_blocksparse",
    "validation",
]


def apply_torch_linear(
    x: Tensor, sparsity_layout: Tensor, sparsity_block_size: int, linear: nn.Linear, bias: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """With a bias the result has every block; without, those of the rows that had any."""
    check_divides((1, *linear.weight.shape), sparsity_block_size)
    bias = linear.bias if bias is None else bias
    out = F.linear(unpack(x, sparsity_layout, sparsity_block_size), linear.weight.to(x.dtype))
    out = out if bias is None else out + bias
    used = sparsity_layout.bool().any(-1, keepdim=True) | (bias is not None)
    layout = used.repeat(1, 1, out.shape[-1] // sparsity_block_size)
    return to_sparse(out, layout, sparsity_block_size), layout


def apply_torch_linear_cached(
    x: Tensor,
    sparsity_layout: Tensor,
    sparsity_block_size: int,
    linear: nn.Linear,
    bias: Tensor | None = None,
    layout_cache: dict[Any, Any] | None = None,
) -> tuple[Tensor, Tensor]:
    return apply_torch_linear(x, sparsity_layout, sparsity_block_size, linear, bias)


def apply_function_applicable_row_wise(
    x: Tensor, sparsity_layout: Tensor, sparsity_block_size: int, function: Callable[[Tensor], Tensor]
) -> Tensor:
    """`function` gets the rows that have a block, as `(1, rows, columns)`."""
    sparse = unpack(x, sparsity_layout, sparsity_block_size)
    return pack(map_rows(lambda rows: function(rows[None])[0], sparse), sparsity_block_size)


def apply_torch_normalisation(
    x: Tensor, sparsity_layout: Tensor, sparsity_block_size: int, normalisation: nn.Module
) -> Tensor:
    return apply_function_applicable_row_wise(x, sparsity_layout, sparsity_block_size, normalisation)


def apply_torch_dropout(x: Tensor, sparsity_layout: Tensor, sparsity_block_size: int, dropout: nn.Module) -> Tensor:
    return apply_function_applicable_row_wise(x, sparsity_layout, sparsity_block_size, dropout)


def do_shape_blocksparse(x: Tensor) -> tuple[Tensor, Sequence[int]]:
    """`x` with one leading dimension, and its shape before."""
    return x.reshape(x.shape[:-2].numel(), *x.shape[-2:]).contiguous(), x.shape


def undo_shape_blocksparse(x: Tensor, shape: Sequence[int]) -> Tensor:
    return x.reshape(*shape[:-2], *x.shape[-2:])
