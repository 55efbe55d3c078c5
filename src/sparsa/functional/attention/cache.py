"""Attention over a cache: keys up to each item's own length, in one piece or in pages."""

from typing import Any

import torch
from torch import Tensor

from sparsa.functional.attention.checks import (
    cached_sizes,
    check_dense,
    checked_options,
    is_whole_mask,
)
from sparsa.functional.attention.masks import (
    AnyMask,
    dense_source,
    is_float_mask,
    resolve_bias,
    resolve_mask,
    split_float_mask,
)
from sparsa.functional.attention.score_mod import traced_function
from sparsa.kernels.attention import op
from sparsa.kernels.attention.call import CachedCall, scored
from sparsa.masks import Mask
from sparsa.runtime.autocast import autocast
from sparsa.runtime.torch_private.shortcuts import needs_gradient
from sparsa.tensor import SparseTensor, traced


def check_types(q: Tensor, k: Tensor, v: Tensor, lengths: Any, table: Any) -> None:
    if lengths is None:
        raise ValueError("page_table needs kv_lengths")
    for name, x in ("q", q), ("k", k), ("v", v), ("kv_lengths", lengths):
        check_dense(name, x)
    if table is not None:
        check_dense("page_table", table)


def _is_read_by_position(addend: Any, capacity: int) -> bool:
    """Whether a kernel can look a bias up as it does a score function's tensor."""
    if addend is None or not isinstance(addend, Tensor) or isinstance(addend, SparseTensor):
        return addend is None
    return addend.dim() < 2 or addend.shape[-2] == 1 or addend.shape[-2] == addend.shape[-1] == capacity


@traced
def try_kernels(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: AnyMask,
    lengths: Tensor,
    table: Tensor | None,
    *,
    backend: str | None,
    scale: float | None,
    bias: Tensor | None,
    softcap: float | None,
    alibi_slopes: Tensor | None,
    sinks: Tensor | None,
    out_scale: float | None,
    score_mod: Any,  # from `passable`
) -> tuple[Tensor, ...]:
    """The output and `lse`, or nothing if the call needs gradients or has a bias that the kernels do not take."""
    check_types(q, k, v, lengths, table)
    q, k, v = autocast(q, k, v)
    (batch, heads, q_len, capacity), key_heads = cached_sizes(q, k, v, lengths, table)
    positions, addend = (batch, heads, capacity, capacity), mask if is_float_mask(mask) else None
    if not (_is_read_by_position(bias, capacity) and _is_read_by_position(addend, capacity)):
        return ()
    is_whole = is_whole_mask("the mask", getattr(mask, "shape", positions), (batch, heads, q_len, capacity))
    if bias is not None:
        is_whole_mask("bias", bias.shape, (batch, heads, q_len, capacity))
    if addend is not None:
        (mask, bias), is_whole = split_float_mask(mask, bias, q, positions, "softmax"), True
    bias = None if bias is None else resolve_bias(bias, q, positions).values
    scale, softcap, out_scale, alibi_slopes, sinks = checked_options(q, scale, softcap, out_scale, alibi_slopes, sinks)
    function = None if score_mod is None else traced_function(score_mod, q, positions)
    if needs_gradient((q, k, v, bias, alibi_slopes, sinks, *(function.tables if function else ()))):
        return ()

    sizes = positions if is_whole else (batch, heads, q_len, capacity)
    if isinstance(mask, Tensor) and not isinstance(mask, Mask | SparseTensor) and mask.dtype == torch.bool:
        kept, lead = dense_source(mask, sizes, key_heads)
    else:
        kept, lead = resolve_mask(mask, q, sizes, key_heads, False, None)
    call = CachedCall(
        lengths, table, is_whole, q, k, v, bias, alibi_slopes, sinks, mask=kept, mask_lead=lead, scale=scale,
        softcap=softcap, out_scale=out_scale, backend=backend,
    )  # fmt: skip
    return op.cached_attention(call) if function is None else op.scored_cached_attention(scored(function, call))
