"""Whatever a user passes as a mask or a bias, as what the attention operator takes."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sparsa.functional.attention.checks import Sizes, broadcast_lead, check_float_beside
from sparsa.kernels.attention.mask_source import MaskSource, up_to_diagonal
from sparsa.kernels.attention.problem import Bias
from sparsa.masks import Mask
from sparsa.masks.operations import broadcast
from sparsa.pattern import Pattern
from sparsa.runtime.tables import tables_of
from sparsa.runtime.torch_private.interception import is_eager
from sparsa.support.support import Support
from sparsa.tensor import SparseTensor, unwrap, unwrap_stored
from sparsa.tensor.checks import check_dense
from sparsa.tensor.entries import to_blocks

AnyMask = Tensor | Pattern | str | None


def _as_4d(name: str, x: Tensor, sizes: Sizes, key_heads: int = 1) -> Tensor:
    """A dense mask or bias, checked to broadcast, with four dimensions."""
    shape = (*[1] * (4 - x.dim()), *x.shape)
    allowed = ((1, sizes[0]), (1, sizes[1], key_heads), (1, sizes[2]), (1, sizes[3]))
    if x.dim() > 4 or any(size not in choices for size, choices in zip(shape, allowed, strict=True)):
        raise ValueError(f"{name} has shape {tuple(x.shape)}, which does not broadcast to the scores' {sizes}")
    return x.view(shape)


def _source(kind: str, pattern: Pattern, *values: Tensor) -> MaskSource:
    return MaskSource(kind, [*pattern._tensors, *values], list(pattern.shape), pattern.block_size)


def _true_entries(mask: SparseTensor) -> MaskSource:
    values, pattern = unwrap(mask)
    return _source("true_entries", pattern, to_blocks(values, pattern))


def dense_source(mask: Tensor, sizes: Sizes, key_heads: int) -> tuple[MaskSource, tuple[int, int]]:
    """Of a bool tensor, with its `(batch, heads)`."""
    check_dense("the mask", mask)
    dense = _as_4d("the mask", mask, sizes, key_heads)
    return MaskSource("dense", [dense], []), (dense.shape[0], dense.shape[1])


def resolve_mask(
    mask: AnyMask, q: Tensor, sizes: Sizes, key_heads: int, is_causal: bool, merged: Sequence[int] | None
) -> tuple[Any, tuple[int, int]]:
    """Which scores take part, and their `(batch, heads)`: a `Support` in an eager call, and its source in a traced one.

    `split_float_mask` takes a float mask apart first. The last two arguments are as in `dense_attention`.
    """
    (q_len, kv_len), eager, lead = sizes[2:], is_eager(q), (1, 1)
    kept: Support | MaskSource
    if isinstance(mask, Mask):
        rows, columns = (mask._support if eager else mask).shape[-2:]
        if (
            (rows != q_len or columns != kv_len)
            and (rows == 1 or rows == q_len)
            and (columns == 1 or columns == kv_len)
        ):
            mask, merged = broadcast(mask, q_len, kv_len), merged and (*merged[:-2], q_len, kv_len)
        kept = mask._support if eager else MaskSource("support", list(mask._tensors), list(mask.shape))
        lead = broadcast_lead("the mask", merged or kept.shape, sizes, key_heads)
    elif mask is None or isinstance(mask, str):
        if mask not in (None, "causal"):
            raise ValueError(f"the only mask with a name is 'causal', got {mask!r}")
        diagonal = None if mask is None else kv_len - q_len
        if is_causal:
            diagonal, is_causal = 0 if diagonal is None else torch.sym_min(diagonal, 0), False
        kept = MaskSource("none", [], [], 0, diagonal)
    elif isinstance(mask, Pattern):
        kept = Support.of(mask) if eager else _source("pattern", mask)
        lead = broadcast_lead("the mask", mask.shape, sizes, key_heads)
    elif not isinstance(mask, Tensor) or mask.dtype != torch.bool:
        raise TypeError(
            "a mask must be a Mask, a Pattern, a bool or float tensor, 'causal' or None, "
            f"got {mask.dtype if isinstance(mask, Tensor) else type(mask).__name__}"
        )
    elif isinstance(mask, SparseTensor):
        lead = broadcast_lead("the mask", mask.shape, sizes, key_heads)
        if eager:  # Reading its values waits for a GPU.
            kept = tables_of(mask, unwrap_stored(mask)[0]).get(
                Support, lambda: _true_entries(mask).support(q_len, kv_len)
            )
        else:
            kept = _true_entries(mask)
    else:
        kept, lead = dense_source(mask, sizes, key_heads)
    if isinstance(kept, Support):
        return up_to_diagonal(kept, 0) if is_causal else kept, lead
    kept = kept._replace(last_diagonal=0) if is_causal else kept
    return kept.support(q_len, kv_len) if eager else kept, lead


def is_float_mask(mask: AnyMask) -> bool:
    """Whether the mask is added to the scores."""
    return isinstance(mask, Tensor) and not isinstance(mask, Mask) and mask.is_floating_point()


def split_float_mask(
    mask: Any, bias: Tensor | None, q: Tensor, sizes: Sizes, activation: str
) -> tuple[AnyMask, Tensor]:
    """A float mask and a bias, as the entries that take part and one addend."""
    if bias is not None:
        resolve_bias(bias, q, sizes)
    mask = mask.to(q.device)
    if isinstance(mask, SparseTensor):
        broadcast_lead("the mask", mask.shape, sizes)
        if bias is not None and not isinstance(bias, SparseTensor):
            bias = mask.pattern.sample(bias.expand(*bias.shape[:-2], *sizes[2:]))
        return mask.pattern, mask if bias is None else mask + bias
    check_dense("the mask", mask)
    mask = _as_4d("the mask", mask, sizes)
    if isinstance(bias, SparseTensor):
        raise ValueError("a dense float mask cannot be added to a sparse bias; pass mask + bias.to_dense() as the mask")
    # Only a softmax turns minus infinity into a weight of 0.
    kept = None if activation == "softmax" else mask != -math.inf
    if kept is not None:
        mask = mask.masked_fill(~kept, 0)
    return kept, mask if bias is None else mask + bias


def resolve_bias(bias: Tensor, q: Tensor, sizes: Sizes) -> Bias:
    """A dense or sparse bias, checked."""
    if not isinstance(bias, SparseTensor):
        check_dense("bias", bias)
        check_float_beside("bias", bias, q)
        return Bias(_as_4d("bias", bias, sizes))
    check_float_beside("bias", bias, q)
    broadcast_lead("bias", bias.shape, sizes)
    values, pattern = unwrap(bias)
    values = to_blocks(values, pattern)
    # The values' batch dimensions come before the pattern's leading ones, and each is broadcast over the other's.
    shared = (1, 1, *values.shape[:-3], *[1] * (len(pattern.shape) - 2))[-2:]
    values = values.contiguous().view(*shared, *values.shape[-3:])
    return Bias(values, pattern, broadcast_lead("bias", pattern.shape, sizes))
