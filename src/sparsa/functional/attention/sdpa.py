"""`torch.nn.functional.scaled_dot_product_attention` with a `Mask` or a sparse tensor as `attn_mask`."""

import functools
import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from sparsa.functional.attention.api import dense_attention, run_attention
from sparsa.functional.attention.plain import are_usual, try_plain
from sparsa.masks import Mask
from sparsa.runtime.backend import forced_backend
from sparsa.runtime.dispatch import implements
from sparsa.tensor.checks import check_dense


@implements(F.scaled_dot_product_attention)
def _scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    if (
        dropout_p == 0
        and not is_causal
        and (out := try_plain(query, key, value, attn_mask, scale, enable_gqa)) is not None
    ):
        return out
    options = {"backend": forced_backend(), "scale": scale, "dropout_p": dropout_p, "is_causal": is_causal}
    run = functools.partial(run_attention if query.is_nested else dense_attention, **options)  # type: ignore[arg-type]
    if are_usual(query, key, value, enable_gqa):
        return run(query, key, value, attn_mask)
    q, k, v = _broadcast(query, key, value, enable_gqa)
    rank = max(query.ndim, key.ndim, value.ndim)
    assert attn_mask is not None, "with dense q, k and v, only the mask can have brought the call here"
    if attn_mask.dim() > rank:
        raise ValueError(f"the mask has shape {tuple(attn_mask.shape)}, but q, k and v have only {rank} dimensions")
    out = _over_batches(run, q, k, v, attn_mask)
    return out.view(out.shape[out.dim() - rank :])


def _broadcast(q: Tensor, k: Tensor, v: Tensor, enable_gqa: bool) -> tuple[Tensor, Tensor, Tensor]:
    """The inputs with at least four dimensions, the same batch dimensions, and the same heads in `k` and `v`."""
    for name, x in (("q", q), ("k", k), ("v", v)):
        check_dense(name, x)
    shapes = f"{tuple(q.shape)}, {tuple(k.shape)} and {tuple(v.shape)}"
    if min(q.dim(), k.dim(), v.dim()) < 2:
        raise ValueError(f"q, k and v need at least two dimensions, got shapes {shapes}")
    rank = max(q.dim(), k.dim(), v.dim(), 4)
    q, k, v = (x[(None,) * (rank - x.dim())] for x in (q, k, v))
    outer = -3 if enable_gqa else -2
    try:
        lead = torch.broadcast_shapes(q.shape[:outer], k.shape[:outer], v.shape[:outer])
    except RuntimeError:
        hint = "" if enable_gqa else "; fewer key heads need enable_gqa=True"
        raise ValueError(f"the leading dimensions of q, k and v do not broadcast, got shapes {shapes}{hint}") from None
    q = q.expand(*lead, *q.shape[outer:])
    k, v = (x.expand(*q.shape[:-3], *x.shape[-3:]) for x in (k, v))
    if k.shape[-3] != v.shape[-3]:
        heads = math.lcm(k.shape[-3], v.shape[-3])
        k, v = (x[..., None, :, :].expand(*x.shape[:-2], heads // x.shape[-3], -1, -1).flatten(-4, -3) for x in (k, v))
    return q, k, v


def _over_batches(run: Callable[..., Tensor], q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> Tensor:
    """Merges the batch dimensions, after looping over those that keep the mask's from merging alike."""
    batch = q.shape[:-3]
    if len(batch) == 1:
        return run(q, k, v, mask)
    of_mask = (*[1] * (q.dim() - mask.dim()), *mask.shape[:-3])[: len(batch)]
    if any(size not in (1, full) for size, full in zip(of_mask, batch, strict=True)):
        raise ValueError(f"the mask has shape {tuple(mask.shape)}, which does not broadcast to q's {tuple(q.shape)}")
    shared = [dim for dim, size in enumerate(of_mask) if size != batch[dim]]
    if 0 in batch:
        return q.new_zeros(*q.shape[:-1], v.shape[-1])
    if mask.dim() > 4 and not isinstance(mask, Mask):
        # A sparse tensor's batch and leading dimensions do not merge with one another.
        masks = [mask[item % of_mask[0]] if mask.dim() == q.dim() else mask for item in range(batch[0])]
        return torch.stack([_over_batches(run, *parts) for parts in zip(q, k, v, masks, strict=True)])
    if shared and math.prod(of_mask) > 1:
        pieces = zip(*(x.split(1, shared[0]) for x in (q, k, v)), strict=True)
        return torch.cat([_over_batches(run, a, b, c, mask) for a, b, c in pieces], shared[0])
    merged = (math.prod(of_mask), *mask.shape[-3:]) if mask.dim() > 4 else None
    return run(*(x.flatten(0, -4) for x in (q, k, v)), mask, mask_shape=merged).unflatten(0, batch)
