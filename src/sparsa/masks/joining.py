"""`torch.cat`, `torch.stack` and `F.pad` of masks."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from sparsa.masks.arguments import Device, finished
from sparsa.masks.explicit import from_dense
from sparsa.masks.mask import Mask
from sparsa.masks.operations import on_masks, sliced
from sparsa.masks.tracing import builder, placed
from sparsa.runtime.dispatch import implements, unsupported
from sparsa.runtime.torch_private.subclass import INNER_PAD
from sparsa.support import joining
from sparsa.support.rules import NOTHING
from sparsa.support.support import Support, combined_block_size
from sparsa.tensor import SparseTensor


def _concatenated_shape(parts: Sequence[Mask], dim: int, **_: Any) -> list[int]:
    shape = list(parts[0].shape)
    shape[dim] = sum(part.shape[dim] for part in parts)
    return shape


@builder(_concatenated_shape)
def concatenated(parts: Sequence[Mask], dim: int, *, block_size: int, device: Device = None) -> Mask:
    assert isinstance(device, torch.device)
    return finished(joining.concatenated([part._support.to(device) for part in parts], dim), block_size, device)


def _are_ours(tensors: Sequence[Tensor], out: Tensor | None) -> bool:
    ours = out is None and any(isinstance(x, Mask) for x in tensors)
    return ours and all(x.dtype == torch.bool and not isinstance(x, SparseTensor) for x in tensors)


def _from_the_end(dim: int, rank: int) -> int:
    if not -rank <= (dim := operator.index(dim)) < rank:
        raise IndexError(f"dim must lie between {-rank} and {rank - 1}, got {dim}")
    return dim % rank - rank


@implements(torch.cat, torch.concat, torch.concatenate)
def _cat(tensors: Sequence[Tensor], dim: int = 0, *, out: Tensor | None = None) -> Any:
    if not _are_ours(tensors, out):
        return NotImplemented
    shape = tensors[0].shape
    dim = _from_the_end(dim, len(shape))
    others = [n for n in range(-len(shape), 0) if n != dim]
    if any(x.dim() != len(shape) or any(x.shape[n] != shape[n] for n in others) for x in tensors):
        raise ValueError(
            f"masks must agree in every dimension but {dim}, got shapes {[tuple(x.shape) for x in tensors]}; "
            "torch.nn.functional.pad can make them equally long"
        )
    parts = [x if isinstance(x, Mask) else from_dense(x) for x in tensors]
    size = functools.reduce(combined_block_size, (part.block_size for part in parts))
    return concatenated(parts, dim, block_size=size, device=placed(None, *parts))


@implements(torch.stack)
def _stack(tensors: Sequence[Tensor], dim: int = 0, *, out: Tensor | None = None) -> Any:
    if not _are_ours(tensors, out):
        return NotImplemented
    dim = _from_the_end(dim, tensors[0].dim() + 1)
    if dim >= -2:
        raise unsupported("stacking along one of the last two dimensions", "masks")
    if any(x.shape != tensors[0].shape for x in tensors):
        raise ValueError(
            f"masks must have one shape to be stacked, got {[tuple(x.shape) for x in tensors]}; "
            "torch.nn.functional.pad can make them equally long"
        )
    return _cat([x.unsqueeze(dim) for x in tensors], dim)


@builder(lambda shape, *_, **__: shape)
def constant(shape: Sequence[int], value: bool, *, device: Device = None) -> Mask:
    return finished(Support(shape) if value else Support(shape, NOTHING), None, device)


@on_masks(F.pad, INNER_PAD)
def _pad(mask: Mask, pad: Sequence[int], mode: str = "constant", value: float | None = None) -> Mask:
    if mode != "constant":
        raise unsupported(f"padding with mode={mode!r}", "masks")
    return _pad_constant(mask, pad, value or 0)


@on_masks(torch.constant_pad_nd)
def _pad_constant(mask: Mask, pad: Sequence[int], value: float = 0) -> Mask:
    # A tensor with no memory checks the arguments.
    shape = F.pad(torch.empty(mask.shape, dtype=torch.bool, device="meta"), pad).shape
    left, _, top, *_ = *pad, 0, 0, 0
    mask = sliced(mask, [-top, 1, shape[-2]], [-left, 1, shape[-1]], bool(value))
    for dim, before, after in zip(range(-3, -len(shape) - 1, -1), pad[4::2], pad[5::2], strict=False):
        count = max(0, mask.shape[dim] + min(before, 0) + min(after, 0))
        kept = mask.narrow(dim, min(max(-before, 0), mask.shape[dim]), count)
        ahead = min(max(before, 0), shape[dim] - count)
        sizes = ((*kept.shape[:dim], n, *kept.shape[dim + 1 :]) for n in (ahead, shape[dim] - count - ahead))
        first, last = (constant(size, bool(value), device=mask.device) for size in sizes)
        mask = _cat([first, kept, last], dim)
    return mask
