"""Sparse @ dense in block-wise PyTorch, for every dtype and device."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from sparsa.kernels.matmul.problem import Product
from sparsa.pattern.pattern import rows_of

# Gathered elements per step, so that memory stays of the order of the operands.
_STEP_ELEMENTS = 2**24


def multiply(product: Product, out: Tensor) -> None:
    structure, size = product.structure, product.structure.block_size
    batch, lead, height, features = out.shape
    sums = out.new_zeros((batch, lead * structure.block_rows, size, features), dtype=_sum_dtype(out.dtype))
    for _, rows, blocks, gathered in _steps(product, sums.dtype):
        sums.index_add_(1, rows, _block_products(blocks, gathered))
    if product.epilogue.activation == "gelu" and sums.is_cpu and sums.dtype is torch.float32:
        sums = sums.double()  # With AVX-512, PyTorch's float32 GELU is 2.5 ulp off, and NaN at infinity.
    out.copy_(product.epilogue.apply(sums.view(batch, lead, -1, features)[:, :, :height]))


def maximum(product: Product, out: Tensor, winners: Tensor) -> None:
    nnz = product.structure.nnz
    dtype, first = _sum_dtype(out.dtype), winners.fill_(nnz).flatten(1, 2)

    def terms() -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        for start, rows, blocks, gathered in _steps(product, dtype):
            entries = torch.arange(start, start + len(rows), dtype=first.dtype, device=rows.device)
            yield entries[:, None], rows[:, None].expand_as(gathered[:, :, 0]), (blocks * gathered)[:, :, 0]

    best = out.new_full(first.shape, -torch.inf if dtype.is_floating_point else torch.iinfo(dtype).min, dtype=dtype)
    for _, rows, term in terms():
        best.scatter_reduce_(1, rows, term, "amax")
    for entries, rows, term in terms():
        wins = (term == best.gather(1, rows)) | (term != term)
        first.scatter_reduce_(1, rows, torch.where(wins, entries, nnz), "amin")
    empty = winners == nnz
    out.copy_(best.view(out.shape)).masked_fill_(empty, 0)
    winners.masked_fill_(empty, -1)


def _sum_dtype(dtype: torch.dtype) -> torch.dtype:
    if dtype.is_complex:
        return torch.promote_types(dtype, torch.complex64)
    if dtype.is_floating_point:
        return dtype if dtype == torch.float64 else torch.float32
    return torch.int64


def _steps(product: Product, dtype: torch.dtype) -> Iterator[tuple[int, Tensor, Tensor, Tensor]]:
    """Runs of entries: the first one's number, their stacked rows, their blocks, and the dense rows that they meet."""
    values, structure, dense, _ = product
    size, (batch, _, depth, features) = structure.block_size, dense.shape
    if depth % size:
        dense = F.pad(dense, (0, 0, 0, -depth % size))
    dense = dense.unflatten(2, (-1, size))
    rows = rows_of(structure.offsets, structure.nnz)
    step = max(1, _STEP_ELEMENTS // (batch * size * max(size, features)))
    for start in range(0, structure.nnz, step):
        run = slice(start, start + step)
        blocks = values[:, run if structure.order is None else structure.order[run]].to(dtype)
        gathered = dense[:, rows[run] // structure.block_rows, structure.columns[run]].to(dtype)
        yield start, rows[run], blocks.mT if structure.transposed else blocks, gathered


def _block_products(blocks: Tensor, gathered: Tensor) -> Tensor:
    if blocks.shape[-1] > 1 and blocks.dtype != torch.int64:
        # Autocast leaves calls with out= alone.
        return torch.matmul(blocks, gathered, out=gathered.new_empty(gathered.shape))
    # GPUs have no integer matmul.
    sums = blocks[..., :1] * gathered[..., :1, :]
    for inner in range(1, blocks.shape[-1]):
        sums += blocks[..., inner, None] * gathered[..., inner, None, :]
    return sums
