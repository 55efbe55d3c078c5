"""blksprs's `ops`. No `layout_cache` is needed: tables are kept with each layout tensor."""

from collections.abc import Callable

import torch.nn.functional as F
from torch import Tensor

from sparsa.compat.blksprs import misc
from sparsa.compat.blksprs._attention import (
    flash_attention,
    flash_attention_build_layout_cache,
    flash_attention_relative_embedding,
    flash_attention_relative_embeddings,
    flash_attention_warm_up,
)
from sparsa.compat.blksprs._packed import (
    Cache,
    compress,
    from_blocks,
    pack,
    pack_with_layout,
    pattern_of,
    to_blocks,
    unpack,
)
from sparsa.compat.blksprs.layouting import build_sparsity_layout_adaption
from sparsa.functional.indexed import scatter_within
from sparsa.functional.matmul import matmul as sparse_matmul
from sparsa.functional.shapes import merge_heads, split_heads
from sparsa.pattern.relocation import in_place, relocate
from sparsa.tensor import wrap

__all__ = [
    "adapt_layout",
    "flash_attention",
    "flash_attention_build_layout_cache",
    "flash_attention_relative_embedding",
    "flash_attention_relative_embeddings",
    "flash_attention_warm_up",
    "from_blksprs",
    "gather",
    "is_row_striped_layout",
    "matmul",
    "merge",
    "misc",
    "repeat",
    "repeat_interleave",
    "scatter",
    "scatter_reduce",
    "softmax",
    "softmax_fused",
    "split",
    "to_blksprs",
    "to_dense",
    "to_dense_row_striped",
    "to_dense_shaped",
    "to_sparse",
    "to_sparse_row_striped",
    "to_sparse_shaped",
    "transpose",
]


def to_sparse(x: Tensor, sparsity_layout: Tensor, sparsity_block_size: int, layout_cache: Cache = None) -> Tensor:
    return compress(x, sparsity_layout, sparsity_block_size)


def to_dense(
    x: Tensor, sparsity_layout: Tensor, sparsity_block_size: int, fill_value: float = 0, layout_cache: Cache = None
) -> Tensor:
    return unpack(x, sparsity_layout, sparsity_block_size).to_dense(fill_value=fill_value)


to_blksprs = to_sparse_shaped = to_sparse
from_blksprs = to_dense_shaped = to_dense


def is_row_striped_layout(sparsity_layout: Tensor, layout_cache: Cache = None) -> bool:
    """Whether each row of blocks is full or empty."""
    return bool((sparsity_layout == sparsity_layout[..., :1]).all())


def _striped(layout: Tensor) -> Tensor:
    if not is_row_striped_layout(layout):
        raise ValueError(f"the layout of shape {tuple(layout.shape)} is not row-striped: a row is partly filled")
    return layout


def to_sparse_row_striped(
    x: Tensor, sparsity_layout: Tensor, sparsity_block_size: int, layout_cache: Cache = None
) -> Tensor:
    return to_sparse(x, _striped(sparsity_layout), sparsity_block_size)


def to_dense_row_striped(
    x: Tensor, sparsity_layout: Tensor, sparsity_block_size: int, fill_value: float = 0, layout_cache: Cache = None
) -> Tensor:
    return to_dense(x, _striped(sparsity_layout), sparsity_block_size, fill_value)


def adapt_layout(
    x: Tensor,
    sparsity_layout_from: Tensor,
    sparsity_block_size_from: int,
    sparsity_block_size_to: int,
    sparsity_layout_to: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    if sparsity_layout_to is None:
        sizes = sparsity_block_size_from, sparsity_block_size_to
        sparsity_layout_to = build_sparsity_layout_adaption(x, sparsity_layout_from, *sizes)
    source = unpack(x, sparsity_layout_from, sparsity_block_size_from)
    target = pattern_of(sparsity_layout_to, sparsity_block_size_to)
    # Larger blocks round the shape up.
    if target.shape != source.shape and all(map(int.__ge__, target.shape, source.shape)):
        source = wrap(source.values(), relocate([own := source.pattern], [in_place(own)], target.shape).pattern)
    return pack(source.with_pattern(target), sparsity_block_size_to), sparsity_layout_to


def _ignoring_range(
    run: Callable[[Tensor, Tensor], Tensor], layout: Tensor, dim: int, idx: Tensor, size: int
) -> Tensor:
    """`run(layout, idx)`, where an index out of range names an absent block that is added after the last."""
    extent = pattern_of(layout, size).shape[dim]
    try:
        return run(layout, idx)
    except ValueError:  # The kernels check the range as they go, so other calls pay nothing.
        if not (outside := (idx < 0) | (idx >= extent)).any():
            raise
    return run(F.pad(layout, (0, 0) * (2 - dim) + (0, 1)), idx.masked_fill(outside, extent))


def gather(
    src: Tensor,
    sparsity_layout_src: Tensor,
    dim: int,
    idx: Tensor,
    sparsity_layout_idx: Tensor,
    sparsity_block_size: int,
    layout_cache: Cache = None,
) -> Tensor:
    """An index that is out of range, or names an absent block, reads 0."""
    size, dim = sparsity_block_size, dim % 3

    def run(layout: Tensor, index: Tensor) -> Tensor:
        return pack(unpack(src, layout, size).gather(dim, unpack(index, sparsity_layout_idx, size)), size)

    return _ignoring_range(run, sparsity_layout_src, dim, idx, size)


def scatter_reduce(
    src: Tensor,
    sparsity_layout_src: Tensor,
    dim: int,
    idx: Tensor,
    sparsity_layout_tgt: Tensor,
    sparsity_block_size: int,
    reduce_op: str = "sum",
    layout_cache: Cache = None,
) -> Tensor:
    """Writes outside the target layout, or out of range, are dropped."""
    if reduce_op not in ("none", "sum"):
        raise ValueError(f"reduce_op {reduce_op!r} is not supported: pass 'none' or 'sum'")
    size, dim = sparsity_block_size, dim % 3
    pattern = pattern_of(sparsity_layout_src, size).to(src.device)

    def run(layout: Tensor, index: Tensor) -> Tensor:
        target, blocks = pattern_of(layout, size), (to_blocks(index, pattern, size), to_blocks(src, pattern, size))
        return from_blocks(scatter_within(target, dim, *blocks, pattern, reduce_op == "sum"), target, size)

    return _ignoring_range(run, sparsity_layout_tgt, dim, idx, size)


def scatter(
    src: Tensor,
    sparsity_layout_src: Tensor,
    dim: int,
    idx: Tensor,
    sparsity_layout_tgt: Tensor,
    sparsity_block_size: int,
    layout_cache: Cache = None,
) -> Tensor:
    return scatter_reduce(src, sparsity_layout_src, dim, idx, sparsity_layout_tgt, sparsity_block_size, "none")


def matmul(
    x: Tensor,
    sparsity_layout_x: Tensor,
    y: Tensor,
    sparsity_layout_y: Tensor,
    sparsity_layout_output: Tensor,
    sparsity_block_size: int,
    layout_cache: Cache = None,
) -> Tensor:
    a, b = unpack(x, sparsity_layout_x, sparsity_block_size), unpack(y, sparsity_layout_y, sparsity_block_size)
    pattern = pattern_of(sparsity_layout_output, sparsity_block_size)
    if not len(a) == len(b) == pattern.shape[0]:
        raise ValueError(f"the layouts' batch sizes must match, got {len(a)}, {len(b)} and {pattern.shape[0]}")
    return pack(sparse_matmul(a, b, pattern=pattern), sparsity_block_size)


def softmax(
    x: Tensor, sparsity_layout: Tensor, sparsity_block_size: int, flag_fused: bool = True, layout_cache: Cache = None
) -> Tensor:
    return pack(unpack(x, sparsity_layout, sparsity_block_size).softmax(-1), sparsity_block_size)


def softmax_fused(x: Tensor, sparsity_layout: Tensor, sparsity_block_size: int, layout_cache: Cache = None) -> Tensor:
    return softmax(x, sparsity_layout, sparsity_block_size)


def transpose(
    x: Tensor, sparsity_layout: Tensor, sparsity_block_size: int, layout_cache: Cache = None
) -> tuple[Tensor, Tensor]:
    return pack_with_layout(unpack(x, sparsity_layout, sparsity_block_size).mT, sparsity_block_size, sparsity_layout)


def repeat(
    x: Tensor,
    sparsity_layout_x: Tensor,
    repeats: tuple[int, int, int],
    sparsity_block_size: int,
    sparsity_layout_output: Tensor | None = None,
    layout_cache: Cache = None,
) -> tuple[Tensor, Tensor]:
    if len(repeats) != 3 or min(repeats) < 1:
        raise ValueError(f"repeats must be 3 positive integers, got {repeats}")
    repeated = unpack(x, sparsity_layout_x, sparsity_block_size).repeat(repeats)
    return pack_with_layout(repeated, sparsity_block_size, sparsity_layout_x, sparsity_layout_output)


def repeat_interleave(
    x: Tensor,
    sparsity_layout_x: Tensor,
    repeats: int,
    sparsity_block_size: int,
    sparsity_layout_output: Tensor | None = None,
    layout_cache: Cache = None,
) -> tuple[Tensor, Tensor]:
    if repeats < 1:
        raise ValueError(f"repeats must be a positive integer, got {repeats}")
    repeated = unpack(x, sparsity_layout_x, sparsity_block_size).repeat_interleave(repeats, 0)
    return pack_with_layout(repeated, sparsity_block_size, sparsity_layout_x, sparsity_layout_output)


def _check_partitions(count: int, partitions: int, dim: int) -> None:
    if dim % 3 != 2:
        raise NotImplementedError(f"only dim=2 can be split and merged, got {dim}")
    if partitions < 1 or count % partitions:
        raise ValueError(f"partitions must be a positive integer by which {count} is divisible, got {partitions}")


def split(
    x: Tensor, sparsity_layout: Tensor, partitions: int, dim: int, sparsity_block_size: int, layout_cache: Cache = None
) -> tuple[Tensor, Tensor]:
    """The partitions of each matrix follow one another in the batch."""
    sparse = unpack(x, sparsity_layout, sparsity_block_size)
    _check_partitions(sparsity_layout.shape[2], partitions, dim)
    return pack_with_layout(split_heads(sparse, partitions).flatten(0, 1), sparsity_block_size, sparsity_layout)


def merge(
    x: Tensor, sparsity_layout: Tensor, partitions: int, dim: int, sparsity_block_size: int, layout_cache: Cache = None
) -> tuple[Tensor, Tensor]:
    sparse = unpack(x, sparsity_layout, sparsity_block_size)
    _check_partitions(len(sparse), partitions, dim)
    return pack_with_layout(merge_heads(sparse.unflatten(0, (-1, partitions))), sparsity_block_size, sparsity_layout)
