"""`gather`, `scatter` and `scatter_add` with a sparse index, whose stored entries alone take part."""

from typing import Any

import torch
from torch import Tensor

from sparsa.functional.dimensions import checked_dimension
from sparsa.kernels.common.dtypes import wide_dtype
from sparsa.kernels.indexed import op
from sparsa.kernels.indexed.problem import Lookup
from sparsa.kernels.indexed.reference import named_entries
from sparsa.pattern import Pattern
from sparsa.runtime.backend import forced_backend
from sparsa.runtime.dispatch import implements, unsupported
from sparsa.runtime.torch_private.subclass import plain_calls
from sparsa.tensor import SparseTensor, entries, unwrap, wrap
from sparsa.tensor.base import values_on
from sparsa.tensor.checks import check_dense
from sparsa.tensor.tracing import require_indices, untraced

__all__: list[str] = []


def unshared(sparse: SparseTensor) -> tuple[Tensor, Pattern]:
    """Blocks ``(nnz, b, b)`` on a pattern that spans every leading dimension."""
    values, pattern = unwrap(sparse, clean_gradient=True)
    if entries.batch_shape(values, pattern):
        values, pattern = entries.broadcast(values, pattern, sparse.shape[:-2], sparse.dim() - 2)
    return entries.to_blocks(values, pattern), pattern


def _checked_index(name: str, input: Tensor, dim: Any, index: Tensor) -> tuple[Tensor, Pattern, int]:
    """The index's blocks and pattern, and `dim` counted from the end."""
    if not isinstance(index, SparseTensor):
        raise unsupported(f"{name} with a dense index")
    require_indices(index, name)
    with plain_calls():
        dim = _checked_fit(name, input, dim, index, index.shape)
    blocks, pattern = unshared(index)
    return blocks.contiguous(), pattern, dim


def _checked_fit(name: str, input: Tensor | Pattern, dim: Any, index: Tensor, own_shape: torch.Size) -> int:
    shape, device, own_device, dtype = input.shape, input.device, index.device, index.dtype
    count = len(shape)
    dim = checked_dimension(dim, count)
    if dtype not in (torch.int32, torch.int64):
        raise TypeError(f"the index of {name} must be int32 or int64, got {dtype}")
    fits = own_shape == shape or (
        len(own_shape) == count and all(own_shape[at] <= shape[at] or at == dim for at in range(-count, 0))
    )
    if not fits or own_device != device:
        raise ValueError(
            f"an index of shape {tuple(own_shape)} on {own_device} does not fit a tensor of shape "
            f"{tuple(shape)} on {device} for {name} along dimension {dim}"
        )
    return dim


def _wrap_blocks(blocks: Tensor, pattern: Pattern) -> SparseTensor:
    return wrap(entries.from_blocks(blocks, pattern), pattern)


def _matrices(name: str, dense: Tensor) -> Tensor:
    check_dense(f"the input of {name}", dense)
    return dense.reshape(dense.shape[:-2].numel(), *dense.shape[-2:])


def _stored_names(blocks: Tensor, pattern: Pattern, dim: int, shape: torch.Size) -> tuple[Tensor, tuple[Tensor, ...]]:
    """The flat numbers of the index's stored elements, and the leading entry, row and column that each names."""
    op.check_range(blocks, shape[dim], dim)
    present = pattern._present()
    stored = (
        torch.arange(blocks.numel(), device=blocks.device) if present is None else present.flatten().nonzero()[:, 0]
    )
    return stored, tuple(x.flatten()[stored] for x in named_entries(blocks, pattern, dim, shape))


def _written_pattern(blocks: Tensor, pattern: Pattern, dim: int, shape: torch.Size, block_size: int) -> Pattern:
    """The entries that an index names."""
    lead, rows, columns = _stored_names(blocks, pattern, dim, shape)[1]
    keys = ((lead * shape[-2] + rows) * shape[-1] + columns).unique()
    return Pattern._from_blocks(keys // max(1, shape[-1]), keys % max(1, shape[-1]), shape, 1).reblock(block_size)


@implements(torch.gather, Tensor.gather)
def _gather(input: Tensor, dim: Any, index: Tensor, *, sparse_grad: bool = False, out: Tensor | None = None) -> Any:
    if out is not None or not (isinstance(input, SparseTensor) or isinstance(index, SparseTensor)):
        return NotImplemented
    blocks, pattern, dim = _checked_index("gather", input, dim, index)
    if isinstance(input, SparseTensor):
        table, own = unshared(input)
        with op.Checked(Lookup(blocks, pattern, dim, own), forced_backend()) as lookup:
            return _wrap_blocks(lookup.pick(table), pattern)
    stored, names = _stored_names(blocks, pattern, dim, input.shape)
    picked = entries.widened(_matrices("gather", input))[names].to(input.dtype)
    return _wrap_blocks(picked.new_zeros(blocks.numel()).index_put((stored,), picked).view(blocks.shape), pattern)


def _source_blocks(name: str, src: Any, input: Tensor, index_pattern: Pattern) -> Tensor:
    """What each element of the index writes."""
    shape, size = index_pattern.shape, index_pattern.block_size
    if not isinstance(src, Tensor):
        return torch.full((index_pattern.nnz, size, size), src, dtype=input.dtype, device=input.device)
    if not isinstance(src, SparseTensor):
        check_dense(f"the source of {name}", src)
    with plain_calls():
        if src.dtype != input.dtype:
            raise TypeError(f"the source of {name} must have the target's dtype, {input.dtype}, got {src.dtype}")
        if len(given := src.shape) != len(shape) or any(map(int.__lt__, given, shape)) or src.device != input.device:
            raise ValueError(
                f"the source of {name} must be on {input.device} and at least as large as the index, {tuple(shape)}; "
                f"got {tuple(given)} on {src.device}"
            )
    if given != shape:
        src = src[tuple(map(slice, shape))]
    return entries.to_blocks(values_on(src, index_pattern), index_pattern)


def _overwrite(table: Tensor, positions: Tensor, written: Tensor) -> Tensor:
    """`table` with `written` at those of `positions` that are not -1."""
    kept = (positions.flatten() >= 0).nonzero()[:, 0]
    return table.flatten().index_put((positions.flatten()[kept],), written.flatten()[kept]).view(table.shape)


def _scatter(name: str, input: Tensor, dim: Any, index: Tensor, src: Any, adds: bool) -> Tensor:
    blocks, pattern, dim = _checked_index(name, input, dim, index)
    written, backend = _source_blocks(name, src, input, pattern), forced_backend()
    if not isinstance(input, SparseTensor):
        stored, names = _stored_names(blocks, pattern, dim, input.shape)
        dtype = wide_dtype(input.dtype) if adds else input.dtype
        result = _matrices(name, input).to(dtype).index_put(names, written.flatten()[stored].to(dtype), accumulate=adds)
        return result.to(input.dtype).view(input.shape)

    def write(table: Tensor, target: Pattern) -> tuple[Tensor, bool]:
        with op.Checked(Lookup(blocks, pattern, dim, target), backend) as lookup:
            result = table + lookup.add(written) if adds else _overwrite(table, lookup.locate(), written)
        return result, lookup.missed

    table, own = unshared(input)
    if not len(own._bitmaps):  # Writes often stay within whole blocks, and then need no sorting.
        result, missed = write(table, own)
        if not missed:
            return _wrap_blocks(result, own)
    grown = own | _written_pattern(blocks, pattern, dim, input.shape, own.block_size)
    table = entries.to_blocks(entries.resample(entries.from_blocks(table, own), own, grown), grown)
    return _wrap_blocks(write(table, grown)[0], grown)


@untraced
def scatter_within(target: Pattern, dim: int, index: Tensor, src: Tensor, pattern: Pattern, adds: bool) -> Tensor:
    """Scatters into zeros on a pattern of whole blocks, and drops what falls outside it.

    `index` and `src` are plain blocks `(nnz, b, b)` on `pattern`, and so is the result on `target`.
    """
    dim = _checked_fit("scatter", target, dim, index, pattern.shape)
    if src.device != index.device:
        raise ValueError(f"the source of scatter must be on {index.device}, got {src.device}")
    with op.Checked(Lookup(index.contiguous(), pattern, dim, target), forced_backend()) as lookup:
        if adds:
            return lookup.add(src)
        return _overwrite(src.new_zeros(target.nnz, target.block_size, target.block_size), lookup.locate(), src)


def _register(name: str, adds: bool) -> None:
    def handler(input: Tensor, dim: Any, index: Tensor, src: Any = None, *, value: Any = None, **others: Any) -> Any:
        if any(x is not None for x in others.values()) or not any(
            isinstance(x, SparseTensor) for x in (input, index, src)
        ):
            return NotImplemented
        return _scatter(name, input, dim, index, value if src is None else src, adds)

    def in_place(input: Tensor, *args: Any, **kwargs: Any) -> Any:
        result = handler(input, *args, **kwargs)
        return result if result is NotImplemented else input.copy_(result)

    implements(getattr(torch, name), getattr(Tensor, name))(handler)
    implements(getattr(Tensor, f"{name}_"))(in_place)


_register("scatter", adds=False)
_register("scatter_add", adds=True)
