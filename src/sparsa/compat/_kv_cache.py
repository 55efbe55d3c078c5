"""FlashAttention's cache: rotary embedding of the new tokens, and appending them."""

import torch
from torch import Tensor


def rotated(x: Tensor, cos: Tensor, sin: Tensor, positions: Tensor, interleaved: bool) -> Tensor:
    """`x` is `(B, L, H, D)`, and `positions` broadcasts to `(B, L)`. Features beyond the tables' stay as they are."""
    if cos.shape != sin.shape or cos.dim() != 2 or 2 * cos.shape[1] > x.shape[3]:
        raise ValueError(
            f"rotary_cos and rotary_sin must both be (positions, at most {x.shape[3] // 2}), "
            f"got shapes {tuple(cos.shape)} and {tuple(sin.shape)}"
        )
    if positions.numel() and (last := int(positions.max())) >= len(cos):
        raise ValueError(f"rotary_cos has {len(cos)} positions, but a token is at {last}")
    half, dtype = cos.shape[1], torch.promote_types(x.dtype, torch.float32)
    cos, sin = (table[positions][:, :, None].to(dtype) for table in (cos, sin))
    pair = (slice(0, 2 * half, 2), slice(1, 2 * half, 2)) if interleaved else (slice(half), slice(half, 2 * half))
    first, second, result = x[..., pair[0]], x[..., pair[1]], x.clone()
    result[..., pair[0]], result[..., pair[1]] = first * cos - second * sin, first * sin + second * cos
    return result


def slots(cache: Tensor, table: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
    """The pages of `cache` that hold these positions, `(B, L)`, and the places in them."""
    size = cache.shape[1]
    if len(outside := positions[(positions < 0) | (positions >= table.shape[1] * size)]):
        raise ValueError(f"the cache holds {table.shape[1] * size} tokens, but one would go to {int(outside[0])}")
    pages = table.gather(1, positions // size)
    if len(outside := pages[(pages < 0) | (pages >= len(cache))]):
        raise ValueError(f"the cache has {len(cache)} blocks or rows, but a token would go to {int(outside[0])}")
    return pages, positions % size
