"""What PyTorch's functions and methods do with a mask."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from sparsa.masks.arguments import Device, finished
from sparsa.masks.explicit import from_dense
from sparsa.masks.mask import Mask
from sparsa.masks.tracing import CPU, builder
from sparsa.runtime.dispatch import implements, unsupported
from sparsa.runtime.torch_private.subclass import COPY_OPERATOR, in_fake_mode
from sparsa.support import slicing
from sparsa.support.support import Support, combined_shape
from sparsa.tensor import SparseTensor
from sparsa.tensor.tracing import untraced

aten = torch.ops.aten


def on_masks(*functions: Callable[..., Any]) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """`implements`, for calls whose first argument is a mask and which write to no `out`."""

    def register(handler: Callable[..., Any]) -> Callable[..., Any]:
        @implements(*functions)
        def if_mask(*args: Any, **kwargs: Any) -> Any:
            ours = args and isinstance(args[0], Mask) and kwargs.pop("out", None) is None
            return handler(*args, **kwargs) if ours else NotImplemented

        return handler

    return register


def _combined_shape(first: Mask, second: Tensor) -> tuple[int, ...]:
    pairs = list(zip(first.shape[-2:], second.shape[-2:], strict=True))
    if any(a != b and a != 1 and b != 1 for a, b in pairs):
        raise ValueError(f"masks must broadcast together, got shapes {tuple(first.shape)} and {tuple(second.shape)}")
    lengths = [b if a == 1 else a for a, b in pairs]
    return combined_shape((*first.shape[:-2], *lengths), (*second.shape[:-2], *lengths))


def _supports(first: Mask, second: Tensor) -> list[Support]:
    supports = [first._support, (second if isinstance(second, Mask) else from_dense(second))._support]
    if supports[0].shape[-2:] == supports[1].shape[-2:]:
        return supports
    *_, rows, columns = _combined_shape(first, second)
    return [slicing.broadcast(support, rows, columns) for support in supports]


@builder(_combined_shape)
def intersection(first: Mask, second: Tensor, *, device: Device = None) -> Mask:
    return finished(operator.and_(*_supports(first, second)), None, device)


@builder(_combined_shape)
def union(first: Mask, second: Tensor, *, device: Device = None) -> Mask:
    return finished(operator.or_(*_supports(first, second)), None, device)


@builder(lambda mask: mask.shape)
def complement(mask: Mask, *, device: Device = None) -> Mask:
    return finished(~mask._support, None, device)


@builder(lambda mask: (*mask.shape[:-2], mask.shape[-1], mask.shape[-2]))
def transposed(mask: Mask, *, device: Device = None) -> Mask:
    return finished(mask._support.mT, None, device)


def _selected_shape(mask: Mask, entries: Tensor, transpose: bool = False) -> tuple[int, ...]:
    return *entries.shape, *(mask.shape[:-3:-1] if transpose else mask.shape[-2:])


@builder(_selected_shape)
def selected(mask: Mask, entries: Tensor, transpose: bool = False, *, device: Device = None) -> Mask:
    support = mask._support.select(entries.cpu().numpy())
    return finished(support.mT if transpose else support, None, device)


@builder(lambda mask, rows, columns, fill=False: (*mask.shape[:-2], rows[2], columns[2]))
def sliced(
    mask: Mask, rows: Sequence[int], columns: Sequence[int], fill: bool = False, *, device: Device = None
) -> Mask:
    """`rows` and `columns` are each a start, a step and a count."""
    support = mask._support
    sides = (slicing.Slice._make([*side, n]) for side, n in zip((rows, columns), support.shape[-2:], strict=True))
    return finished(slicing.sliced(support, next(sides), next(sides), fill), None, device)


@builder(lambda mask, rows, columns: (*mask.shape[:-2], rows, columns))
def broadcast(mask: Mask, rows: int, columns: int, *, device: Device = None) -> Mask:
    return finished(slicing.broadcast(mask._support, rows, columns), None, device)


@builder(lambda mask: mask.shape)
def moved(mask: Mask, *, device: Device = None) -> Mask:
    return finished(mask._support, None, device)


def _combine(operation: Callable[[Mask, Tensor], Mask], first: Any, second: Any, *, out: Any = None) -> Any:
    if not isinstance(first, Mask):
        first, second = second, first
    if not isinstance(first, Mask) or isinstance(second, SparseTensor) or out is not None:
        return NotImplemented
    if not isinstance(second, Mask):
        if not isinstance(second, Tensor) or second.dtype != torch.bool:
            got = getattr(second, "dtype", type(second).__name__)
            raise TypeError(f"a mask combines with masks and bool tensors, got {got}")
        pairs = list(zip((1, 1, *second.shape)[-2:], first.shape[-2:], strict=True))
        if any(size != 1 and own != 1 and size != own for size, own in pairs):
            raise ValueError(
                f"a tensor of shape {tuple(second.shape)} does not broadcast to a {tuple(first.shape)} mask"
            )
        second = second.expand(*second.shape[:-2], *(own if size == 1 else size for size, own in pairs))
    return operation(first, second)


def _rebind(operation: Callable[[Mask, Tensor], Mask], first: Any, second: Any) -> Any:
    """`mask &= other` makes a new mask, as with a tuple."""
    return _combine(operation, first, second) if isinstance(first, Mask) else NotImplemented


for _name, _operation in ("and", intersection), ("or", union):
    _spellings = [getattr(owner, f"{kind}_{_name}") for owner in (torch, Tensor) for kind in ("logical", "bitwise")]
    _spellings += [getattr(Tensor, f"__{side}{_name}__") for side in ("", "r")]
    implements(*_spellings)(functools.partial(_combine, _operation))
    implements(getattr(Tensor, f"__i{_name}__"))(functools.partial(_rebind, _operation))

on_masks(Tensor.__invert__, Tensor.logical_not, Tensor.bitwise_not, torch.logical_not, torch.bitwise_not)(complement)
# From torch 2.14, Dynamo spells the attribute as its operator.
on_masks(Tensor.mT.__get__, aten.mT, aten.mT.default)(transposed)  # type: ignore[attr-defined]


@on_masks(Tensor.to_dense)
def _to_dense(mask: Mask, dtype: torch.dtype | None = None) -> Tensor:
    dense = torch.ops.sparsa.mask_to_dense(mask._tensors, mask.shape)
    return dense if dtype is None else dense.to(dtype)


@on_masks(torch.equal, Tensor.equal)
@untraced
def _equal(mask: Mask, other: Tensor) -> Any:
    if not isinstance(other, Mask):
        return NotImplemented
    if mask.shape != other.shape:
        return False
    first, second = mask._support, other._support
    if first._tables is second._tables:
        return True
    count = first._cached("count", first.count)
    return count == second._cached("count", second.count) and count == (first & second).count()


def _refuse_to_densify(name: str, *_: Any, **__: Any) -> None:
    """PyTorch's transformer modules start with these. The usual advice, `to_dense()`, would invert their mask."""
    raise NotImplementedError(
        f"{name} is not supported for sparsa's masks. For torch.nn.MultiheadAttention or a transformer module, call "
        "sparsa.nn.accept_masks(model) or pass ~mask.to_dense(): they leave out the True entries of a dense mask"
    )


on_masks(torch.zeros_like)(functools.partial(_refuse_to_densify, "zeros_like"))
on_masks(aten.eq.Tensor)(functools.partial(_refuse_to_densify, "=="))


@on_masks(Tensor.detach, torch.detach, Tensor.clone, torch.clone, aten.detach.default, aten.clone.default)
def _same(mask: Mask, *, memory_format: object = None) -> Mask:
    if "_support" in mask.__dict__:
        return Mask._of(mask._support, mask.device)
    return Mask._of_tensors(mask._tensors, mask.shape, mask.block_size)


@on_masks(COPY_OPERATOR.default)
def _to(mask: Mask, *, dtype: torch.dtype | None = None, device: Device = None, **_: Any) -> Mask:
    if dtype not in (None, torch.bool):
        raise unsupported(f"conversion to {dtype}", "masks")
    return moved(mask, device=device)


@on_masks(Tensor.to)
def _to_as_called(mask: Mask, *args: Any, **kwargs: Any) -> Mask:
    # Inference mode hands `to` on whole, so its many signatures are resolved on an empty tensor.
    target = torch.empty(0, dtype=torch.bool, device=mask.device).to(*args, **kwargs)
    unchanged = target.dtype == torch.bool and target.device == mask.device and not kwargs.get("copy")
    return mask if unchanged else _to(mask, dtype=target.dtype, device=target.device)


on_masks(Tensor.cpu)(lambda mask, **_: mask.to(CPU))
on_masks(Tensor.cuda)(lambda mask, device=None, *_, **__: mask.to("cuda" if device is None else device))
on_masks(Tensor.bool, Tensor.contiguous)(lambda mask, **_: mask)


@on_masks(Tensor.pin_memory)
@untraced
def _pin_memory(mask: Mask, *_: Any, **__: Any) -> Mask:
    if mask._program.is_pinned():
        return mask
    with torch.inference_mode(False):
        return Mask._of_tensors([tensor.pin_memory() for tensor in mask._tensors], mask.shape, mask.block_size)


@on_masks(Tensor.copy_)
def _copy(mask: Mask, source: Tensor, non_blocking: bool = False) -> Any:
    """For `load_state_dict`. Calls in flight hold the old support, which stays as it is."""
    if not isinstance(source, Mask) or in_fake_mode():
        return NotImplemented
    if source.shape != mask.shape:
        raise ValueError(f"cannot copy a mask of shape {tuple(source.shape)} into one of {tuple(mask.shape)}")
    mask._become(source._support)
    return mask
