"""FlashAttention 2's functions, on sparsa's kernels: `import sparsa.compat.flash_attn as flash_attn`.

Tensors are `(batch, tokens, heads, head size)`, and the last query lines up with the last key. Each function also takes
`mask` and `score_mod`, as `sparsa.attention` does.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sparsa import masks
from sparsa.compat._kv_cache import check_below, rotated, slots
from sparsa.functional.attention.api import attention, run_attention
from sparsa.functional.attention.checks import per_head
from sparsa.functional.attention.jagged import is_jagged_mask
from sparsa.functional.attention.masks import AnyMask, is_float_mask
from sparsa.functional.attention.score_mod import ScoreMod, passable
from sparsa.pattern.validate import INDEX_LIMIT
from sparsa.runtime.backend import forced_backend
from sparsa.tensor.checks import check_dense
from sparsa.tensor.tracing import untraced

__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
]

Window = Sequence[int]


def _by_heads(dimensions: int, **tensors: Tensor) -> list[Tensor]:
    for name, x in tensors.items():
        check_dense(name, x)
        if x.dim() != dimensions:
            form = "(batch, tokens, heads, head size)" if dimensions == 4 else "(tokens, heads, head size)"
            raise ValueError(f"{name} must be {form}, got shape {tuple(x.shape)}")
    return [(x if dimensions == 4 else x[None]).transpose(1, 2) for x in tensors.values()]


def _unpacked(name: str, packed: Tensor, count: int) -> tuple[Any, ...]:
    if packed.dim() < 3 or packed.shape[-3] != count:
        raise ValueError(f"{name} must be (..., {count}, heads, head size), got shape {tuple(packed.shape)}")
    return packed.unbind(-3)


def _windowed(mask: AnyMask, causal: bool, window_size: Window, q_len: int, kv_len: int, device: torch.device) -> Any:
    """`mask` within FlashAttention's window, where a negative side has no limit."""
    if len(window_size) != 2:
        raise ValueError(f"window_size must be (left, right), got {window_size}")
    left, right = (INDEX_LIMIT if side < 0 else side for side in window_size)
    if isinstance(mask, str) and mask == "causal":
        mask, causal = None, True
    if left == INDEX_LIMIT and not causal and right == INDEX_LIMIT:
        return mask
    if left == INDEX_LIMIT and causal and mask is None:
        return "causal"
    window = masks.sliding_window(q_len, left, 0 if causal else right, kv_len=kv_len, device=device)
    if mask is not None and (not isinstance(mask, Tensor) or is_float_mask(mask)):
        found = getattr(mask, "dtype", type(mask).__name__)
        raise TypeError(f"with causal or window_size, mask must be a Mask or a bool tensor, got {found}")
    return window if mask is None else window & mask


def _options(q: Tensor, dropout_p: float, softcap: float, deterministic: bool, with_probs: bool) -> dict[str, Any]:
    if with_probs and dropout_p:
        raise NotImplementedError("return_attn_probs with dropout: sparsa never forms the attention weights")
    if deterministic and q.is_cuda and not torch.are_deterministic_algorithms_enabled():
        raise NotImplementedError("deterministic=True on a GPU needs torch.use_deterministic_algorithms(True)")
    return {"dropout_p": dropout_p, "softcap": softcap or None, "return_lse": with_probs}


def _flash_lse(lse: Tensor) -> Tensor:
    """FlashAttention gives a query with no key plus infinity."""
    return lse.masked_fill(lse == -math.inf, math.inf)


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    *,
    mask: AnyMask = None,
    score_mod: ScoreMod | None = None,
) -> Any:
    """The output, or with `return_attn_probs` also `lse`, `(batch, heads, queries)`, and None for the weights."""
    q, k, v = _by_heads(4, q=q, k=k, v=v)
    found = attention(
        q, k, v, _windowed(mask, causal, window_size, q.shape[2], k.shape[2], q.device), scale=softmax_scale,
        alibi_slopes=alibi_slopes, score_mod=score_mod,
        **_options(q, dropout_p, softcap, deterministic, return_attn_probs),
    )  # fmt: skip
    return (found[0].transpose(1, 2), _flash_lse(found[1]), None) if return_attn_probs else found.transpose(1, 2)


def flash_attn_qkvpacked_func(qkv: Tensor, *args: Any, **kwargs: Any) -> Any:
    """`flash_attn_func` of `(batch, tokens, 3, heads, head size)`."""
    return flash_attn_func(*_unpacked("qkv", qkv, 3), *args, **kwargs)


def flash_attn_kvpacked_func(q: Tensor, kv: Tensor, *args: Any, **kwargs: Any) -> Any:
    """`flash_attn_func` of keys and values as `(batch, tokens, 2, heads, head size)`."""
    return flash_attn_func(q, *_unpacked("kv", kv, 2), *args, **kwargs)


def _with_alibi(score_mod: ScoreMod | None, slopes: Tensor, shifts: Tensor) -> ScoreMod:
    def biased(score: Tensor, b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        score = score - slopes[b, h] * (i + shifts[b] - j).abs()
        return score if score_mod is None else score_mod(score, b, h, i, j)

    return biased


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
    *,
    mask: AnyMask = None,
    score_mod: ScoreMod | None = None,
) -> Any:
    """For sequences packed as `(tokens, heads, head size)`. `lse` is `(heads, tokens)`.

    As in a jagged batch, `mask` is a band, which applies to each sequence.
    """
    if block_table is not None:
        raise NotImplementedError("flash_attn_varlen_func takes no block_table; flash_attn_with_kvcache does")
    q, k, v = _by_heads(3, q=q, k=k, v=v)
    for name, x in ("cu_seqlens_q", cu_seqlens_q), ("cu_seqlens_k", cu_seqlens_k):
        check_dense(name, x)
        if x.dtype not in (torch.int32, torch.int64) or x.dim() != 1 or x.shape[0] == 0 or x.device != q.device:
            raise ValueError(f"{name} must be 1-D integers on {q.device}, got {x.dtype} {tuple(x.shape)} on {x.device}")
    if cu_seqlens_q.shape != cu_seqlens_k.shape:
        raise ValueError(f"cu_seqlens_q has {len(cu_seqlens_q)} offsets, but cu_seqlens_k has {len(cu_seqlens_k)}")
    if not is_jagged_mask(mask):
        raise TypeError(f"the mask of packed sequences must be 'causal' or a band as a Mask, got {type(mask).__name__}")
    shape = mask.shape[-2:] if isinstance(mask, masks.Mask) else (q.shape[2], q.shape[2])
    if alibi_slopes is not None:  # Each sequence has its own slopes and its own diagonal.
        slopes = per_head("alibi_slopes", alibi_slopes, q, (cu_seqlens_q.shape[0] - 1, q.shape[1]))
        score_mod = _with_alibi(score_mod, slopes, (cu_seqlens_k - cu_seqlens_q).diff())
    found = run_attention(
        q, k, v, _windowed(mask, causal, window_size, shape[0], shape[1], q.device), backend=forced_backend(),
        scale=softmax_scale, offsets=[cu_seqlens_q, cu_seqlens_k, cu_seqlens_k],
        score_mod=None if score_mod is None else passable(score_mod, q),
        **_options(q, dropout_p, softcap, deterministic, return_attn_probs),
    )  # fmt: skip
    out = (found[0] if return_attn_probs else found).squeeze(0).transpose(0, 1)
    return (out, _flash_lse(found[1][0]), None) if return_attn_probs else out


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor, cu_seqlens: Tensor, max_seqlen: int, *args: Any, **kwargs: Any
) -> Any:
    """`flash_attn_varlen_func` of `(tokens, 3, heads, head size)`."""
    q, k, v = _unpacked("qkv", qkv, 3)
    return flash_attn_varlen_func(q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, *args, **kwargs)


def flash_attn_varlen_kvpacked_func(q: Tensor, kv: Tensor, *args: Any, **kwargs: Any) -> Any:
    """`flash_attn_varlen_func` of keys and values as `(tokens, 2, heads, head size)`."""
    return flash_attn_varlen_func(q, *_unpacked("kv", kv, 2), *args, **kwargs)


@untraced
@torch.no_grad()
def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
    *,
    mask: AnyMask = None,
    score_mod: ScoreMod | None = None,
) -> Any:
    """Writes `k` and `v` into the caches at `cache_seqlens`, and attends to all that they then hold, with no gradients.

    `mask` describes the whole sequence, as with `kv_lengths`. sparsa chooses its own splits, whatever `num_splits` is.
    """
    _, *caches = _by_heads(4, q=q, k_cache=k_cache, v_cache=v_cache)
    if cache_leftpad is not None:
        raise NotImplementedError("cache_leftpad is not served; hide the padding with mask=")
    if block_table is not None and cache_batch_idx is not None:
        raise ValueError("block_table and cache_batch_idx do not go together")
    if (k is None) != (v is None) or (k is not None and cache_seqlens is None):
        raise ValueError("appending to the cache needs k, v and cache_seqlens")
    if (rotary_cos is None) != (rotary_sin is None) or (rotary_cos is not None and k is None):
        raise ValueError("rotary embedding needs rotary_cos, rotary_sin and new keys")
    table = block_table if cache_batch_idx is None else cache_batch_idx[:, None]  # A row is one long page.
    capacity, batch = k_cache.shape[1] * (1 if table is None else table.shape[-1]), len(q)
    filled = capacity if cache_seqlens is None else cache_seqlens
    lengths = q.new_full((), filled, dtype=torch.int64) if isinstance(filled, int) else torch.as_tensor(filled)
    lengths = (lengths if lengths.dim() else lengths.expand(batch)).to(q.device)
    if lengths.shape != (batch,) or (table is not None and (table.dim() != 2 or len(table) != batch)):
        shapes = [tuple(x.shape) for x in (lengths, table) if x is not None]
        raise ValueError(f"cache_seqlens, cache_batch_idx and block_table need a batch of {batch}, got {shapes}")
    if cache_batch_idx is not None:
        check_below(cache_batch_idx, len(k_cache), f"the cache has {len(k_cache)} rows, but cache_batch_idx holds")
    if table is None:
        caches = [x[:batch] for x in caches]
    rows = mask.shape[-2] if isinstance(mask, Tensor) and mask.dim() > 1 else capacity
    is_banded = causal or max(window_size, default=-1) >= 0
    if rows != capacity and is_banded:
        raise ValueError(f"with causal or window_size, mask must have the cache's {capacity} rows, got {rows}")
    mask = _windowed(mask, causal, window_size, capacity, capacity, q.device)
    if k is not None and v is not None:
        for name, x, cache in ("k", k, k_cache), ("v", v, v_cache):
            if x.shape != (batch, *k.shape[1:2], *cache.shape[2:]) or x.dtype != cache.dtype:
                raise ValueError(
                    f"{name}, {x.dtype} {tuple(x.shape)}, does not fit q and its cache, "
                    f"{cache.dtype} {tuple(cache.shape)}"
                )
        positions = lengths[:, None] + torch.arange(max(q.shape[1], k.shape[1]), device=q.device)
        own_rows = torch.arange(batch, device=q.device)[:, None]
        places = slots(k_cache, own_rows if table is None else table, positions[:, : k.shape[1]])
        if rotary_cos is not None and rotary_sin is not None:
            count = q.shape[1] if is_banded else 1  # Otherwise all queries are at the first.
            q = rotated(q, rotary_cos, rotary_sin, positions[:, :count], rotary_interleaved)
            k = rotated(k, rotary_cos, rotary_sin, positions[:, : k.shape[1]], rotary_interleaved)
        k_cache[places], v_cache[places], lengths = k, v, lengths + k.shape[1]
    out, lse = attention(
        q.transpose(1, 2), caches[0], caches[1], mask, scale=softmax_scale, softcap=softcap or None, return_lse=True,
        alibi_slopes=alibi_slopes, score_mod=score_mod, kv_lengths=lengths, page_table=table,
    )  # fmt: skip
    return (out.transpose(1, 2), _flash_lse(lse)) if return_softmax_lse else out.transpose(1, 2)
