"""The ``sparsa::sparse_matmul_amax`` op: a product that takes the greatest term of each row instead of their sum."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from sparsa.kernels.matmul.op import backend_module, check_operands, flatten_operands, refuse_tangents
from sparsa.kernels.matmul.problem import Product, structure_of
from sparsa.kernels.pattern_ops import PATTERN_SCHEMA, define, pattern_arguments, pattern_from, wide_dtype
from sparsa.pattern import Pattern


def sparse_matmul_amax(values: Tensor, pattern: Pattern, dense: Tensor, backend: str | None = None) -> Tensor:
    """Operands are as for `sparse_matmul`, with block size 1. An empty row gives 0; of equal terms the first wins."""
    refuse_tangents([values, dense])
    return _op(values, *pattern_arguments(pattern), dense, backend)[0]


def _allocate(values: Tensor, *arguments: Any) -> Any:
    """The maxima, and the entry that gave each, or -1."""
    *_, shape, _, dense, _ = arguments
    out = dense.new_empty((*dense.shape[:-2], shape[-2], dense.shape[-1]))
    return out, out.new_empty(out.shape, dtype=torch.int32)


def _run(values: Tensor, *arguments: Any) -> Any:
    pattern, (dense, backend) = pattern_from(*arguments[:6]), arguments[6:]
    check_operands(values, pattern, dense, transpose=False)
    if pattern.block_size != 1:
        raise ValueError(f"the maximum needs block size 1, got {pattern.block_size}")
    module = backend_module(dense, backend)
    out, winners = _allocate(values, *arguments)
    if out.numel() == 0 or values.numel() == 0:
        return out.zero_(), winners.fill_(-1)
    product = Product(*flatten_operands(values, structure_of(pattern, False), dense))
    shape = (*product.dense.shape[:2], *out.shape[-2:])
    module.maximum(product, out.view(shape), winners.view(shape))
    return out, winners


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    values, _, columns, *_, dense, _ = inputs
    ctx.save_for_backward(values, columns, dense, output[1])


def _backward(ctx: Any, grad: Tensor, _: Tensor | None) -> tuple[Tensor | None, ...]:
    values, columns, dense, winners = ctx.saved_tensors
    wide, batch_count = wide_dtype(grad.dtype), values.ndim - 3
    # Empty rows point at a spare first entry, in a spare first column, whose gradients are dropped.
    entries = winners.long() + 1
    rows = F.pad(columns.long() + 1, (1, 0))[entries]
    entries, padded = entries.flatten(batch_count), F.pad(values.flatten(-3), (1, 0))
    grad, grad_values, grad_dense = grad.to(wide), None, None
    if ctx.needs_input_grad[0]:
        terms = (grad * F.pad(dense, (0, 0, 1, 0)).gather(-2, rows)).flatten(batch_count)
        sums = torch.zeros_like(padded, dtype=wide).scatter_add(-1, entries, terms)
        grad_values = sums.narrow(-1, 1, values.shape[-3])[..., None, None].to(values.dtype)
    if ctx.needs_input_grad[7]:
        terms = grad * padded.gather(-1, entries).view(grad.shape)
        sums = grad.new_zeros((*dense.shape[:-2], dense.shape[-2] + 1, dense.shape[-1])).scatter_add(-2, rows, terms)
        grad_dense = sums[..., 1:, :].to(dense.dtype)
    return grad_values, *[None] * 6, grad_dense, None


_op = define(
    f"sparse_matmul_amax(Tensor values, {PATTERN_SCHEMA}, Tensor dense, str? backend) -> (Tensor, Tensor)",
    _run,
    _allocate,
    _save,
    _backward,
)
