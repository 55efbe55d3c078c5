"""Shape operations that may cut through the matrices: slices, repeats, concatenation and heads.

Each works on the largest blocks that it moves whole, and returns to its operand's block size.
"""

import functools
import math
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from sparsa.functional.dimensions import check_in_range, checked_dimension
from sparsa.functional.leading import WHOLE, rearrange, spelled_out
from sparsa.functional.lookups import paired
from sparsa.pattern import Pattern, relocation
from sparsa.pattern.relocation import Relocation
from sparsa.pattern.validate import INDEX_LIMIT
from sparsa.runtime.dispatch import implements, unsupported
from sparsa.runtime.torch_private.interception import constant, outside_transforms
from sparsa.tensor import SparseTensor, entries, traced, unwrap, wrap
from sparsa.tensor.interop import as_ours
from sparsa.tensor.pattern_ops import require_same
from sparsa.tensor.tracing import in_settled_graph, require_indices, specialized

__all__ = ["merge_heads", "split_heads"]


def moved(values: Tensor, plan: Relocation, block_size: int) -> SparseTensor:
    pattern = plan.pattern
    values = entries.fill_absent(values.index_select(entries.block_dimension(pattern), plan.sources), pattern)
    target = pattern.reblock(block_size)
    return wrap(entries.resample(values, pattern, target), target)


def _relocated(
    values: Tensor, pattern: Pattern, grain: int, key: Hashable, plan: Callable[[Pattern], Relocation]
) -> SparseTensor:
    fine = pattern.reblock(grain)
    return moved(entries.resample(values, pattern, fine), fine._cached(key, lambda: plan(fine)), pattern.block_size)


def _take_runs(sparse: SparseTensor, dim: int, starts: Tensor, lengths: Tensor) -> SparseTensor:
    """Runs of rows or columns, laid end to end."""
    require_indices(sparse, "cutting or repeating rows and columns")
    values, pattern = unwrap(sparse, clean_gradient=True)
    with outside_transforms():
        starts, lengths = constant(starts), constant(lengths)
        key = (dim, starts.numpy().tobytes(), lengths.numpy().tobytes())
    grain = pattern._cached(("grain", key), lambda: relocation.grain_of_runs(pattern.block_size, starts, lengths))
    return _relocated(values, pattern, grain, key, lambda fine: relocation.take_runs(fine, dim, starts, lengths))


def _take_lines(sparse: SparseTensor, dim: int, lines: Tensor) -> SparseTensor:
    require_indices(sparse, "selecting rows and columns")
    extent, pattern = sparse.shape[dim], sparse.pattern
    if lines.dtype == torch.bool and lines.shape == (extent,):
        lines = lines.nonzero()[:, 0]
    if lines.dim() != 1 or lines.dtype not in (torch.int32, torch.int64):
        raise unsupported(f"an index of shape {tuple(lines.shape)} and {lines.dtype} for {extent} rows or columns")
    # Lines on a GPU are not read back to be a key, and their range is checked there.
    is_direct = not lines.is_cpu and relocation.can_take_lines(pattern, dim, lines)
    if is_direct and (found := relocation.take_lines(pattern, dim, lines)):
        return moved(unwrap(sparse, clean_gradient=True)[0], found, 1)
    lines = lines.cpu()
    check_in_range(lines, dim, extent)
    if relocation.can_take_lines(pattern, dim, beside := lines.to(pattern.device, non_blocking=not lines.is_pinned())):
        key = ("lines", dim, lines.dtype, lines.numpy().tobytes())
        kept: Any = pattern._cached(key, relocation.take_lines, pattern, dim, beside)
        return moved(unwrap(sparse, clean_gradient=True)[0], kept, 1)
    lines = lines.long() % max(1, extent)
    firsts = (lines.diff(prepend=lines[:1]) != 1).nonzero()[:, 0]
    return _take_runs(sparse, dim, lines[firsts], firsts.diff(append=torch.tensor([len(lines)], device="cpu")))


def _take(sparse: SparseTensor, dim: int, item: Any) -> SparseTensor:
    if item is WHOLE:
        return sparse
    require_indices(sparse, "slicing rows and columns")
    if isinstance(item, slice):
        if item.step is not None and item.step < 1:
            raise ValueError(f"the step of a slice must be positive, got {item.step}")
        lines = range(sparse.shape[dim])[item]
        if len(lines) == sparse.shape[dim]:
            return sparse
        if lines.step == 1:
            return _take_runs(sparse, dim, *torch.tensor([[lines.start], [len(lines)]], device="cpu"))
        item = torch.arange(len(lines), device="cpu") * lines.step + lines.start
    return _take_lines(sparse, dim, torch.atleast_1d(torch.as_tensor(item)))


def _are_paired(*items: Any) -> bool:
    return all(isinstance(x, Tensor) or type(x) is int for x in items) and any(isinstance(x, Tensor) for x in items)


def _unsupported_index(kind: str) -> NotImplementedError:
    return unsupported(f"an index {kind}", nearest="s[..., rows, columns]")


@implements(Tensor.__getitem__)
def _getitem(sparse: Tensor, index: Any) -> Any:
    """A single row or column is no matrix, and so comes back dense."""
    if not isinstance(sparse, SparseTensor) or (items := spelled_out(index, sparse.dim())) is None:
        return NotImplemented
    if len(items) >= 2 and all(x is WHOLE for x in items[:-2]) and _are_paired(*items[-2:]):
        return paired(sparse, *items[-2:])
    if len(items) < 2 or any(isinstance(x, Tensor) and x.dim() > 1 for x in items[-2:]):
        raise _unsupported_index("of several dimensions for rows or columns")
    lists = [x for x in items if isinstance(x, Tensor) and x.dim()]
    if any(x is None or isinstance(x, bool) for x in items[-2:]):
        raise unsupported("a new dimension among the last two")
    cut = [x for x in items[-2:] if not isinstance(x, slice)]
    if lists and cut and (len(lists) > 1 or any(x is not lists[0] for x in cut)):
        raise _unsupported_index("with several lists or numbers, one of them for rows or columns")
    result: Any = sparse[(*items[:-2], WHOLE, WHOLE)] if any(x is not WHOLE for x in items[:-2]) else sparse
    result = _take(_take(result, -2, items[-2]), -1, items[-1])
    single = [dim for dim in (-2, -1) if not isinstance(items[dim], slice) and torch.as_tensor(items[dim]).dim() == 0]
    return result.to_dense().squeeze(single) if single else result


def _along(sparse: Tensor, dim: int, item: Any) -> Tensor:
    return sparse[(..., item, *[WHOLE] * (-1 - checked_dimension(dim, sparse.dim())))]


@implements(torch.select, Tensor.select, torch.index_select, Tensor.index_select)
def _select(input: Tensor, dim: int, index: Any) -> Any:
    if not isinstance(input, SparseTensor):
        return NotImplemented
    return _along(input, dim, index.reshape(-1) if isinstance(index, Tensor) else index)


@implements(torch.narrow, Tensor.narrow)
def _narrow(input: Tensor, dim: int, start: int, length: int) -> Any:
    extent = input.shape[checked_dimension(dim, input.dim())]
    first = start + extent if start < 0 else start
    if not 0 <= first <= first + length <= extent:
        raise ValueError(f"cannot take {length} from {start} on of dimension {dim}, whose size is {extent}")
    return _along(input, dim, slice(first, first + length)) if isinstance(input, SparseTensor) else NotImplemented


def _register_split(function: Callable[..., Any]) -> None:
    @implements(function)
    def handler(input: Tensor, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(input, SparseTensor):
            return NotImplemented
        dim = checked_dimension(args[1] if len(args) > 1 else kwargs.get("dim", 0), input.dim())
        stand_in = torch.empty(input.shape, dtype=torch.bool, device="meta")
        pieces = function(stand_in, *args, **kwargs)
        starts = [piece.storage_offset() // stand_in.stride(dim) for piece in pieces]
        return tuple(input.narrow(dim, start, piece.shape[dim]) for start, piece in zip(starts, pieces, strict=True))


for _name in ("split", "split_with_sizes", "chunk", "tensor_split"):
    _register_split(getattr(torch, _name))
    _register_split(getattr(Tensor, _name))


@implements(Tensor.repeat)
def _repeat(input: Tensor, *args: Any, repeats: Any = None) -> Any:
    if not isinstance(input, SparseTensor):
        return NotImplemented
    given = repeats if repeats is not None else args[0] if len(args) == 1 and isinstance(args[0], Sequence) else args
    counts = [operator.index(count) for count in given]
    if len(counts) < input.dim() or min(counts) < 0:
        raise ValueError(f"repeat needs {input.dim()} or more counts, none negative, got {tuple(counts)}")
    result = input
    for dim in (-2, -1):
        if counts[dim] * input.shape[dim] > INDEX_LIMIT:
            raise ValueError(f"{counts[dim]} repeats of {input.shape[dim]} pass the limit of {INDEX_LIMIT}")
    if counts[-2:] != [1, 1]:
        require_indices(input, "repeating rows and columns")
        values, pattern = unwrap(input, clean_gradient=True)
        grain = math.gcd(pattern.block_size, *(input.shape[dim] for dim in (-2, -1) if counts[dim] > 1))
        key = ("repeat", *counts[-2:])
        result = _relocated(values, pattern, grain, key, lambda fine: relocation.tile(fine, *counts[-2:]))
    if counts[:-2] != [1] * (input.dim() - 2):
        result = rearrange(result, lambda grid: grid.repeat(counts[:-2]))
    return result.clone() if math.prod(counts) == 1 else result


@implements(torch.repeat_interleave, Tensor.repeat_interleave)
def _repeat_interleave(input: Tensor, repeats: Any, dim: int | None = None, *, output_size: int | None = None) -> Any:
    if not isinstance(input, SparseTensor):
        return NotImplemented
    if dim is None:
        raise unsupported("repeat_interleave without dim, which flattens,")
    dim = checked_dimension(dim, input.dim())
    if isinstance(repeats, Tensor):
        require_indices(input, "repeating by a tensor of counts")
        repeats = repeats.cpu()
    repeats = specialized(repeats)
    if dim < -2:
        return rearrange(input, lambda grid: grid.repeat_interleave(repeats, dim + 2), copy=True)
    return _take_lines(input, dim, torch.arange(input.shape[dim], device="cpu").repeat_interleave(repeats))


@implements(torch.cat, torch.concat, torch.concatenate)
def _cat(tensors: Sequence[Tensor], dim: int = 0, *, out: Tensor | None = None) -> Any:
    if out is not None or not any(isinstance(x, SparseTensor) for x in tensors):
        return NotImplemented
    tensors = [as_ours(x) for x in tensors]
    if not all(isinstance(x, SparseTensor) for x in tensors):
        raise unsupported("concatenating sparse and dense tensors")
    dim = checked_dimension(dim, tensors[0].dim())
    forms = [(x.dim(), x.device, *x.shape[:dim], *x.shape[x.dim() + dim + 1 :]) for x in tensors]
    if any(form != forms[0] for form in forms):  # A set would refuse symbolic sizes.
        found = ", ".join(f"{tuple(x.shape)} on {x.device}" for x in tensors)
        raise ValueError(f"tensors must agree in device and in every dimension but {dim}, got {found}")
    parts = [unwrap(x, clean_gradient=True) for x in tensors]  # type: ignore[arg-type]
    first = parts[0][1]
    # A back end does not know that two inputs share a pattern, as Dynamo does, so its graph checks.
    if dim < -len(first.shape) and (in_settled_graph() or all(entries.is_same(first, own) for _, own in parts)):
        shared = [require_same(*part, first, "cat in one graph") for part in parts]
        return wrap(torch.cat(shared, tensors[0].dim() + dim), first)

    require_indices(tensors[0], "concatenating patterns")
    lead_count = max(-dim, *(len(pattern.shape) for _, pattern in parts)) - 2
    parts = [entries.broadcast(*part, x.shape[:-2], lead_count) for part, x in zip(parts, tensors, strict=True)]
    size = min(pattern.block_size for _, pattern in parts)
    grain = math.gcd(size, *(x.shape[dim] for x in tensors[:-1] if dim >= -2))
    fine = [pattern.reblock(grain) for _, pattern in parts]
    plan = fine[0]._cached_with(tuple(fine[1:]), ("cat", dim), lambda: relocation.concatenate(fine, dim))
    values = [entries.resample(*part, pattern) for part, pattern in zip(parts, fine, strict=True)]
    return moved(torch.cat(values, entries.block_dimension(fine[0])), plan, size)


implements(torch.vstack)(functools.partial(_cat, dim=0))
implements(torch.hstack)(functools.partial(_cat, dim=1))


@implements(torch.stack)
def _stack(tensors: Sequence[Tensor], dim: int = 0, *, out: Tensor | None = None) -> Any:
    if out is not None or not any(isinstance(x, SparseTensor) for x in tensors):
        return NotImplemented
    dim = checked_dimension(dim, tensors[0].dim() + 1)
    if dim >= -2:
        raise unsupported("stacking along one of the last two dimensions")
    return _cat([as_ours(x).unsqueeze(dim) for x in tensors], dim)


@traced
def split_heads(x: Tensor, heads: int) -> Tensor:
    """`(..., M, heads * d)` as `(..., heads, M, d)`, for a sparse or a dense tensor."""
    if not isinstance(x, Tensor) or not isinstance(heads, int | torch.SymInt):
        raise TypeError(f"split_heads takes a tensor and an integer, got {type(x).__name__} and {heads!r}")
    if x.dim() < 2 or heads < 1 or x.shape[-1] % heads:
        raise ValueError(f"cannot split the columns of shape {tuple(x.shape)} among {heads} heads")
    if not isinstance(x, SparseTensor):
        return x.unflatten(-1, (heads, x.shape[-1] // heads)).transpose(-3, -2)
    require_indices(x, "split_heads")
    values, pattern = unwrap(x, clean_gradient=True)
    grain = math.gcd(pattern.block_size, x.shape[-1] // heads * (heads > 1))
    return _relocated(values, pattern, grain, ("split heads", heads), lambda fine: relocation.split_heads(fine, heads))


@traced
def merge_heads(x: Tensor) -> Tensor:
    """`(..., heads, M, d)` as `(..., M, heads * d)`, for a sparse or a dense tensor."""
    if not isinstance(x, Tensor):
        raise TypeError(f"merge_heads takes a tensor, got {type(x).__name__}")
    if x.dim() < 3:
        raise ValueError(f"merge_heads needs a shape (..., heads, M, d), got {tuple(x.shape)}")
    if not isinstance(x, SparseTensor):
        return x.transpose(-3, -2).flatten(-2)
    require_indices(x, "merge_heads")
    values, pattern = entries.broadcast(*unwrap(x, clean_gradient=True), x.shape[:-2], 1)
    grain = math.gcd(pattern.block_size, x.shape[-1] * (x.shape[-3] > 1))
    return _relocated(values, pattern, grain, "merge heads", relocation.merge_heads)
