"""What PyTorch's jagged tensors know but do not publish. A public call on one takes tens of microseconds."""

from typing import Any

import torch
from torch import Tensor

from sparsa.runtime.torch_private.interception import is_eager


def ragged_dim(jagged: Any) -> int:
    return jagged._ragged_idx


def jagged_shape(jagged: Any) -> tuple[Any, ...]:
    return jagged.shape if torch.compiler.is_compiling() else jagged._size


def jagged_values(jagged: Any) -> Tensor:
    """`jagged.values()`."""
    if torch.compiler.is_compiling() or (torch.is_grad_enabled() and jagged.requires_grad):
        return jagged.values()
    return jagged._values if is_eager(jagged._values) and not jagged._values.requires_grad else jagged.values()


def jagged_from(values: Tensor, offsets: Tensor, dim: int) -> Tensor:
    """A jagged tensor on `values`, ragged in `dim`."""
    if values.requires_grad or not is_eager(values):
        return torch.nested.nested_tensor_from_jagged(values, offsets, jagged_dim=dim)
    from torch.nested._internal.nested_tensor import NestedTensor

    return NestedTensor(values, offsets, _ragged_idx=dim)
