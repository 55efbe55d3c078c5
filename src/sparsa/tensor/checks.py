"""Checks of plain tensors: operands, and what a sparse tensor is built from."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sparsa.runtime.torch_private.interception import constant


def check_dense(name: str, tensor: Any) -> None:
    # Sparse tensors and masks have a `pattern`.
    if type(tensor) is not Tensor and (not isinstance(tensor, Tensor) or hasattr(type(tensor), "pattern")):
        raise TypeError(f"{name} must be a dense tensor, got {type(tensor).__name__}")
    if tensor.is_nested:
        raise TypeError(f"{name} must be a dense tensor, got a nested one")
    if tensor.layout is not torch.strided:
        raise TypeError(f"{name} must be a dense tensor, got layout {tensor.layout}; see sparsa.from_torch")


def check_values(values: Tensor, expected: Sequence[int]) -> None:
    check_dense("values", values)
    if values.shape[-len(expected) :] != tuple(expected):
        wanted = ", ".join(map(str, expected))
        raise ValueError(f"the pattern needs values of shape (*batch, {wanted}), got {tuple(values.shape)}")


def as_indices(indices: Any, device: torch.device) -> Tensor:
    """A tensor, array or list of indices, on the values' device."""
    tensor = constant(torch.as_tensor(indices, device=device))
    return tensor.long() if isinstance(indices, list | tuple) and tensor.numel() == 0 else tensor
