"""Writes to a sparse tensor that shares its memory with a plain one."""

from typing import Any

import torch
from torch import Tensor

from sparsa.runtime.dispatch import implements
from sparsa.runtime.torch_private.subclass import plain_calls
from sparsa.tensor import entries
from sparsa.tensor.base import Contents, SparseTensor, fixed_pattern_error, unwrap
from sparsa.tensor.interop import as_ours
from sparsa.tensor.tracing import note_write


@implements(Tensor.copy_)
def _copy(target: Tensor, other: Any, *args: Any, **kwargs: Any) -> Any:
    if not isinstance(target, SparseTensor):
        return NotImplemented
    if (converted := as_ours(other)) is not other:
        return target.copy_(converted, *args, **kwargs)
    if not isinstance(other, SparseTensor):
        return NotImplemented
    note_write(target)
    if not torch.is_grad_enabled():
        return NotImplemented
    contents = target._contents
    with plain_calls():
        if contents.is_borrowed and target.requires_grad:
            raise RuntimeError("a layer's weight needs a gradient, so write to it under torch.no_grad()")
        is_recorded = target.grad_fn is not None or (other.requires_grad and not target.requires_grad)
        if is_recorded and not (contents.is_input or contents.is_borrowed):
            # The memory may also be a plain tensor's, whose history would not record this write.
            contents.values = contents.values.clone()
        return target.copy_(other, *args, **kwargs)


@implements(Tensor.data.__set__)  # type: ignore[attr-defined]
def _set_data(target: Tensor, source: Tensor) -> Any:
    if not isinstance(target, SparseTensor):
        return NotImplemented
    if not isinstance(source, SparseTensor) or type(target) is not type(source):
        raise TypeError(
            f"the data of a {type(target).__name__} cannot become a {type(source).__name__}; "
            "for a dense tensor d, assign s.pattern.sample(d)"
        )
    contents, transposed = source._contents, source._is_transposed
    if (parameter := target._parameter) is not None:
        values, pattern = unwrap(source.detach())
        if source.shape != target.shape or not entries.is_same(pattern, target.pattern):
            raise fixed_pattern_error(target.pattern, pattern)
        parameter.data = values.contiguous()
        contents, transposed = Contents(parameter.detach(), pattern, is_borrowed=True), False
    with plain_calls():
        target.data = source
    target._contents, target._is_transposed = contents, transposed
    return None
