"""What PyTorch's jagged tensors know but do not publish. A public call on one takes tens of microseconds."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sparsa.runtime.torch_private.interception import forward_mode_is_active, is_eager


def ragged_dim(jagged: Any) -> int:
    return jagged._ragged_idx


def jagged_shape(jagged: Any) -> tuple[Any, ...]:
    return jagged.shape if torch.compiler.is_compiling() else jagged._size


def jagged_values(jagged: Any) -> Tensor:
    """`jagged.values()`. What is computed from them must become jagged by `jagged_from`, with this among `sources`."""
    if torch.compiler.is_compiling() or not _is_direct(jagged._values) or jagged._values.requires_grad:
        return jagged.values()
    return _Values.apply(jagged) if torch.is_grad_enabled() and jagged.requires_grad else jagged._values


def jagged_from(values: Tensor, offsets: Tensor, dim: int, sources: Sequence[Tensor] = ()) -> Tensor:
    """A jagged tensor on `values`, ragged in `dim`. Its backward pass raises if one of `sources` was written to."""
    if not _is_direct(values):
        return torch.nested.nested_tensor_from_jagged(values, offsets, jagged_dim=dim)
    if values.requires_grad:
        return _Jagged.apply(values, offsets, dim, sources)
    from torch.nested._internal.nested_tensor import NestedTensor

    return NestedTensor(values, offsets, _ragged_idx=dim)


def _is_direct(values: Tensor) -> bool:
    return is_eager(values) and not forward_mode_is_active()


class _Values(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, jagged: Any) -> Tensor:
        ctx.place = jagged._offsets, jagged._ragged_idx
        return jagged._values.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return jagged_from(grad, *ctx.place)


class _Jagged(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, offsets: Tensor, dim: int, sources: Sequence[Tensor]) -> Tensor:
        result = jagged_from(values.detach(), offsets, dim)
        # A write to a jagged tensor raises its own version, and not that of the values inside.
        ctx.save_for_backward(result, *sources)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        try:
            _ = ctx.saved_tensors
        except NotImplementedError:  # PyTorch fails while it words its own complaint.
            raise RuntimeError("a jagged tensor that a gradient needs was modified by an inplace operation") from None
        return jagged_values(grad), None, None, None
