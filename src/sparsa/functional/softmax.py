"""`softmax` and `log_softmax` of a sparse tensor, over its stored entries."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from sparsa.functional.dimensions import autocasts_to_float32, checked_dimension
from sparsa.kernels.lines.op import softmax_lines
from sparsa.runtime.backend import forced_backend
from sparsa.runtime.dispatch import implements, unsupported
from sparsa.tensor import SparseTensor, entries, unwrap_stored, wrap

__all__: list[str] = []


def _softmax(sparse: SparseTensor, dim: Any, dtype: torch.dtype | None, log: bool) -> Tensor:
    name = "log_softmax" if log else "softmax"
    values, pattern, transposed = unwrap_stored(sparse)
    batch_count = len(entries.batch_shape(values, pattern))
    dim = checked_dimension(dim, batch_count + len(pattern.shape))
    if dtype is not None or autocasts_to_float32(values):
        values = values.to(dtype or torch.float32)
    if not values.is_floating_point():
        raise TypeError(f"{name} needs floating-point values, got {values.dtype}")
    if dim >= -2:
        blocks = softmax_lines(
            entries.to_blocks(values, pattern), pattern, log, (dim == -2) != transposed, forced_backend()
        )
        return wrap(entries.from_blocks(blocks, pattern), pattern, transposed)
    if dim >= -len(pattern.shape):
        raise unsupported(f"{name} across leading entries that each have their own pattern")
    result = getattr(torch, name)(values, dim + batch_count + len(pattern.shape))
    return wrap(entries.fill_absent(result, pattern), pattern, transposed)


def _register(name: str, log: bool) -> None:
    @implements(getattr(torch, name), getattr(Tensor, name), getattr(torch.special, name), getattr(torch.sparse, name))
    def handler(input: Tensor, dim: Any = None, dtype: torch.dtype | None = None, *, out: Tensor | None = None) -> Any:
        if not isinstance(input, SparseTensor) or out is not None:
            return NotImplemented
        return _softmax(input, dim, dtype, log)

    @implements(getattr(F, name))
    def functional(input: Tensor, dim: Any = None, _stacklevel: int = 3, dtype: torch.dtype | None = None) -> Any:
        return handler(input, dim, dtype)


_register("softmax", log=False)
_register("log_softmax", log=True)
