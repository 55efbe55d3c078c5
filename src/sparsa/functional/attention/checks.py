"""Argument checks for attention, which all run before any kernel."""

import math
import numbers
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sparsa.kernels.attention.problem import ACTIVATIONS, capacity_of
from sparsa.kernels.common.dtypes import wide_dtype
from sparsa.runtime.autocast import autocast
from sparsa.tensor.checks import check_dense

FLOAT_DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
_MAX_LENGTH = 2**31 - 1

Sizes = tuple[int, int, int, int]  # of the scores: batch, heads, queries, keys


def check_beside(name: str, x: Tensor, q: Tensor) -> None:
    """`x` is on `q`'s device."""
    if x.device != q.device:
        raise ValueError(f"{name} is on {x.device}, but q is on {q.device}")


def check_float_beside(name: str, x: Tensor, q: Tensor) -> None:
    """`x` holds floats, on `q`'s device."""
    if x.dtype not in FLOAT_DTYPES:
        raise TypeError(f"{name} must be float16, bfloat16, float32 or float64, got {x.dtype}")
    check_beside(name, x, q)


def checked_inputs(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor, Sizes, int]:
    """`q`, `k` and `v` after autocast, the shape of their scores, and the number of key heads."""
    check_dense("q", q)
    check_dense("k", k)
    check_dense("v", v)
    q, k, v = autocast(q, k, v)
    return q, k, v, *checked_sizes(q, k, v)


def checked_sizes(q: Tensor, k: Tensor, v: Tensor, is_paged: bool = False) -> tuple[Sizes, int]:
    q_shape, k_shape, v_shape, dtype, device = q.shape, k.shape, v.shape, q.dtype, q.device
    if k.dtype is not dtype or v.dtype is not dtype or dtype not in FLOAT_DTYPES:
        raise TypeError(
            "q, k and v must share one of the dtypes float16, bfloat16, float32 and float64, "
            f"got {dtype}, {k.dtype} and {v.dtype}"
        )
    if k.device != device or v.device != device:
        raise ValueError(f"q, k and v must be on one device, got {device}, {k.device} and {v.device}")
    if len(q_shape) != 4 or len(k_shape) != 4 or len(v_shape) != 4:
        fault = "q, k and v must have the dimensions (batch, heads, length, head size)"
    else:
        (batch, heads, q_len, width), (k_batch, k_heads, kv_len, k_width) = q_shape, k_shape
        if v_shape[0] != k_batch or not (is_paged or k_batch == batch):
            fault = "k and v must have the same pages" if is_paged else "q, k and v must have the same batch size"
        elif v_shape[1] != k_heads or v_shape[2] != kv_len:
            fault = "k and v must have the same heads and length"
        elif k_width != width or width == 0 or v_shape[3] == 0:
            fault = "q and k must have the same head size, and no head size may be 0"
        elif k_heads != heads and (k_heads == 0 or heads % k_heads):
            fault = "q's heads must be a multiple of k's"
        elif not torch.compiler.is_compiling() and (q_len > _MAX_LENGTH or kv_len > _MAX_LENGTH):
            fault = "a length may be at most 2**31 - 1"
        else:
            return (batch, heads, q_len, kv_len), k_heads
    raise ValueError(f"{fault}, got shapes {tuple(q_shape)}, {tuple(k_shape)} and {tuple(v_shape)}")


def cached_sizes(q: Tensor, k: Tensor, v: Tensor, lengths: Tensor, table: Tensor | None) -> tuple[Sizes, int]:
    """`checked_sizes`, with the capacity for the number of keys."""
    (batch, heads, q_len, _), key_heads = checked_sizes(q, k, v, table is not None)
    for name, x, form, dimensions in ("kv_lengths", lengths, "(B,)", 1), ("page_table", table, "(B, pages)", 2):
        if x is not None:
            check_beside(name, x, q)
            if x.dtype not in (torch.int32, torch.int64):
                raise TypeError(f"{name} must be int32 or int64, got {x.dtype}")
            if x.ndim != dimensions or x.shape[0] != batch:
                raise ValueError(f"{name} must be {form}, with a batch of {batch}, got shape {tuple(x.shape)}")
    if table is not None and k.shape[0] == 0 and table.numel() != 0:
        raise ValueError(f"page_table has shape {tuple(table.shape)}, but the cache has no pages")
    capacity = capacity_of(k, table)
    if not torch.compiler.is_compiling() and capacity > _MAX_LENGTH:
        raise ValueError(f"a cache may hold at most 2**31 - 1 keys of an item, got {capacity}")
    return (batch, heads, q_len, capacity), key_heads


def is_whole_mask(name: str, shape: Sequence[int], sizes: Sizes) -> bool:
    """Whether a cache's mask or bias has a row for each position. If not, it must fit the queries."""
    (batch, _, rows, columns), (items, _, q_len, capacity) = (1, 1, 1, 1, *shape)[-4:], sizes
    is_whole = bool(rows == capacity and columns == capacity)
    if len(shape) > 4 or batch not in (1, items) or not (is_whole or (rows in (1, q_len) and columns in (1, capacity))):
        raise ValueError(
            f"with kv_lengths, {name} must be (..., {capacity}, {capacity}) or (..., {q_len}, {capacity}), "
            f"for a batch of {items}, got shape {tuple(shape)}"
        )
    return is_whole


def checked_options(
    q: Tensor, scale: Any, softcap: Any, out_scale: Any, alibi_slopes: Tensor | None, sinks: Tensor | None
) -> tuple[float | None, float | None, float, Tensor | None, Tensor | None]:
    """The same five, as `Call` has them."""
    if scale is not None:
        scale = checked_number("scale", scale)
    if softcap is not None and (softcap := checked_number("softcap", softcap)) <= 0:
        raise ValueError(f"softcap must be positive, got {softcap}")
    out_scale = 1.0 if out_scale is None else checked_number("out_scale", out_scale)
    if alibi_slopes is not None:
        alibi_slopes = per_head("alibi_slopes", alibi_slopes, q, tuple(q.shape[:2]))
    if sinks is not None:
        sinks = per_head("sinks", sinks, q, tuple(q.shape[1:2]))
    return scale, softcap, out_scale, alibi_slopes, sinks


def per_head(name: str, x: Tensor, q: Tensor, shape: tuple[int, ...]) -> Tensor:
    """`x` as a contiguous tensor of `shape`, whose last dimension it must have, typed like lse."""
    check_dense(name, x)
    check_float_beside(name, x, q)
    if x.shape != (shape[-1:] if x.dim() == 1 else shape):
        choices = " or ".join(dict.fromkeys([str(shape[-1:]), str(shape)]))
        raise ValueError(f"{name} must have shape {choices}, got {tuple(x.shape)}")
    return x.to(wide_dtype(q.dtype)).expand(shape).contiguous()


def checked_number(name: str, value: float, lo: float = -math.inf, hi: float = math.inf) -> float:
    """`value` as a finite float in `[lo, hi]`."""
    if not isinstance(value, (float, int, torch.SymFloat, torch.SymInt, numbers.Real)):
        raise TypeError(f"{name} must be a number, got {type(value).__name__}")
    if not (lo <= value <= hi and -math.inf < value < math.inf):
        raise ValueError(f"{name} must be {'finite' if hi == math.inf else f'from {lo} to {hi}'}, got {value}")
    return float(value)


def check_activation(activation: str, has_sinks: bool, return_lse: bool) -> None:
    """`activation` is known, and nothing that needs a softmax is asked of another."""
    if activation not in ACTIVATIONS:
        raise ValueError(f"activation must be one of {ACTIVATIONS}, got {activation!r}")
    if activation != "softmax" and (has_sinks or return_lse):
        raise ValueError(f"sinks and return_lse need the softmax, got activation={activation!r}")


def broadcast_lead(name: str, shape: Sequence[int], sizes: Sizes, key_heads: int = 1) -> tuple[int, int]:
    """The `(batch, heads)` of a mask or bias of this shape, whose last two dimensions must be the scores'."""
    if len(shape) < 2 or shape[-2] != sizes[2] or shape[-1] != sizes[3]:
        raise ValueError(f"{name} has shape {tuple(shape)}, but there are {sizes[2]} queries and {sizes[3]} keys")
    if len(shape) == 2:
        return 1, 1
    batch, heads = shape[-4] if len(shape) > 3 else 1, shape[-3]
    if len(shape) > 4 or batch not in (1, sizes[0]) or heads not in (1, sizes[1], key_heads):
        raise ValueError(f"{name} has shape {tuple(shape)}, which does not broadcast to the scores' {sizes}")
    return batch, heads
