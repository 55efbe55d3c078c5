"""What PyTorch would do to a tensor's own memory, of which sparse tensors and masks have none."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from sparsa.masks import Mask
from sparsa.runtime.dispatch import implements, unsupported
from sparsa.runtime.torch_private.subclass import collate_with
from sparsa.tensor import BlockSparseTensor, SparseCSRTensor, SparseTensor, unwrap_stored, wrap

__all__: list[str] = []


def _refuse(name: str, function: Callable[..., Any]) -> None:
    @implements(function)
    def handler(tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        raise unsupported(name, "masks" if isinstance(tensor, Mask) else "sparse tensors")


for _name in ("__dlpack__", "__array__", "numpy", "tolist", "storage", "data_ptr", "apply_"):
    _refuse(_name, getattr(Tensor, _name))


@implements(Tensor.__cuda_array_interface__.__get__)  # type: ignore[attr-defined]
def _cuda_array_interface(tensor: Tensor) -> Any:
    # Consumers ask with `hasattr`.
    raise AttributeError(f"a {type(tensor).__name__} has no __cuda_array_interface__; call to_dense() first")


@implements(Tensor.share_memory_)
def _share_memory(tensor: Tensor) -> Tensor:
    """Patterns and masks are never written to, so another process loses nothing by having its own."""
    if isinstance(tensor, SparseTensor):
        tensor._contents.values.share_memory_()
    return tensor


@implements(Tensor.is_shared)
def _is_shared(tensor: Tensor) -> bool:
    return isinstance(tensor, SparseTensor) and tensor._contents.values.is_shared()


@implements(Tensor.pin_memory)
def _pin_memory(tensor: Tensor) -> Any:
    if not isinstance(tensor, SparseTensor):
        return NotImplemented
    values, pattern, transposed = unwrap_stored(tensor)
    return wrap(values.pin_memory(), pattern, transposed)


@implements(Tensor.is_pinned)
def _is_pinned(tensor: Any) -> bool:
    return (tensor._program if isinstance(tensor, Mask) else tensor._contents.values).is_pinned()


def _register_cast(function: Callable[..., Any], implied: torch.dtype | None) -> None:
    @implements(function)
    def to_complex(tensor: Any, *args: Any, **kwargs: Any) -> Any:
        """PyTorch would take the real part of the gradient by viewing its memory."""
        dtypes = [getattr(x, "dtype", x) for x in (implied, *args, *kwargs.values())]
        dtype = next((x for x in dtypes if isinstance(x, torch.dtype) and x.is_complex), None)
        if dtype is None or not isinstance(tensor, SparseTensor) or tensor.is_complex():
            return NotImplemented
        values, pattern, transposed = unwrap_stored(tensor)
        return function(wrap(values.to(dtype), pattern, transposed), *args, **kwargs)


for _name, _implied in {"to": None, "type_as": None, "cfloat": torch.complex64, "cdouble": torch.complex128}.items():
    _register_cast(getattr(Tensor, _name), _implied)


# In a worker, PyTorch's own function stacks into shared memory of the dense size.
collate_with(torch.stack, BlockSparseTensor, SparseCSRTensor, Mask)
