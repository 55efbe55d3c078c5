"""The ``sparsa::sparse_matmul_amax`` op: a product that takes the greatest term of each row instead of their sum."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from sparsa.kernels.common.dtypes import wide_dtype
from sparsa.kernels.common.patterns import PATTERN, PATTERN_SCHEMA
from sparsa.kernels.common.routing import plan_kernel
from sparsa.kernels.matmul.plan import allocate, as_matrices, checked_product, obstacles_for
from sparsa.pattern import Pattern
from sparsa.runtime.ops import Operator
from sparsa.runtime.plan import Planned


class _Amax(NamedTuple):
    values: Tensor
    pattern: Pattern
    dense: Tensor
    backend: str | None


def sparse_matmul_amax(values: Tensor, pattern: Pattern, dense: Tensor, backend: str | None = None) -> Tensor:
    """Operands are as for `sparse_matmul`, with block size 1. An empty row gives 0; of equal terms the first wins."""
    return _amax(_Amax(values, pattern, dense, backend))[0]


def _allocate(call: _Amax) -> tuple[Tensor, Tensor]:
    """The maxima, and the entry that gave each, or -1."""
    out = allocate(call.pattern, call.dense)
    return out, out.new_empty(out.shape, dtype=torch.int32)


def _plan(call: _Amax) -> tuple[Tensor, Tensor]:
    product = checked_product(call.values, call.pattern, call.dense, transpose=False)
    if call.pattern.block_size != 1:
        raise ValueError(f"the maximum needs block size 1, got {call.pattern.block_size}")
    out, winners = _allocate(call)
    if not (out.numel() and product.structure.nnz):
        return out.zero_(), winners.fill_(-1)
    results = as_matrices(out, product), as_matrices(winners, product)
    plan_kernel("matmul", "matmul.maximum", call.backend, obstacles_for(out.dtype), product, *results)
    return out, winners


def _save(ctx: Any, call: _Amax, results: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(call.values, call.dense, results[1])
    ctx.pattern = call.pattern


def _gradient(ctx: Any, needed: Any, grad: Tensor, _: Tensor | None) -> dict[str, Tensor]:
    values, dense, winners = ctx.saved_tensors
    # The gathers are wide too, because their own gradients are sums.
    wide, batch_count, grads = wide_dtype(grad.dtype), values.ndim - 3, {}
    # Empty rows point at a spare first entry, in a spare first column, whose gradients are dropped.
    entries = winners.long() + 1
    rows = F.pad(ctx.pattern.column_indices.long() + 1, (1, 0))[entries]
    grad, entries, padded = grad.to(wide), entries.flatten(batch_count), F.pad(values.flatten(-3), (1, 0)).to(wide)
    if needed.values:
        terms = (grad * F.pad(dense, (0, 0, 1, 0)).to(wide).gather(-2, rows)).flatten(batch_count)
        sums = torch.zeros_like(padded).scatter_add(-1, entries, terms)
        grads["values"] = sums.narrow(-1, 1, values.shape[-3])[..., None, None].to(values.dtype)
    if needed.dense:
        terms = grad * padded.gather(-1, entries).view(grad.shape)
        sums = grad.new_zeros((*dense.shape[:-2], dense.shape[-2] + 1, dense.shape[-1])).scatter_add(-2, rows, terms)
        grads["dense"] = sums[..., 1:, :].to(dense.dtype)
    return grads


_amax = Operator(
    f"sparse_matmul_amax(Tensor values, {PATTERN_SCHEMA}, Tensor dense, str? backend) -> (Tensor, Tensor)",
    _Amax,
    Planned(_plan),
    _allocate,
    wires={"pattern": PATTERN},
    save=_save,
    gradient=_gradient,
    broadcasts=("values", "dense"),
)
