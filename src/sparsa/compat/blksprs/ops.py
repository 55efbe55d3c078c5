"""blksprs's `ops`. Every `layout_cache` is accepted and left alone: tables are kept with each layout tensor."""

from typing import Any

import torch
from torch import Tensor

from sparsa.compat.blksprs import misc
from sparsa.compat.blksprs._packed import from_blocks, pack, pack_with_layout, pattern_of, to_blocks, unpack
from sparsa.compat.blksprs.layouting import build_sparsity_layout_adaption
from sparsa.functional.attention import attention
from sparsa.functional.indexed import scatter_within
from sparsa.functional.matmul import matmul as sparse_matmul
from sparsa.functional.shapes import merge_heads, split_heads
from sparsa.pattern.relocation import in_place, relocate
from sparsa.tensor import wrap

__all__ = [
    "adapt_layout",
    "flash_attention",
    "flash_attention_build_layout_cache",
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

Cache = dict[Any, Any] | None


def to_sparse(x: Tensor, sparsity_layout: Tensor, sparsity_block_size: int, layout_cache: Cache = None) -> Tensor:
    pattern = pattern_of(sparsity_layout, sparsity_block_size)
    if x.shape != pattern.shape:
        raise ValueError(f"the sparsity layout needs a tensor of shape {tuple(pattern.shape)}, got {tuple(x.shape)}")
    return pack(pattern.sample(x), sparsity_block_size)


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
        raise ValueError(f"each row of the layout, of shape {tuple(layout.shape)}, must be full or empty")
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


def gather(
    src: Tensor,
    sparsity_layout_src: Tensor,
    dim: int,
    idx: Tensor,
    sparsity_layout_idx: Tensor,
    sparsity_block_size: int,
    layout_cache: Cache = None,
) -> Tensor:
    table = unpack(src, sparsity_layout_src, sparsity_block_size)
    return pack(table.gather(dim % 3, unpack(idx, sparsity_layout_idx, sparsity_block_size)), sparsity_block_size)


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
    """Writes outside the target layout are dropped."""
    if reduce_op not in ("none", "sum"):
        raise ValueError(f"reduce_op must be 'none' or 'sum', got {reduce_op!r}")
    size = sparsity_block_size
    pattern, target = pattern_of(sparsity_layout_src, size).to(src.device), pattern_of(sparsity_layout_tgt, size)
    index, source = to_blocks(idx, pattern, size), to_blocks(src, pattern, size)
    return from_blocks(scatter_within(target, dim % 3, index, source, pattern, reduce_op == "sum"), target, size)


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
        raise ValueError(f"the three layouts need one batch size, got {len(a)}, {len(b)} and {pattern.shape[0]}")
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
        raise ValueError(f"repeats must be 3 positive numbers, got {repeats}")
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
        raise ValueError(f"repeats must be positive, got {repeats}")
    repeated = unpack(x, sparsity_layout_x, sparsity_block_size).repeat_interleave(repeats, 0)
    return pack_with_layout(repeated, sparsity_block_size, sparsity_layout_x, sparsity_layout_output)


def _check_partitions(count: int, partitions: int, dim: int) -> None:
    if dim % 3 != 2:
        raise NotImplementedError(f"only the last dimension can be split and merged, got {dim}")
    if partitions < 1 or count % partitions:
        raise ValueError(f"partitions must divide {count}, got {partitions}")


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


def flash_attention(
    q: Tensor,
    sparsity_layout_q: Tensor,
    k: Tensor,
    sparsity_layout_k: Tensor,
    v: Tensor,
    sparsity_layout_v: Tensor,
    attention_layout: Tensor,
    sparsity_block_size: int,
    scale: float | None = None,
    attention_mask: Tensor | None = None,
    sparsity_layout_mask: Tensor | None = None,
    attention_bias: Tensor | None = None,
    sparsity_layout_bias: Tensor | None = None,
    layout_cache: Cache = None,
    sparsity_layout_o: Tensor | None = None,
) -> Tensor:
    """True in `attention_mask` hides a key."""
    size, pairs = sparsity_block_size, ((q, sparsity_layout_q), (k, sparsity_layout_k), (v, sparsity_layout_v))
    queries, keys, values = (to_dense(x, layout, size)[None] for x, layout in pairs)
    if sparsity_layout_o is None and values.shape[-1] != queries.shape[-1]:
        raise ValueError(f"head sizes of {queries.shape[-1]} and {values.shape[-1]} need a sparsity_layout_o")

    def optional(name: str, x: Tensor | None, layout: Tensor | None) -> Any:
        if x is not None and layout is None:
            raise ValueError(f"attention_{name} needs a sparsity_layout_{name}")
        return None if x is None or layout is None else unpack(x, layout, size)

    mask: Any = pattern_of(attention_layout, size)
    if (hidden := optional("mask", attention_mask, sparsity_layout_mask)) is not None:
        mask = torch.eq(hidden.detach().with_pattern(mask), 0)
    out = attention(
        queries, keys, values, mask, scale=scale, bias=optional("bias", attention_bias, sparsity_layout_bias)
    )
    return to_sparse(out[0], sparsity_layout_q if sparsity_layout_o is None else sparsity_layout_o, size)


def flash_attention_build_layout_cache(
    attention_layout: Tensor,
    sparsity_layout_q: Tensor | None = None,
    sparsity_layout_k: Tensor | None = None,
    sparsity_layout_v: Tensor | None = None,
    n_seq_blocks_q: int | None = None,
    n_seq_blocks_k: int | None = None,
    n_head_blocks: int | None = None,
    sparsity_layout_o: Tensor | None = None,
    n_head_blocks_v: int | None = None,
    layout_cache: Cache = None,
) -> dict[Any, Any]:
    """A dictionary to pass as `layout_cache`. The first call with these layouts builds the tables."""
    return {} if layout_cache is None else layout_cache
