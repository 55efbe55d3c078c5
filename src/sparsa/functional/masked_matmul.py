"""`sparsa.masked_matmul`: a product of two dense tensors, computed only where a mask says."""

import math
from typing import Any

import torch
from torch import Tensor

from sparsa.kernels.attention.mask_source import MaskSource
from sparsa.kernels.common.patterns import PATTERN_SCHEMA, Outline, define_pattern_op, pattern_arguments
from sparsa.kernels.matmul.op import sampled_product
from sparsa.masks import Mask
from sparsa.pattern import Pattern
from sparsa.runtime.autocast import autocast
from sparsa.runtime.backend import forced_backend
from sparsa.runtime.dispatch import implements
from sparsa.tensor import SparseTensor, entries, traced, unwrap, wrap
from sparsa.tensor.checks import check_dense

__all__ = ["masked_matmul"]


@traced
def masked_matmul(a: Tensor, b: Tensor, mask: Tensor | Pattern | None = None) -> Tensor:
    """The entries of `a @ b` that `mask` keeps. Leading dimensions of all three broadcast.

    A `Pattern`, a `Mask` or a sparse bool tensor gives a sparse result that holds exactly the True entries. A sparse
    float tensor gives the product on its pattern, plus its values. Dense masks give dense results: False is minus
    infinity, floats are added, and None is `a @ b`.
    """
    check_dense("a", a)
    check_dense("b", b)
    a, b = autocast(a, b)
    shape = _product_shape(a, b)
    if mask is None:
        return a @ b
    if not isinstance(mask, Pattern | Tensor) or not (
        isinstance(mask, Pattern) or mask.dtype == torch.bool or mask.is_floating_point()
    ):
        found = mask.dtype if isinstance(mask, Tensor) else type(mask).__name__
        raise TypeError(f"mask must be a Pattern, a Mask, a bool or float tensor, or None, got {found}")
    is_sparse = isinstance(mask, Pattern | Mask | SparseTensor)
    leading = _leading_shape(shape, mask.shape, is_sparse)
    if not is_sparse:
        return _dense_masked(a, b, mask)

    pattern, addend = _entries_of(mask, a.device)
    if addend is None:
        pattern = entries.broadcast_pattern(pattern, leading)[0]
    else:
        addend, pattern = entries.broadcast(addend, pattern, leading)
    a, b = (x if x.shape[:-2] == leading else x.expand(*leading, -1, -1) for x in (a, b))
    values = entries.from_blocks(sampled_product(a, b, pattern, forced_backend()), pattern)
    return wrap(values if addend is None else values + addend, pattern)


def _product_shape(a: Tensor, b: Tensor) -> tuple[int, ...]:
    if a.dtype != b.dtype or a.dtype == torch.bool:
        raise TypeError(f"a and b must have one numeric dtype, got {a.dtype} and {b.dtype}")
    if a.device != b.device:
        raise ValueError(f"a and b must be on one device, got {a.device} and {b.device}")
    leading = _broadcast(a.shape[:-2], b.shape[:-2])
    if min(a.ndim, b.ndim) < 2 or a.shape[-1] != b.shape[-2] or leading is None:
        raise ValueError(f"cannot multiply shapes {tuple(a.shape)} and {tuple(b.shape)} as matrices")
    return (*leading, a.shape[-2], b.shape[-1])


def _leading_shape(product: tuple[int, ...], mask: torch.Size, is_sparse: bool) -> tuple[int, ...]:
    """The last two dimensions of a dense mask may broadcast too."""
    leading = _broadcast(product[:-2], mask[:-2])
    if leading is None or (mask[-2:] if is_sparse else _broadcast(product[-2:], mask[-2:])) != product[-2:]:
        raise ValueError(f"a mask of shape {tuple(mask)} does not fit a product of shape {product}")
    return leading


def _broadcast(first: tuple[int, ...], second: tuple[int, ...]) -> tuple[int, ...] | None:
    if not second or first == second:
        return first
    try:
        return torch.broadcast_shapes(first, second)
    except RuntimeError:
        return None


def _dense_masked(a: Tensor, b: Tensor, mask: Any) -> Tensor:
    check_dense("mask", mask)
    if mask.dtype != torch.bool:
        return a @ b + mask.to(a.device)
    if not a.is_floating_point():
        raise TypeError(f"a dense bool mask gives minus infinity, which {a.dtype} cannot hold")
    return torch.where(mask.to(a.device), a @ b, -math.inf)


def _entries_of(mask: Any, device: torch.device) -> tuple[Pattern, Tensor | None]:
    """The entries that a sparse mask keeps, and the values that it adds to them."""
    if not isinstance(mask, SparseTensor):
        return (mask if isinstance(mask, Pattern) else mask.pattern).to(device), None
    values, pattern = unwrap(mask)
    if values.dtype != torch.bool:
        return pattern.to(device), values.to(device)
    find = _true_entries if pattern._has_data else _traced_true_entries
    return find(entries.to_blocks(values, pattern), *pattern_arguments(pattern)).to(device), None


def _true_entries(values: Tensor, *arguments: Any) -> Pattern:
    *indices, shape, size = arguments
    return MaskSource("true_entries", [*indices, values], list(shape), size).support(*shape[-2:]).pattern(size)


def _outline(values: Tensor, *arguments: Any) -> Outline:
    shape, size = arguments[-2:]
    return Outline((*values.shape[:-3], *shape), size, size > 1)


_traced_true_entries = define_pattern_op(f"true_entries(Tensor values, {PATTERN_SCHEMA})", _true_entries, _outline)


@implements(torch.sparse.sampled_addmm)
def _sampled_addmm(input: Tensor, mat1: Tensor, mat2: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Any:
    if not isinstance(input, SparseTensor):
        return NotImplemented
    product = masked_matmul(mat1, mat2, input.pattern) * alpha
    return product if beta == 0 else product + input * beta  # As in PyTorch, even NaN in the input is then ignored.
