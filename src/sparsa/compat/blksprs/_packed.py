"""Between blksprs's compressed tensors and layouts, and sparsa's tensors."""

from typing import Any

import torch
from torch import Tensor

from sparsa.compat.blksprs.validation import check_divides
from sparsa.pattern import Pattern
from sparsa.runtime.tables import tables_of
from sparsa.tensor import BlockSparseTensor, SparseTensor
from sparsa.tensor.checks import check_dense

Cache = dict[Any, Any] | None
LARGEST_BLOCK = 128  # of sparsa; larger blocks are cut into these


class _IsTensor(type(Tensor)):  # type: ignore[misc]
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, Tensor)


class BlksprsTensor(Tensor, metaclass=_IsTensor):
    """A label for a compressed tensor. Operations return plain tensors, which count as instances too."""

    __torch_function__ = torch.nn.Parameter.__torch_function__  # It costs nothing, and does not pass the class on.

    def __new__(cls, tensor: Tensor) -> Any:
        return cls.wrap(tensor)

    @staticmethod
    def wrap(tensor: Tensor) -> Tensor:
        return tensor if torch.compiler.is_compiling() else tensor.as_subclass(BlksprsTensor)

    # `nn.Parameter` and `deepcopy` need these two to keep the class.
    def detach(self) -> Tensor:
        return self.wrap(super().detach())

    def new_empty(self, *args: Any, **kwargs: Any) -> Tensor:
        return self.wrap(super().new_empty(*args, **kwargs))


torch.serialization.add_safe_globals([BlksprsTensor])


def _ratio(block_size: int) -> int:
    return max(1, block_size // LARGEST_BLOCK)


def pattern_of(layout: Tensor, block_size: int) -> Pattern:
    if not isinstance(layout, Tensor) or layout.dim() != 3:
        raise ValueError(f"a sparsity layout is a tensor of 3 dimensions, got {getattr(layout, 'shape', layout)}")
    # A layout's patterns, and so their tables, last until it is written to. That makes `layout_cache` needless.
    return tables_of(layout).get(block_size, _read_layout, layout, block_size)


def _read_layout(layout: Tensor, block_size: int) -> Pattern:
    ratio = _ratio(block_size)
    fine = layout if ratio == 1 else layout.repeat_interleave(ratio, 1).repeat_interleave(ratio, 2)
    return Pattern.from_layout(fine, block_size // ratio)


def layout_of(pattern: Pattern, block_size: int, dtype: torch.dtype = torch.bool) -> Tensor:
    ratio = _ratio(block_size)
    with torch.inference_mode(False):
        layout = pattern._cached("layout", pattern.to_layout)[:, ::ratio, ::ratio].to(dtype, copy=True)
    tables_of(layout).put(block_size, pattern)
    return layout


def _piece_order(pattern: Pattern, ratio: int) -> Tensor:
    """The pattern's blocks, ordered by the large block that they are a piece of."""
    lead, rows, columns = pattern._coordinates()
    return ((lead * pattern._grid[0] + rows // ratio) * pattern._grid[1] + columns // ratio).argsort(stable=True)


def unpack(x: Tensor, layout: Tensor, block_size: int) -> SparseTensor:
    pattern = pattern_of(layout, block_size)
    return BlockSparseTensor(to_blocks(x, pattern, block_size), pattern)


def to_blocks(x: Tensor, pattern: Pattern, block_size: int) -> Tensor:
    """A compressed tensor as blocks of the pattern's own size."""
    check_dense("a compressed tensor", x)
    if type(x) is BlksprsTensor:
        x = x.as_subclass(Tensor)
    ratio = _ratio(block_size)
    if x.shape != (expected := (pattern.nnz // ratio**2, block_size, block_size)):
        raise ValueError(f"the sparsity layout needs a compressed tensor of shape {expected}, got {tuple(x.shape)}")
    if ratio > 1:
        pieces = x.unflatten(2, (ratio, -1)).unflatten(1, (ratio, -1)).transpose(2, 3).flatten(0, 2)
        x = pieces[_piece_order(pattern, ratio).argsort()]
    return x


def compress(x: Tensor, layout: Tensor, block_size: int) -> Tensor:
    pattern = pattern_of(layout, block_size)
    if x.shape != pattern.shape:
        check_divides(x.shape, block_size)
        raise ValueError(f"the sparsity layout needs a tensor of shape {tuple(pattern.shape)}, got {tuple(x.shape)}")
    return pack(pattern.sample(x), block_size)


def pack(sparse: Any, block_size: int) -> Tensor:
    return from_blocks(sparse.values(), sparse.pattern, block_size)


def from_blocks(values: Tensor, pattern: Pattern, block_size: int) -> Tensor:
    if (ratio := _ratio(block_size)) > 1:
        pieces = values.flatten(0, -3)[_piece_order(pattern, ratio)].unflatten(0, (-1, ratio, ratio))
        values = pieces.transpose(2, 3).reshape(-1, block_size, block_size)
    return values.flatten(0, -3).contiguous()


def pack_with_layout(sparse: Any, block_size: int, like: Tensor, within: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """A result and its layout, typed like `like`. With `within`, only the blocks which that layout has too."""
    pattern = sparse.pattern._expanded(sparse.shape[:-2])
    if within is None:
        return pack(sparse, block_size), layout_of(pattern, block_size, like.dtype)
    limit = pattern_of(within, block_size)
    if limit.shape != pattern.shape:
        raise ValueError(f"the output layout must cover shape {tuple(pattern.shape)}, got {tuple(limit.shape)}")
    pattern = pattern & limit
    return pack(sparse.with_pattern(pattern), block_size), layout_of(pattern, block_size)
