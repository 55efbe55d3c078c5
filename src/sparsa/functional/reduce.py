"""`sum`, `mean`, `amax` and `logsumexp` of a sparse tensor, along any dimensions. Results are dense."""

import math
from typing import Any

import torch
from torch import Tensor

from sparsa.functional.dimensions import autocasts_to_float32, checked_dimensions
from sparsa.kernels.common.dtypes import wide_dtype
from sparsa.kernels.lines.op import reduce_lines, spread_lines
from sparsa.kernels.lines.reference import neutral_of
from sparsa.pattern import Pattern
from sparsa.runtime.backend import forced_backend
from sparsa.runtime.dispatch import implements
from sparsa.runtime.torch_private.interception import may_need_gradient
from sparsa.runtime.torch_private.subclass import SPARSE_SUM
from sparsa.tensor import SparseTensor, entries, unwrap_stored

__all__: list[str] = []


def _reduce(name: str, sparse: SparseTensor, dim: Any, keepdim: bool, dtype: torch.dtype | None) -> Tensor:
    shape = sparse.shape
    dims, kind = checked_dimensions(dim, len(shape)), "sum" if name == "mean" else name
    values, pattern, transposed = unwrap_stored(sparse)
    dtype = _result_dtype(name, values, dtype)
    if dtype != wide_dtype(values.dtype):  # Kernels widen half types as they read them.
        values = values.to(dtype)
    if dims[-1] >= -2:
        result = _along_lines(kind, entries.to_blocks(values, pattern), pattern, transposed, dims)
    else:
        result = _across_matrices(kind, values.to(wide_dtype(dtype)), pattern, dims)
        result = (result.mT if transposed else result).contiguous()
    if name == "mean":
        result = result / math.prod(shape[one] for one in dims)
    if keepdim:
        result = result.view([1 if at in dims else size for at, size in enumerate(shape, -len(shape))])
    return result.to(dtype)


def _result_dtype(name: str, values: Tensor, dtype: torch.dtype | None) -> torch.dtype:
    """PyTorch's rules."""
    if dtype is None:
        dtype = torch.float32 if name in ("sum", "logsumexp") and autocasts_to_float32(values) else values.dtype
        if not (dtype.is_floating_point or dtype.is_complex):
            dtype = {"sum": torch.int64, "logsumexp": torch.get_default_dtype()}.get(name, dtype)
    if name == "mean" and not (dtype.is_floating_point or dtype.is_complex):
        raise TypeError(f"mean needs a floating-point or complex dtype, got {dtype}")
    if name in ("amax", "logsumexp") and dtype.is_complex:
        raise TypeError(f"{name} needs real values, got {dtype}")
    return dtype


def _along_lines(kind: str, blocks: Tensor, pattern: Pattern, transposed: bool, dims: tuple[int, ...]) -> Tensor:
    """Reduce each row or column, then what is left of `dims`."""
    both = dims[-2:] == (-2, -1)
    columns = not both and (dims[-1] == -2) != transposed
    numbers = reduce_lines(blocks, pattern, kind, columns, forced_backend())
    rest = [one + 1 for one in dims[:-1]]
    if not rest:
        return numbers
    if kind != "amax" or not may_need_gradient(numbers):
        return getattr(torch, kind)(numbers, rest)
    # Ties share the gradient equally, so a line's share depends on how many of them it holds.
    peak = numbers.detach().amax(rest, keepdim=True)
    winners = blocks == spread_lines(peak.expand_as(numbers).to(blocks.dtype), pattern, columns, forced_backend())
    ties = reduce_lines(winners.to(numbers.dtype), pattern, "sum", columns, forced_backend())
    slopes = torch.where(numbers.isfinite(), numbers - numbers.detach(), 0)
    return peak.squeeze(rest) + (slopes * ties).sum(rest) / ties.sum(rest).clamp(min=1)


def _across_matrices(kind: str, values: Tensor, pattern: Pattern, dims: tuple[int, ...]) -> Tensor:
    """Reduce leading dimensions only: each block goes straight to its place in the result."""
    size, (block_rows, block_columns) = pattern.block_size, pattern._grid
    leading = (*entries.batch_shape(values, pattern), *pattern.shape[:-2])
    kept = [1 if at in dims else extent for at, extent in enumerate(leading, -len(leading) - 2)]
    matrices = torch.arange(math.prod(kept), device=values.device).view(kept).expand(leading)
    matrices = matrices.reshape(math.prod(entries.batch_shape(values, pattern)), math.prod(pattern.shape[:-2]))
    lead, rows, columns = pattern._coordinates()
    places = ((matrices[:, lead] * block_rows + rows) * block_columns + columns).flatten()

    if values.dtype == torch.bool:  # CUDA cannot scatter bools.
        values = values.view(torch.uint8)
    neutral = neutral_of(kind, values.dtype)
    blocks = entries.to_blocks(entries.fill_absent(values, pattern, neutral), pattern).flatten(0, -3)
    start = blocks.new_full((math.prod(kept) * block_rows * block_columns, size, size), neutral)
    if kind == "sum":
        result = start.index_add_(0, places, blocks)
    else:
        index = places[:, None, None].expand_as(blocks)
        result = start.scatter_reduce(0, index, blocks if kind == "amax" else blocks.detach(), "amax")
    if kind == "logsumexp":
        empty, shift = result == -math.inf, result.masked_fill(result.isinf(), 0)
        totals = torch.zeros_like(shift).index_add_(0, places, (blocks - shift[places]).exp())
        result = (totals.masked_fill(empty, 1).log() + shift).masked_fill(empty, -math.inf)
    outer = [extent for at, extent in enumerate(leading, -len(leading) - 2) if at not in dims]
    result = result.view(*outer, block_rows, block_columns, size, size).transpose(-2, -3)
    return result.flatten(-2).flatten(-3, -2)[..., : pattern.shape[-2], : pattern.shape[-1]]


def _register(name: str, *aliases: Any) -> None:
    @implements(getattr(torch, name), getattr(Tensor, name), *aliases)
    def handler(
        input: Tensor,
        dim: Any = None,
        keepdim: bool = False,
        *,
        dtype: torch.dtype | None = None,
        out: Tensor | None = None,
    ) -> Any:
        if not isinstance(input, SparseTensor) or out is not None:
            return NotImplemented
        return _reduce(name, input, dim, keepdim, dtype)


_register("sum", SPARSE_SUM)
_register("mean")
_register("amax")
_register("logsumexp", torch.special.logsumexp)
