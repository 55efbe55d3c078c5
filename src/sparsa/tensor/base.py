"""`SparseTensor`, and the differentiable steps between it and its plain values.

Autograd tracks the wrapper. The values inside never require gradients, unless `torch.func` tracks them instead.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from sparsa.pattern import Pattern
from sparsa.pattern.algebra import count_entries
from sparsa.runtime.dispatch import HANDLERS, dispatch, unsupported
from sparsa.runtime.torch_private.interception import (
    forward_mode_is_active,
    is_wrapped,
    outside_transforms,
    transforms_are_active,
)
from sparsa.runtime.torch_private.subclass import eager_after_breaks, fake_mode_of, make_wrapper, plain_calls, view_base
from sparsa.tensor import entries, foreign, printing, saving
from sparsa.tensor.tracing import (
    dispatch_in_graph,
    is_handled,
    note_use,
    require_indices,
    specialized,
    traced,
    untraced,
)

if TYPE_CHECKING:
    from scipy.sparse import csr_array

OPERATORS: dict[Any, Callable[..., Any]] = {}
"""The few ATen operators that autograd and `nn.Module` call on a sparse tensor, by overload packet."""

UNDER_TRANSFORMS: dict[Any, Callable[..., Any]] = {}
"""What stands in for them under `torch.func`, by PyTorch function."""

BACKWARD_PASSES = (Tensor.backward, torch.autograd.backward, torch.autograd.grad)
_INDEX_NAMES = ("_row_offsets", "_column_indices", "_bitmap_ids", "_bitmaps")


class Contents:
    """What a tensor shares with its aliases, so that all of them see a `copy_` that brings another pattern."""

    __slots__ = ("is_borrowed", "is_input", "is_transformed", "pattern", "values")

    def __init__(self, values: Tensor, pattern: Pattern, is_borrowed: bool = False) -> None:
        self.values, self.pattern = values, pattern
        self.is_borrowed = is_borrowed  # The values are a layer's, so a write must not move them.
        self.is_input = False  # They stand for those of a graph's input, while it is traced.
        self.is_transformed = False  # They are a `torch.func` transform's, and carry their own history.


class _Alias(NamedTuple):
    """A plain tensor in the user's hands that shares the memory of `values`, and its `grad_fn` when that began."""

    values: Tensor
    base: Tensor
    grad_fn: Any


class _NoOperator(NotImplementedError):
    """Raised below autograd, where the name of the function that the user called is unknown."""


_BOUNDARY = (
    "a sparse tensor cannot be an argument or a result of a torch.func transform; "
    "pass its values() and build it inside, or close over it, and return values() or to_dense()"
)


def boundary_error() -> NotImplementedError:
    return NotImplementedError(_BOUNDARY)


def _holds_transformed(x: Any) -> bool:
    if isinstance(x, tuple):
        return any(map(_holds_transformed, x))
    return isinstance(x, SparseTensor) and x._contents.is_transformed


def _unflattened(values: Tensor, pattern: Pattern) -> Contents:
    contents = Contents(values, pattern)
    contents.is_input = not pattern._has_data and not values.is_meta
    return contents


def _inner_tensor(position: int) -> Any:
    """One of the plain tensors, as the attribute that PyTorch's compiler reads and replaces."""

    @eager_after_breaks
    def read(self: SparseTensor) -> Tensor:
        return self._contents.pattern._tensors[position - 1] if position else self._contents.values

    def replace(self: SparseTensor, tensor: Tensor) -> None:
        pattern = self._contents.pattern
        tensors = [self._contents.values, *pattern._tensors]
        tensors[position] = tensor
        if position:
            pattern = Pattern._from_tensors(tensors[1:], pattern.shape, pattern.block_size)
        self._contents = _unflattened(tensors[0], pattern)

    return property(read, replace)


class SparseTensor(Tensor):
    """Values on a `Pattern`: the base class of `BlockSparseTensor` and `SparseCSRTensor`.

    The shape is `(*batch, *pattern.shape)`. Batch dimensions share the pattern; its own leading dimensions do not.
    """

    _contents: Contents
    _is_transposed: bool  # A transpose is a view: it shares its contents and swaps their last two dimensions.
    _aliases: tuple[_Alias, ...] = ()
    _exposed: _Alias | None = None  # The one among them that `values()` gives views of.
    _parameter: nn.Parameter | None = None  # For a layer's `weight`, which is built anew at each access.

    _block_class: ClassVar[type[SparseTensor]]
    _csr_class: ClassVar[type[SparseTensor]]

    _stored_values = _inner_tensor(0)
    _row_offsets, _column_indices, _bitmap_ids, _bitmaps = map(_inner_tensor, range(1, 5))

    def __new__(cls, *args: Any, **kwargs: Any) -> SparseTensor:
        """Only unpickling calls the base class, with a saved tensor's fields."""
        if len(args) != 1 or kwargs or not isinstance(args[0], dict):
            raise TypeError("SparseTensor is a base class; build a BlockSparseTensor or a SparseCSRTensor")
        return saving.restore(args[0], wrap)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    if TYPE_CHECKING:

        def detach(self) -> SparseTensor: ...

    @property
    @eager_after_breaks
    def pattern(self) -> Pattern:
        """Which entries are stored."""
        if torch.compiler.is_dynamo_compiling():
            values, *indices = _plain_tensors(self)
            size = values.shape[-1]
            return Pattern._wrap(indices, self.shape[values.dim() - 3 :], size)
        pattern = self._contents.pattern
        if not self._is_transposed:
            return pattern
        with fake_mode_of(pattern.row_offsets):  # Dynamo reads the attributes of its tensors outside that mode.
            return pattern.mT

    @eager_after_breaks
    def values(self) -> Tensor:
        """`(*batch, nnz, b, b)`, or `(*batch, nnz)` for CSR, with 0 at absent entries. Differentiable."""
        return _values(self)

    @eager_after_breaks
    def to_dense(self, dtype: torch.dtype | None = None, *, fill_value: entries.Number = 0) -> Tensor:  # type: ignore[override]
        """A dense copy, with `fill_value` at absent entries. Differentiable."""
        return _to_dense(self, dtype, fill_value)

    @eager_after_breaks
    def with_pattern(self, pattern: Pattern) -> SparseTensor:
        """This tensor on another pattern: entries outside it are dropped, and new ones are 0. Differentiable."""
        return _with_pattern(self, pattern)

    @eager_after_breaks
    def with_values(self, values: Tensor) -> SparseTensor:
        """Other values on this pattern, shaped like `values()` but for their batch dimensions. Differentiable."""
        return SparseTensor._block_class(values, self.pattern)

    @property
    @untraced
    def nnz(self) -> int:
        """The number of stored entries. `pattern.nnz` counts blocks, once for the whole batch."""
        pattern = self._contents.pattern
        return pattern._cached(count_entries, count_entries, pattern) * self.shape[: -len(pattern.shape)].numel()

    @untraced
    def indices(self) -> Tensor:
        """The stored entries' coordinates, `(dimensions, nnz)`, in row-major order."""
        return self.detach().to_torch(torch.sparse_coo).indices()

    @untraced
    def crow_indices(self) -> Tensor:
        """The offsets of a matrix's rows among its stored entries."""
        return self.detach().to_torch().crow_indices()

    @untraced
    def col_indices(self) -> Tensor:
        """The columns of a matrix's stored entries."""
        return self.detach().to_torch().col_indices()

    @eager_after_breaks
    def reblock(self, block_size: int) -> SparseTensor:
        """The same entries in blocks of another size; 1 gives a `SparseCSRTensor`. Differentiable."""
        return self.with_pattern(self.pattern.reblock(specialized(block_size)))

    @eager_after_breaks
    def to_torch(self, layout: torch.layout | None = None) -> Tensor:
        """A `torch.sparse` tensor of the stored entries: CSR for a matrix and COO otherwise, unless `layout` says."""
        require_indices(self, "to_torch")
        return foreign.to_torch(*unwrap(self, clean_gradient=layout == torch.sparse_bsr), self.shape, layout)

    @eager_after_breaks
    def to_scipy(self) -> csr_array:
        """A copy of a matrix as a `scipy.sparse.csr_array`."""
        require_indices(self, "to_scipy")
        return foreign.to_scipy(*unwrap(self.detach()), self.shape)

    # PyTorch's own operators turn every TypeError into Python's "unsupported operand", and lose its message.
    @eager_after_breaks
    def __matmul__(self, other: Any) -> Tensor:
        return torch.matmul(self, other)

    @eager_after_breaks
    def __rmatmul__(self, other: Any) -> Tensor:
        return torch.matmul(other, self)

    @eager_after_breaks
    def __repr__(self) -> str:  # type: ignore[override]
        return printing.describe(self)

    def __format__(self, spec: str) -> str:
        return format(repr(self), spec)

    @eager_after_breaks
    def __reduce_ex__(self, protocol: Any) -> Any:
        return SparseTensor, (saving.fields_of(self, *unwrap(self.detach())),)

    @eager_after_breaks
    def __deepcopy__(self, memo: dict[int, Any]) -> SparseTensor:
        return saving.deep_copy(self, memo)

    @classmethod
    @eager_after_breaks
    def __torch_function__(
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling():
            if is_handled(func):
                return dispatch_in_graph(func, args, kwargs)
            with plain_calls():
                return func(*args, **kwargs)
        if func in HANDLERS:
            note_use()
            result = dispatch(func, args, kwargs)
            if result is not NotImplemented:
                return result
        if func in UNDER_TRANSFORMS and args and (transforms_are_active() or _holds_transformed(args[0])):
            result = UNDER_TRANSFORMS[func](*args, **kwargs)
            if result is not NotImplemented:
                return result
        try:
            with plain_calls():
                return func(*args, **kwargs)
        except _NoOperator as error:
            if func in BACKWARD_PASSES:
                raise
            raise unsupported(func.__self__ if func.__name__ == "__get__" else func) from error

    @classmethod
    @eager_after_breaks
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        note_use()
        if _holds_transformed(args):
            raise _NoOperator(_BOUNDARY)
        operator = OPERATORS.get(func.overloadpacket)
        # Under inference mode, composite operators arrive whole.
        result = func.decompose(*args, **kwargs) if operator is None else operator(*args, **kwargs)
        if result is NotImplemented:
            # A transform's wrapper around an argument skips `__torch_function__`, which would reword this.
            raise _NoOperator(f"{unsupported(func.overloadpacket)}. Note that {_BOUNDARY}")
        return result

    def __tensor_flatten__(self) -> tuple[list[str], tuple[int, int, bool]]:
        pattern = self._contents.pattern
        return ["_stored_values", *_INDEX_NAMES], (len(pattern.shape), pattern.block_size, self._is_transposed)

    @staticmethod
    def __tensor_unflatten__(
        tensors: Mapping[str, Tensor], context: tuple[int, int, bool], shape: Sequence[int], strides: Sequence[int]
    ) -> SparseTensor:
        dimensions, block_size, transposed = context
        stored_shape = (*shape[:-2], shape[-1], shape[-2]) if transposed else tuple(shape)
        pattern = Pattern._from_tensors(
            [tensors[name] for name in _INDEX_NAMES], stored_shape[-dimensions:], block_size
        )
        return assemble(_unflattened(tensors["_stored_values"], pattern), transposed, shape)

    def __coerce_same_metadata_as_tangent__(self, context: Any, kind: type | None = None) -> SparseTensor | None:
        if context is None or context[:2] != self.__tensor_flatten__()[1][:2]:
            return None
        return assemble(Contents(*entries.transpose(self._contents.values, self._contents.pattern)), context[2])

    def _stable_hash_for_caching(self) -> str:
        names, context = self.__tensor_flatten__()
        inner = [(tensor.shape, tensor.stride()) for tensor in (getattr(self, name) for name in names)]
        return repr((context, self.shape, self.dtype, self.device, self.requires_grad, inner))


def assemble(contents: Contents, transposed: bool = False, shape: Sequence[int] | None = None) -> SparseTensor:
    """A wrapper around the contents, outside autograd."""
    values, pattern = contents.values, contents.pattern
    is_csr = pattern.block_size == 1
    if shape is None:
        shape = values.shape[: -1 if is_csr else -3] + pattern.shape
        if transposed:
            shape = (*shape[:-2], shape[-1], shape[-2])
    kind = SparseTensor._csr_class if is_csr else SparseTensor._block_class
    sparse = make_wrapper(kind, shape, values.dtype, values.device)
    sparse._contents, sparse._is_transposed = contents, transposed
    return sparse


class _Wrap(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, pattern: Pattern, transposed: bool) -> SparseTensor:
        ctx.pattern, ctx.transposed = pattern, transposed
        ctx.set_materialize_grads(False)
        return assemble(Contents(values.detach(), pattern), transposed)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, None, None]:
        return None if grad is None else values_on(grad, ctx.pattern, ctx.transposed), None, None

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> None:
        raise unsupported("forward-mode differentiation")


class _Unwrap(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, sparse: SparseTensor, clean_gradient: bool) -> Tensor:
        contents = sparse._contents
        ctx.pattern, ctx.transposed, ctx.clean_gradient = contents.pattern, sparse._is_transposed, clean_gradient
        ctx.may_be_kept = sparse.grad_fn.__class__.__name__ != "_WrapBackward"
        return contents.values.view_as(contents.values)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        values = entries.fill_absent(grad, ctx.pattern) if ctx.clean_gradient else grad
        if values is grad and ctx.may_be_kept:
            # A leaf takes any new wrapper as its `.grad`, unaware that the memory inside may be another's gradient.
            values = grad.clone(memory_format=torch.contiguous_format)
        if values.requires_grad:
            return wrap(values, ctx.pattern, ctx.transposed), None
        return assemble(Contents(values, ctx.pattern), ctx.transposed), None


def wrap(values: Tensor, pattern: Pattern, transposed: bool = False) -> SparseTensor:
    """The sparse tensor that shares these values, or its transpose. Unchecked: absent entries must hold 0."""
    if torch.compiler.is_dynamo_compiling():
        return _wrap_in_graph(values, pattern, transposed)
    if transforms_are_active():
        return _wrap_under_transform(values, pattern, transposed)
    if (values.requires_grad and torch.is_grad_enabled()) or forward_mode_is_active():
        sparse = _Wrap.apply(values, pattern, transposed)
    else:
        sparse = assemble(Contents(values.detach(), pattern), transposed)
    if type(values) is nn.Parameter:
        sparse._parameter, sparse._contents.is_borrowed = values, True
        sparse._swap_guard = weakref.ref(sparse)  # `swap_tensors`, which the layer would not see, then refuses.
    return sparse


_wrap_in_graph = traced(wrap)


def _wrap_under_transform(values: Tensor, pattern: Pattern, transposed: bool) -> SparseTensor:
    if not is_wrapped(values):
        with outside_transforms():
            return wrap(values, pattern, transposed)
    if forward_mode_is_active():
        raise unsupported("forward-mode differentiation")
    contents = Contents(values if torch.is_grad_enabled() else values.detach(), pattern)
    contents.is_transformed = True
    return assemble(contents, transposed)


def fixed_pattern_error(own: Pattern, other: Pattern) -> ValueError:
    return ValueError(
        f"a layer's weight is on {own}, and cannot take values on another {other}; "
        "move them with with_pattern(layer.pattern), or call layer.set_pattern first"
    )


def watch(sparse: SparseTensor, plain: Tensor) -> _Alias:
    """Notes that the user can write to the memory of `sparse` through `plain`."""
    base = view_base(plain)
    alias = _Alias(sparse._contents.values, base, base.grad_fn)
    sparse._aliases = (*[other for other in sparse._aliases if other.values is alias.values], alias)
    return alias


def check_aliases(sparse: SparseTensor) -> None:
    """Autograd does not know that the wrapper shares memory, so it leaves its history behind such a write."""
    for values, base, grad_fn in sparse._aliases:
        if base.grad_fn is not grad_fn and values is sparse._contents.values and torch.is_grad_enabled():
            raise RuntimeError(
                "a plain tensor that shares this sparse tensor's values was changed in place, which its gradient "
                "would miss; build the sparse tensor after the write, or write to the sparse tensor itself"
            )


def unwrap_stored(sparse: SparseTensor, clean_gradient: bool = False) -> tuple[Tensor, Pattern, bool]:
    """The values and pattern as they lie in memory, and whether `sparse` is their transpose. Nothing is copied.

    The gradient that the values receive must be 0 at absent entries, unless `clean_gradient` asks for that here.
    Call it from a handler or a `traced` function, which Dynamo does not enter.
    """
    contents = sparse._contents
    values = contents.values
    if contents.is_transformed:
        values = entries.fill_absent(values, contents.pattern) if clean_gradient else values
    elif torch.is_grad_enabled():
        if sparse._aliases:
            check_aliases(sparse)
        with plain_calls():
            if sparse.requires_grad:
                with outside_transforms():
                    values = _Unwrap.apply(sparse, clean_gradient)
    return values, contents.pattern, sparse._is_transposed


def unwrap(sparse: SparseTensor, clean_gradient: bool = False) -> tuple[Tensor, Pattern]:
    """`unwrap_stored`, with a transpose carried out."""
    values, pattern, transposed = unwrap_stored(sparse, clean_gradient)
    return entries.transpose(values, pattern) if transposed else (values, pattern)


def values_on(tensor: Tensor, pattern: Pattern, transposed: bool = False) -> Tensor:
    """The values on `pattern` of a dense or sparse tensor (or of its transpose), whose shape ends with its shape."""
    if not isinstance(tensor, SparseTensor):
        return entries.sample(tensor.mT if transposed else tensor, pattern)
    values, own, is_transposed = unwrap_stored(tensor, clean_gradient=tensor._contents.pattern is not pattern)
    if is_transposed != transposed:
        values, own = entries.transpose(values, own)
    return entries.conform(values, own, pattern)


@traced
def _plain_tensors(sparse: SparseTensor) -> tuple[Tensor, ...]:
    stored = sparse._contents
    return entries.to_blocks(stored.values, stored.pattern), *sparse.pattern._tensors


@traced
def _values(sparse: SparseTensor) -> Tensor:
    values = unwrap(sparse, clean_gradient=True)[0]
    if values is not sparse._contents.values:
        return values
    if not torch.is_grad_enabled():
        return values.detach()
    if sparse._contents.is_transformed or transforms_are_active():
        return values.view_as(values)
    if sparse._exposed is None or sparse._exposed.values is not values:
        sparse._exposed = watch(sparse, values.detach())
    return sparse._exposed.base.view_as(values)


@traced
def _to_dense(sparse: SparseTensor, dtype: torch.dtype | None, fill_value: entries.Number) -> Tensor:
    values, pattern = unwrap(sparse)
    return entries.scatter(values if dtype is None else values.to(dtype), pattern, fill_value)


def leading_shape(pattern: Pattern, shape: Sequence[int]) -> torch.Size:
    """The leading dimensions of a tensor of this shape, broadcast with the pattern's."""
    try:
        if len(shape) >= 2 and shape[-2:] == pattern.shape[-2:]:
            return torch.broadcast_shapes(shape[:-2], pattern.shape[:-2])
    except RuntimeError:
        pass
    raise ValueError(f"a tensor of shape {tuple(shape)} does not fit a pattern of shape {tuple(pattern.shape)}")


@traced
def _with_pattern(sparse: SparseTensor, pattern: Pattern) -> SparseTensor:
    if not isinstance(pattern, Pattern):
        raise TypeError(f"with_pattern takes a Pattern, got {type(pattern).__name__}")
    leading = leading_shape(pattern, sparse.shape)
    values, own = entries.broadcast(*unwrap(sparse, clean_gradient=True), leading)
    target = entries.broadcast_pattern(pattern.to(values.device), leading)[0]
    moved = entries.conform(values, own, target)
    return wrap(moved.clone(memory_format=torch.contiguous_format) if entries.is_same(own, target) else moved, target)
