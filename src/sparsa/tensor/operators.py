"""The ATen operators behind copies, aliases and transposes, whose gradients PyTorch derives itself.

Every other operation is handled above autograd, in `functional/`, where its gradient stays sparse.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from sparsa.pattern import Pattern
from sparsa.runtime.dispatch import Handler, dispatch
from sparsa.runtime.torch_private.subclass import COPY_OPERATOR, overridable_calls
from sparsa.tensor import entries
from sparsa.tensor.base import OPERATORS, Contents, SparseTensor, assemble, check_aliases, fixed_pattern_error
from sparsa.tensor.pattern_ops import require_same
from sparsa.tensor.tracing import break_graph

aten = torch.ops.aten


def _operator(*packets: Any) -> Callable[[Handler], Handler]:
    def register(function: Handler) -> Handler:
        OPERATORS.update(dict.fromkeys(packets, function))
        return function

    return register


def _detached(sparse: SparseTensor, transposed: bool) -> SparseTensor:
    # A view of an ordinary tensor shares its version counter, which an inference tensor could not take.
    if torch.is_inference_mode_enabled() != sparse.is_inference():
        with torch.inference_mode(sparse.is_inference()):
            return assemble(sparse._contents, transposed)
    return assemble(sparse._contents, transposed)


def _view(sparse: SparseTensor, transposed: bool) -> SparseTensor:
    view = _detached(sparse, transposed)
    if sparse._aliases:
        view._aliases = sparse._aliases
    return view


@_operator(aten.detach)
def _detach(sparse: SparseTensor) -> SparseTensor:
    return _detached(sparse, sparse._is_transposed)


@_operator(aten.alias)
def _alias(sparse: SparseTensor) -> SparseTensor:
    return _view(sparse, sparse._is_transposed)


@_operator(aten.view, aten.expand)
def _same_shape(sparse: SparseTensor, shape: Sequence[int], **options: Any) -> Any:
    if tuple(shape) == (-1,):  # `Tensor.view` has a handler, so the caller is PyTorch's C++, filling a bucket.
        raise NotImplementedError(
            "a sparse tensor cannot be flattened, as DistributedDataParallel does to parameters and buffers; "
            "hold a weight in sparsa.nn.SparseLinear, or its values() in a plain Parameter"
        )
    return _alias(sparse) if tuple(shape) == sparse.shape else NotImplemented


@_operator(aten.transpose)
def _transpose(sparse: SparseTensor, first: int, second: int) -> Any:
    count = sparse.dim()
    if sorted(dim + count if dim < 0 else dim for dim in (first, second)) != [count - 2, count - 1]:
        return NotImplemented
    return _view(sparse, not sparse._is_transposed)


@_operator(aten.t)
def _transpose_matrix(sparse: SparseTensor) -> SparseTensor:
    if sparse.dim() != 2:
        raise ValueError(f"t() takes a matrix, got shape {tuple(sparse.shape)}; use mT")
    return _view(sparse, not sparse._is_transposed)


def _like(sparse: SparseTensor, values: Tensor) -> SparseTensor:
    pattern = sparse._contents.pattern
    # Values on the meta device keep real indices, so that `to_empty` gives a usable tensor.
    if not values.is_meta and pattern.device != values.device:
        pattern = pattern.to(values.device)
    return assemble(Contents(values, pattern), sparse._is_transposed)


def _for_values(options: dict[str, Any]) -> dict[str, Any]:
    if options.get("layout") not in (None, torch.strided):
        raise ValueError(f"a sparse tensor cannot take the layout {options['layout']}; use to_torch()")
    return {**options, "memory_format": torch.contiguous_format}


@_operator(aten.clone)
def _clone(sparse: SparseTensor, **options: Any) -> SparseTensor:
    check_aliases(sparse)
    return _like(sparse, sparse._contents.values.clone(memory_format=torch.contiguous_format))


@_operator(COPY_OPERATOR)
def _convert(sparse: SparseTensor, **options: Any) -> SparseTensor:
    check_aliases(sparse)
    return _like(sparse, COPY_OPERATOR(sparse._contents.values, **_for_values(options)))


def _filled_by(factory: Callable[..., Tensor]) -> Callable[..., SparseTensor]:
    def build(sparse: SparseTensor, *args: Any, **options: Any) -> SparseTensor:
        filled = _like(sparse, factory(sparse._contents.values, *args, **_for_values(options)))
        if factory is not aten.zeros_like and not filled.is_meta:
            filled._contents.values = entries.fill_absent(filled._contents.values, filled._contents.pattern)
        return filled

    return build


for _factory in (aten.zeros_like, aten.ones_like, aten.full_like, aten.rand_like, aten.randn_like):
    OPERATORS[_factory] = _filled_by(_factory)
OPERATORS[aten.empty_like] = OPERATORS[aten.zeros_like]


@_operator(aten.new_empty_strided)
def _room_for_gradient(sparse: SparseTensor, shape: Sequence[int], strides: Sequence[int], **options: Any) -> Any:
    return OPERATORS[aten.zeros_like](sparse, **options) if tuple(shape) == sparse.shape else NotImplemented


def _dense_factory(factory: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda sparse, *args, **options: factory(sparse._contents.values, *args, **options)


for _factory in (aten.new_empty, aten.new_zeros, aten.new_ones, aten.new_full):
    OPERATORS[_factory] = _dense_factory(_factory)


def _in_storage_order(source: SparseTensor, target: SparseTensor) -> tuple[Tensor, Pattern]:
    values, pattern = source._contents.values, source._contents.pattern
    return (values, pattern) if source._is_transposed == target._is_transposed else entries.transpose(values, pattern)


@_operator(aten.copy_)
def _copy(target: Tensor, source: Tensor, non_blocking: bool = False) -> Any:
    if not isinstance(target, SparseTensor):
        return NotImplemented
    if not isinstance(source, SparseTensor):
        raise TypeError("cannot copy a dense tensor into a sparse one; use s.copy_(s.pattern.sample(d))")
    if source.shape != target.shape:
        raise ValueError(f"cannot copy a sparse tensor of shape {tuple(source.shape)} into {tuple(target.shape)}")
    check_aliases(source)
    contents, (values, pattern) = target._contents, _in_storage_order(source, target)
    if entries.is_same(contents.pattern, pattern):
        contents.values.copy_(values, non_blocking)
        increment_version(contents.values)
        return target
    if contents.is_input:
        # A compiled graph cannot change the size of its inputs, so the patterns must turn out equal.
        contents.values.copy_(require_same(values, pattern, contents.pattern, "copy_ in a compiled graph"))
        return target
    if pattern.block_size != contents.pattern.block_size:
        reblocked = pattern.reblock(contents.pattern.block_size)
        values, pattern = entries.resample(values, pattern, reblocked), reblocked
    if contents.is_borrowed:
        if pattern != contents.pattern:
            raise fixed_pattern_error(contents.pattern, pattern)
        increment_version(contents.values.copy_(values, non_blocking))
        return target
    if values.dim() != contents.values.dim():
        # Dynamo would later look for the old values' sizes in the new ones.
        break_graph("a write that gives each matrix its own pattern, or all one pattern,")
    with torch.inference_mode(contents.values.is_inference()):
        values = values.to(target.device, target.dtype, copy=True, memory_format=torch.contiguous_format)
    contents.values, contents.pattern = values, pattern if values.is_meta else pattern.to(values.device)
    return target


@_operator(aten.add)
def _sum_gradients(first: Tensor, second: Any, **options: Any) -> Any:
    if not (isinstance(first, SparseTensor) and isinstance(second, SparseTensor)):
        return NotImplemented
    if _lie_alike(first, second):
        return _like(first, torch.add(first._contents.values, second._contents.values, **options))
    with overridable_calls(), torch.no_grad():
        return dispatch(torch.add, (first, second), options)


@_operator(aten.add_)
def _accumulate_gradient(first: Tensor, second: Any, **options: Any) -> Any:
    if not (isinstance(first, SparseTensor) and isinstance(second, SparseTensor)):
        return NotImplemented
    if not _lie_alike(first, second):
        return _copy(first, _sum_gradients(first, second, **options))
    increment_version(first._contents.values.add_(second._contents.values, **options))
    return first


def _lie_alike(first: SparseTensor, second: SparseTensor) -> bool:
    same_order = first._is_transposed == second._is_transposed
    return same_order and entries.is_same(first._contents.pattern, second._contents.pattern)


@_operator(aten.is_same_size)
def _is_same_size(first: Tensor, second: Tensor) -> bool:
    return first.shape == second.shape
