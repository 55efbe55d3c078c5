"""Sparse tensors under `torch.func`.

A transform turns whatever an ATen operator returns into a plain `Tensor` of its own. So it gets to see the values
alone, and what `operators.py` serves below autograd is done to them here.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from sparsa.runtime.torch_private.interception import tree_leaves
from sparsa.tensor import entries
from sparsa.tensor.base import BACKWARD_PASSES, UNDER_TRANSFORMS, SparseTensor, boundary_error, unwrap_stored, wrap


def _on_values(function: Callable[..., Any], sparse: SparseTensor, /, *args: Any, **kwargs: Any) -> Any:
    values, pattern, transposed = unwrap_stored(sparse)
    result = function(values, *args, **kwargs)
    if not isinstance(result, Tensor) or function.__name__.startswith("new_"):
        return result
    pattern = pattern.to(result.device)
    return wrap(entries.fill_absent(result, pattern), pattern, transposed)


def _transposed(sparse: SparseTensor) -> SparseTensor:
    values, pattern, transposed = unwrap_stored(sparse)
    return wrap(values, pattern, not transposed)


def _refuse_backward(*args: Any, **kwargs: Any) -> Any:
    if any(isinstance(x, SparseTensor) and x._contents.is_transformed for x in tree_leaves((args, kwargs))):
        raise boundary_error()
    return NotImplemented


def _serve(function: Any, handler: Callable[..., Any]) -> None:
    UNDER_TRANSFORMS[function] = lambda first, *args, **kwargs: (
        handler(first, *args, **kwargs) if isinstance(first, SparseTensor) else NotImplemented
    )


_METHODS = "clone detach contiguous to type type_as cpu cuda double float half bfloat16 long int bool"
_FACTORIES = "new_empty new_zeros new_ones new_full zeros_like ones_like full_like rand_like randn_like"
for _name in f"{_METHODS} {_FACTORIES}".split():
    for _function in filter(callable, (getattr(Tensor, _name, None), getattr(torch, _name, None))):
        _serve(_function, functools.partial(_on_values, _function))
_serve(Tensor.mT.__get__, _transposed)  # type: ignore[attr-defined]
_serve(Tensor.requires_grad.__get__, lambda sparse: unwrap_stored(sparse)[0].requires_grad)  # type: ignore[attr-defined]
for _function in (Tensor.t, torch.t):
    _serve(_function, lambda sparse: _transposed(sparse) if sparse.dim() == 2 else NotImplemented)
UNDER_TRANSFORMS.update(dict.fromkeys(BACKWARD_PASSES, _refuse_backward))
