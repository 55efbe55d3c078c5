"""Autocast for sparsa's own operations, which PyTorch's autocast does not know."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor


def autocast_dtype(device: torch.device) -> torch.dtype | None:
    """The dtype that products on this device run in under autocast, or None where autocast is off."""
    kind = device.type
    if (kind in ("cuda", "cpu") or torch.amp.is_autocast_available(kind)) and torch.is_autocast_enabled(kind):
        return torch.get_autocast_dtype(kind)
    return None


def autocast(first: Tensor, *others: Tensor | None) -> tuple[Any, ...]:
    """The operands of a product, dense or sparse, cast as autocast casts those of ``torch.matmul``."""
    operands = (first, *others)
    dtype = autocast_dtype(first.device)
    if dtype is None:
        return operands
    return tuple(
        x.to(dtype) if x is not None and x.is_floating_point() and x.dtype != torch.float64 else x for x in operands
    )


def without_autocast(device: torch.device) -> AbstractContextManager[object]:
    """A context in which PyTorch's products keep their operands' dtype."""
    return nullcontext() if autocast_dtype(device) is None else torch.autocast(device.type, enabled=False)
