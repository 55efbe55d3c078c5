"""Indexing, reshaping and reordering the leading dimensions: all but the last two."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from sparsa.runtime.dispatch import implements, unsupported
from sparsa.runtime.torch_private.interception import constant, outside_transforms
from sparsa.runtime.torch_private.subclass import outside_tracing
from sparsa.tensor import SparseTensor, entries, unwrap_stored, wrap
from sparsa.tensor.tracing import require_indices

__all__: list[str] = []

WHOLE = slice(None)


def _factor(sources: Tensor, lead_size: int) -> tuple[Tensor, Tensor] | None:
    """Flat leading entries as batch entries times pattern entries, with the fewest dimensions for the pattern."""
    for split in range(sources.dim(), -1, -1):
        table = sources.reshape(sources.shape[:split].numel(), -1)
        copies, own = table[:, :1] // lead_size, table[:1] % lead_size
        if torch.equal(copies * lead_size + own, table):
            return copies.reshape(sources.shape[:split]), own.reshape(sources.shape[split:])
    return None


def _as_run(numbers: Tensor) -> slice | None:
    flat = numbers.flatten().tolist()
    return slice(flat[0], flat[-1] + 1) if flat == list(range(flat[0], flat[0] + len(flat))) else None


def rearrange(sparse: SparseTensor, move: Callable[[Tensor], Tensor], copy: bool = False) -> SparseTensor:
    """The matrices of `sparse`, arranged as `move` arranges a CPU tensor of its leading shape. A view, or a `copy`."""
    values, pattern, transposed = unwrap_stored(sparse)
    leading = [int(size) for size in sparse.shape[:-2]]
    lead_size = math.prod(leading[len(leading) + 2 - len(pattern.shape) :])
    with outside_tracing(), outside_transforms():
        sources = move(torch.arange(math.prod(leading), device="cpu").view(leading))
        factors = _factor(sources, lead_size) if sources.numel() else None
    if factors is None:
        values, pattern = entries.broadcast(values, pattern, leading, len(leading))
        pattern, blocks = pattern._select(sources, sources.shape)
        return wrap(values.index_select(0, blocks), pattern, transposed)

    (copies, own), dim = factors, entries.block_dimension(pattern)
    with outside_tracing():
        run, keeps_pattern, listed = _as_run(copies), _as_run(own) == slice(0, lead_size), copies.flatten().tolist()
    values = values.reshape(values.shape[:dim].numel(), *values.shape[dim:])
    values = values[listed if run is None or (copy and keeps_pattern) else run].view(*copies.shape, *values.shape[1:])
    if keeps_pattern:
        return wrap(values, pattern._reshaped(own.shape), transposed)
    require_indices(sparse, "moving leading entries that each have their own pattern")
    if own.numel() == 1:
        # One matrix at a time is how loops read a tensor, and its derived tables are worth keeping.
        chosen, blocks = pattern._cached(("entry", int(own), own.shape), lambda: pattern._select(own, own.shape))
    else:
        key = ("entries", own.shape, *own.flatten().tolist())
        chosen, blocks = pattern._cached(key, lambda: pattern._select(own, own.shape))
    return wrap(values.index_select(dim, blocks), chosen, transposed)


def _dimensions_used(item: Any) -> int:
    if item is None or item is Ellipsis or isinstance(item, bool):
        return 0
    return item.dim() if isinstance(item, Tensor) and item.dtype in (torch.bool, torch.uint8) else 1


def spelled_out(index: Any, dimensions: int) -> list[Any] | None:
    """An index with tensors for its lists and `WHOLE` for each dimension that it leaves alone. None if it is sparse."""
    items = list(index) if isinstance(index, tuple) else [index]
    items = [x if x is None or x is Ellipsis or isinstance(x, int | slice | Tensor) else _as_tensor(x) for x in items]
    if any(isinstance(x, Tensor) and hasattr(x, "pattern") for x in items):
        return None
    spare = dimensions - sum(map(_dimensions_used, items))
    if spare < 0:
        raise IndexError(f"too many indices for a sparse tensor with {dimensions} dimensions")
    at = next((at for at, x in enumerate(items) if x is Ellipsis), len(items))
    items[at : at + 1] = [WHOLE] * spare
    return [WHOLE if isinstance(x, slice) and x == WHOLE else x for x in items]


def _as_tensor(indices: Any) -> Tensor:
    tensor = torch.as_tensor(indices, device="cpu")
    return tensor if tensor.numel() else tensor.long()


@implements(Tensor.__getitem__)
def _getitem(sparse: Tensor, index: Any) -> Any:
    if not isinstance(sparse, SparseTensor):
        return NotImplemented
    items = spelled_out(index, sparse.dim())
    if items is None or len(items) < 2 or items.pop() is not WHOLE or items.pop() is not WHOLE:
        return NotImplemented
    shared = sparse.dim() - len(sparse._contents.pattern.shape)
    own = items[max(0, len(items) + 2 + shared - sparse.dim()) :]
    if len(own) + shared + 2 == sparse.dim() and all(isinstance(x, slice) and x == WHOLE for x in own):
        values, pattern, transposed = unwrap_stored(sparse)
        return wrap(values[(*items[: len(items) - len(own)], ...)], pattern, transposed)
    if any(isinstance(x, Tensor) for x in items):
        require_indices(sparse, "indexing a pattern's leading dimensions")
    return rearrange(sparse, lambda grid: grid[tuple(constant(x).cpu() if isinstance(x, Tensor) else x for x in items)])


def _leading_dimension(sparse: Tensor, dim: int) -> int | None:
    count = sparse.dim()
    if not -count <= dim < count:
        raise IndexError(f"dimension {dim} is out of range for shape {tuple(sparse.shape)}")
    return dim % count if dim % count < count - 2 else None


@implements(torch.unbind, Tensor.unbind)
def _unbind(input: Tensor, dim: int = 0) -> Any:
    if not isinstance(input, SparseTensor) or _leading_dimension(input, dim) is None:
        return NotImplemented
    return tuple(input.select(dim, at) for at in range(input.shape[dim]))


def _stand_in(shape: Sequence[int]) -> Tensor:
    return torch.empty(shape, dtype=torch.bool, device="meta")


def _register_reshape(function: Callable[..., Any]) -> None:
    @implements(function)
    def handler(input: Tensor, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(input, SparseTensor) or any(isinstance(x, torch.dtype) for x in (*args, *kwargs.values())):
            return NotImplemented
        shape = function(_stand_in(input.shape), *args, **kwargs).shape
        if shape[-2:] != input.shape[-2:]:
            raise unsupported(f"{function.__name__} of the last two dimensions")
        if function.__name__ in ("expand", "broadcast_to"):
            values, pattern, transposed = unwrap_stored(input)
            return wrap(*entries.broadcast(values, pattern, shape[:-2]), transposed)
        return rearrange(input, lambda grid: grid.reshape([int(size) for size in shape[:-2]]))


def _register_permutation(function: Callable[..., Any]) -> None:
    @implements(function)
    def handler(input: Tensor, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(input, SparseTensor):
            return NotImplemented
        count = input.dim()
        *order, first, second = function(_stand_in(tuple(range(count))), *args, **kwargs).shape
        if min(first, second) < count - 2:
            raise unsupported(f"{function.__name__} between a leading dimension and the last two")
        moved = input if order == sorted(order) else rearrange(input, lambda grid: grid.permute(order))
        return moved if first < second else moved.mT


for _owner in (torch, Tensor):
    for _name in ("reshape", "view", "flatten", "unflatten", "squeeze", "unsqueeze", "expand", "broadcast_to"):
        if hasattr(_owner, _name):
            _register_reshape(getattr(_owner, _name))
    for _name in ("permute", "transpose", "swapaxes", "swapdims", "movedim", "moveaxis"):
        _register_permutation(getattr(_owner, _name))


@implements(Tensor.mH.__get__, Tensor.adjoint, torch.adjoint)  # type: ignore[attr-defined]
def _adjoint(input: Tensor) -> Any:
    return input.mT.conj() if isinstance(input, SparseTensor) else NotImplemented


@implements(Tensor.T.__get__)  # type: ignore[attr-defined]
def _reversed(input: Tensor) -> Any:
    return input.t() if isinstance(input, SparseTensor) else NotImplemented
