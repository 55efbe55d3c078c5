"""FlashAttention's cache: rotary embedding of the new tokens, and appending them."""

import torch
from torch import Tensor

from sparsa.runtime.env import is_capturing
from sparsa.runtime.torch_private.modules import assert_in_graph


def check_below(indices: Tensor, count: int, problem: str) -> None:
    """Raises with the first index outside `[0, count)`. A CUDA graph cannot raise, so there the GPU asserts."""
    is_outside = (indices < 0) | (indices >= count)
    if indices.is_cuda and is_capturing():
        assert_in_graph(~is_outside.any(), f"{problem} an index out of range")
    elif len(outside := indices[is_outside]):
        raise ValueError(f"{problem} {int(outside[0])}")


def rotated(x: Tensor, cos: Tensor, sin: Tensor, positions: Tensor, interleaved: bool) -> Tensor:
    """`x` is `(B, L, H, D)`, and `positions` broadcasts to `(B, L)`. Features beyond the tables' stay as they are."""
    if cos.shape != sin.shape or cos.dim() != 2 or 2 * cos.shape[1] > x.shape[3]:
        raise ValueError(
            f"rotary_cos and rotary_sin must both be (positions, at most {x.shape[3] // 2}), "
            f"got shapes {tuple(cos.shape)} and {tuple(sin.shape)}"
        )
    check_below(positions, len(cos), f"rotary_cos has {len(cos)} positions, but a token is at")
    half, dtype = cos.shape[1], torch.promote_types(x.dtype, torch.float32)
    cos, sin = (table[positions][:, :, None].to(dtype) for table in (cos, sin))
    pair = (slice(0, 2 * half, 2), slice(1, 2 * half, 2)) if interleaved else (slice(half), slice(half, 2 * half))
    first, second, result = x[..., pair[0]], x[..., pair[1]], x.clone()
    result[..., pair[0]], result[..., pair[1]] = first * cos - second * sin, first * sin + second * cos
    return result


def slots(cache: Tensor, table: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
    """The pages of `cache` that hold these positions, `(B, L)`, and the places in them."""
    size, capacity = cache.shape[1], cache.shape[1] * table.shape[1]
    check_below(positions, capacity, f"the cache holds {capacity} tokens, but one would go to")
    pages = table.gather(1, positions // size)
    check_below(pages, len(cache), f"the cache has {len(cache)} blocks or rows, but a token would go to")
    return pages, positions % size
