"""Reading and adding through a sparse index. Each is the other's gradient."""

from typing import Any

import torch
from torch import Tensor

from sparsa.kernels.indexed.problem import MISSED, OUT_OF_RANGE, Lookup
from sparsa.kernels.pattern_ops import KERNEL_DTYPES, backend_module, wide_dtype
from sparsa.runtime.torch_private.interception import literal


def check_range(index: Tensor, extent: int, dim: int) -> None:
    """Absent entries of the index hold 0, which is in range unless nothing is."""
    if index.numel():
        low, high = map(int, index.aminmax())
        if low < 0 or high >= extent:
            raise ValueError(f"index {low if low < 0 else high} is out of range for dimension {dim} of size {extent}")


def _missed(lookup: Lookup, flags: Tensor) -> bool:
    if (raised := int(flags)) & OUT_OF_RANGE:
        check_range(lookup.indices, lookup.table.shape[lookup.dim], lookup.dim)
    return bool(raised & MISSED)


def _module(lookup: Lookup, backend: str | None) -> Any:
    return backend_module("indexed", "gather and scatter", lookup.indices, backend, any_dtype=True)


def _locate(lookup: Lookup, backend: str | None) -> tuple[Tensor, Tensor]:
    if lookup.indices.numel() and lookup.table.nnz:
        return _module(lookup, backend).locate(lookup)
    check_range(lookup.indices, lookup.table.shape[lookup.dim], lookup.dim)
    return torch.full_like(lookup.indices, -1, dtype=torch.int64), torch.tensor(MISSED * (lookup.pattern.nnz > 0))


def locate(lookup: Lookup, backend: str | None) -> tuple[Tensor, bool]:
    """Each element's offset into the table's values or -1, and whether any stored one has none."""
    positions, flags = _locate(lookup, backend)
    return positions, _missed(lookup, flags)


def pick(table: Tensor, lookup: Lookup, backend: str | None) -> Tensor:
    """The table's value for each element of the index. Raises for one out of range."""
    values, flags = _Pick.apply(table, lookup, backend)
    _missed(lookup, flags)
    return values


def add(values: Tensor, lookup: Lookup, backend: str | None) -> tuple[Tensor, bool]:
    """The table's values with each of `values` added where the index says, and whether any was dropped instead."""
    table, flags = _Add.apply(values, lookup, backend)
    return table, _missed(lookup, flags)


def _is_fused(name: str, x: Tensor, lookup: Lookup, backend: str | None) -> bool:
    has_work = lookup.indices.numel() > 0 and lookup.table.nnz > 0
    return has_work and x.dtype in KERNEL_DTYPES and hasattr(_module(lookup, backend), name)


class _Pick(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, table: Tensor, lookup: Lookup, backend: str | None) -> tuple[Tensor, Tensor]:
        _remember(ctx, lookup, backend)
        if _is_fused("pick", table, lookup, backend):
            return _module(lookup, backend).pick(lookup, literal(table).contiguous())
        positions, flags = _locate(lookup, backend)
        return torch.cat([table.flatten(), table.new_zeros(1)])[positions], flags

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor, None, None]:
        return _Add.apply(grad, Lookup(*ctx.saved_tensors, *ctx.rest), ctx.backend)[0], None, None


class _Add(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, lookup: Lookup, backend: str | None) -> tuple[Tensor, Tensor]:
        _remember(ctx, lookup, backend)
        size, count = lookup.table.block_size, lookup.table.nnz
        sums = values.new_zeros(count * size * size + 1, dtype=wide_dtype(values.dtype))
        if _is_fused("add", values, lookup, backend) and not torch.are_deterministic_algorithms_enabled():
            flags = _module(lookup, backend).add(lookup, literal(values).contiguous(), sums)
        else:
            positions, flags = _locate(lookup, backend)
            sums.index_add_(0, positions.flatten() % len(sums), values.flatten().to(sums.dtype))
        return sums[:-1].view(count, size, size).to(values.dtype).detach(), flags

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor, None, None]:
        return _Pick.apply(grad, Lookup(*ctx.saved_tensors, *ctx.rest), ctx.backend)[0], None, None


def _remember(ctx: Any, lookup: Lookup, backend: str | None) -> None:
    ctx.save_for_backward(lookup.indices)
    ctx.rest, ctx.backend = lookup[1:], backend
