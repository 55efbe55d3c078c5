"""The arguments that softmax and reductions share."""

import operator
from typing import Any

import torch
from torch import Tensor

from sparsa.runtime.autocast import autocast_dtype

__all__: list[str] = []


def checked_dimension(dim: Any, count: int) -> int:
    """One of `count` dimensions, counted from the end."""
    if isinstance(dim, bool) or not hasattr(dim, "__index__"):
        raise TypeError(f"dim must be an integer, got {dim!r}")
    dim = operator.index(dim)
    if not -count <= dim < count:
        raise ValueError(f"dim must lie between {-count} and {count - 1}, got {dim}")
    return dim % count - count


def checked_dimensions(dim: Any, count: int) -> tuple[int, ...]:
    """Ascending dimensions, counted from the end. None and an empty sequence stand for all, as in PyTorch."""
    given = () if dim is None else dim if isinstance(dim, list | tuple) else (dim,)
    dims = sorted(checked_dimension(one, count) for one in given)
    if len(set(dims)) < len(dims):
        raise ValueError(f"dim names a dimension twice: {dim}")
    return tuple(dims or range(-count, 0))


def autocasts_to_float32(values: Tensor) -> bool:
    """Whether autocast would run a dense softmax, sum or logsumexp of these values in float32."""
    is_half = values.dtype in (torch.float16, torch.bfloat16)
    return is_half and not values.is_cpu and autocast_dtype(values.device) is not None


def check_in_range(index: Tensor, dim: int, extent: int) -> None:
    """Each index names a place along a dimension of this extent, and may count from its end."""
    least, most = map(int, index.aminmax()) if index.numel() else (0, -1)
    if least < -extent or most >= extent:
        outside = index[(index < -extent) | (index >= extent)]
        raise IndexError(f"index {int(outside[0])} is out of range for dimension {dim} of size {extent}")
