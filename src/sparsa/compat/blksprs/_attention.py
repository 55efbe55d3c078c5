"""blksprs's attention. Its batch entries are the heads of one `sparsa.attention` call."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sparsa import masks
from sparsa.compat.blksprs._causal import checked_lengths
from sparsa.compat.blksprs._packed import Cache, compress, pattern_of, unpack
from sparsa.compat.blksprs.layouting import build_sparsity_layout_matmul
from sparsa.functional.attention import attention
from sparsa.functional.attention.relative import Relative
from sparsa.pattern import Pattern
from sparsa.pattern.validate import ceil_div

_Compressed = tuple[Tensor, Tensor]  # blocks and their layout
_Bounds = Sequence[Sequence[int]]
_Runs = dict[tuple[int, int], list[Relative]]  # the relative terms of each range of batch entries


def _optional(name: str, x: Tensor | None, layout: Tensor | None, size: int) -> Any:
    if x is not None and layout is None:
        raise ValueError(f"sparsity_layout_{name} is required with attention_{name}")
    return None if x is None or layout is None else unpack(x, layout, size)


def _padding(causal_lengths: Tensor, q: Tensor, k: Tensor) -> Tensor:
    """Bool `(batch, length, 1)`: the tokens past the end of their sequence."""
    lengths, (batch, length, _) = checked_lengths("causal_lengths", causal_lengths, q.device), q.shape
    if k.shape[1] != length:
        raise ValueError(f"causal_lengths needs equal query and key lengths, got {length} and {k.shape[1]}")
    if len(lengths) != batch or (lengths > length).any():
        raise ValueError(f"causal_lengths must be {batch} numbers between zero and {length}, got {lengths.tolist()}")
    return torch.arange(length, device=q.device)[:, None] >= lengths[:, None, None]


def _attended(layout: Tensor, size: int, run: tuple[int, int] | None, causal: bool) -> Pattern:
    """The pattern of a range of batch entries, or of all. It is kept with the layout, and so are its plans."""
    whole = pattern_of(layout, size)

    def build() -> Pattern:
        part = whole if run is None else pattern_of(layout[slice(*run)], size)
        if causal:
            return part & masks.causal(part.shape[-1], block_size=part.block_size, device=part.device).pattern
        return part

    return whole._cached(("blksprs attention", run, causal), build) if run or causal else whole


def _attend(
    operands: Sequence[_Compressed],
    layout: Tensor,
    size: int,
    scale: float | None,
    hidden: Any,
    bias: Any,
    causal_lengths: Tensor | None,
    layout_o: Tensor | None,
    cache: Cache,
    runs: _Runs | None = None,
) -> Tensor:
    q, k, v = (unpack(*operand, size).to_dense() for operand in operands)
    padding = None if causal_lengths is None else _padding(causal_lengths, q, k)
    if padding is not None:  # No valid query sees padding, but a NaN there would spread through its tile.
        q, k, v = (x.masked_fill(padding, 0) for x in (q, k, v))
    parts = []
    for (start, stop), terms in (runs or {(0, len(q)): []}).items():
        run = None if stop - start == len(q) else (start, stop)
        mask: Any = _attended(layout, size, run, padding is not None)
        if hidden is not None:
            mask = torch.eq((hidden[start:stop] if run else hidden).detach().with_pattern(mask), 0)
        queries, keys, values = (x[None, start:stop] if run else x[None] for x in (q, k, v))
        parts.append(attention(queries, keys, values, mask, scale=scale, bias=bias, relative=terms or None)[0])
    out = parts[0] if len(parts) == 1 else torch.cat(parts)
    if layout_o is None:
        layout_o = build_sparsity_layout_matmul(layout, operands[2][1])
    if cache is not None:
        cache["sparsity_layout_o"] = layout_o
    return compress(out if padding is None else out.masked_fill(padding, 0), layout_o, size)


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
    causal_lengths: Tensor | None = None,
) -> Tensor:
    """True in `attention_mask` hides a key. `causal_lengths` keeps the pairs `j <= i < length` of each batch entry.

    The output's layout is by default `q`'s, as in blksprs 2.5. With `causal_lengths`, which only 2.6 has, it is the
    product of `attention_layout` and `v`'s, as there.
    """
    size, operands = sparsity_block_size, ((q, sparsity_layout_q), (k, sparsity_layout_k), (v, sparsity_layout_v))
    if sparsity_layout_o is None and causal_lengths is None:
        widths = [pattern_of(layout, size).shape[-1] for layout in (sparsity_layout_q, sparsity_layout_v)]
        if widths[0] != widths[1]:
            raise ValueError(f"sparsity_layout_o is required for head sizes of {widths[0]} and {widths[1]}")
        sparsity_layout_o = sparsity_layout_q
    hidden = _optional("mask", attention_mask, sparsity_layout_mask, size)
    bias = _optional("bias", attention_bias, sparsity_layout_bias, size)
    return _attend(
        operands, attention_layout, size, scale, hidden, bias, causal_lengths, sparsity_layout_o, layout_cache
    )


def _relative_runs(tables: Tensor, bounds: _Bounds, batch: int, *per_token: Tensor) -> _Runs:
    """sparsa's heads each have a table but share their coordinates, so a call takes entries that share theirs."""
    if not 1 <= len(bounds) <= 8 or any(len(pair) != 2 or pair[0] > pair[1] for pair in bounds):
        raise ValueError(f"relation_bounds must be between 1 and 8 pairs (minimum, maximum), got {bounds}")
    counts = [hi - lo + 1 for lo, hi in bounds]
    if tables.dim() != 3 or tables.shape[:2] != (batch, sum(counts)):
        raise ValueError(f"relative_embeddings needs shape ({batch}, {sum(counts)}, D), got {tuple(tables.shape)}")
    if any(x.dim() != 3 or x.shape[:2] != (len(bounds), batch) for x in per_token):
        shapes = [tuple(x.shape) for x in per_token]
        raise ValueError(f"relations and their validity need shape ({len(bounds)}, {batch}, length), got {shapes}")
    changes = torch.cat([x[:, 1:] != x[:, :-1] for x in per_token], 2).any(2).any(0)
    runs: _Runs = {}
    for start, stop in itertools.pairwise([0, *(changes.nonzero()[:, 0] + 1).tolist(), batch] if batch else []):
        terms = zip(tables[start:stop].split(counts, 1), bounds, *(x[:, start] for x in per_token), strict=True)
        runs[start, stop] = [Relative(table, i, j, int(lo), int(hi), *valid) for table, (lo, hi), i, j, *valid in terms]
    return runs


def flash_attention_relative_embeddings(
    q: Tensor,
    sparsity_layout_q: Tensor,
    k: Tensor,
    sparsity_layout_k: Tensor,
    v: Tensor,
    sparsity_layout_v: Tensor,
    attention_layout: Tensor,
    sparsity_block_size: int,
    query_relations: Tensor,
    key_relations: Tensor,
    relative_embeddings: Tensor,
    relation_bounds: _Bounds,
    *,
    key_relations_are_unique: Sequence[bool] | None = None,
    key_relations_repeat: Sequence[bool] | None = None,
    causal_lengths: Tensor | None = None,
    query_relation_validity: Tensor | None = None,
    key_relation_validity: Tensor | None = None,
    scale: float | None = None,
    attention_mask: Tensor | None = None,
    sparsity_layout_mask: Tensor | None = None,
    layout_cache: Cache = None,
    sparsity_layout_o: Tensor | None = None,
    score_precalculation: str = "referenced_blocks",
) -> Tensor:
    """Attention with one `sparsa.Relative` term for each pair of bounds.

    Relations and their validity are `(terms, batch, length)`, and the terms' tables follow one another in
    `relative_embeddings`, `(batch, rows, D)`. The output's layout is by default the product of `attention_layout` and
    `v`'s. `key_relations_*` and `score_precalculation` only tune blksprs's kernels, and change nothing here.
    """
    if score_precalculation not in ("referenced_blocks", "complete"):
        raise ValueError(f"score_precalculation is 'referenced_blocks' or 'complete', got {score_precalculation!r}")
    validity = [x for x in (query_relation_validity, key_relation_validity) if x is not None]
    if len(validity) == 1:
        raise ValueError("the validity of queries and of keys must be provided together, got only one")
    size, operands = sparsity_block_size, ((q, sparsity_layout_q), (k, sparsity_layout_k), (v, sparsity_layout_v))
    batch = len(sparsity_layout_q)
    if any(len(x) != batch for x in (sparsity_layout_k, sparsity_layout_v, attention_layout)):
        sizes = [len(x) for x in (sparsity_layout_q, sparsity_layout_k, sparsity_layout_v, attention_layout)]
        raise ValueError(f"the layouts' batch sizes must match, got {sizes}")
    runs = _relative_runs(relative_embeddings, relation_bounds, batch, query_relations, key_relations, *validity)
    hidden = _optional("mask", attention_mask, sparsity_layout_mask, size)
    return _attend(
        operands, attention_layout, size, scale, hidden, None, causal_lengths, sparsity_layout_o, layout_cache, runs
    )


def flash_attention_relative_embedding(
    q: Tensor,
    sparsity_layout_q: Tensor,
    k: Tensor,
    sparsity_layout_k: Tensor,
    v: Tensor,
    sparsity_layout_v: Tensor,
    attention_layout: Tensor,
    sparsity_block_size: int,
    query_relations: Tensor,
    key_relations: Tensor,
    relative_embedding: Tensor,
    relation_min: int,
    relation_max: int,
    *,
    key_relations_are_unique: bool = False,
    key_relations_repeat: bool | None = None,
    causal_lengths: Tensor | None = None,
    scale: float | None = None,
    attention_mask: Tensor | None = None,
    sparsity_layout_mask: Tensor | None = None,
    layout_cache: Cache = None,
    sparsity_layout_o: Tensor | None = None,
    score_precalculation: str = "referenced_blocks",
) -> Tensor:
    """`flash_attention_relative_embeddings` with one term, whose relations are `(batch, length)`."""
    return flash_attention_relative_embeddings(
        q, sparsity_layout_q, k, sparsity_layout_k, v, sparsity_layout_v, attention_layout, sparsity_block_size,
        query_relations[None], key_relations[None], relative_embedding, [(relation_min, relation_max)],
        causal_lengths=causal_lengths, scale=scale, attention_mask=attention_mask,
        sparsity_layout_mask=sparsity_layout_mask, layout_cache=layout_cache, sparsity_layout_o=sparsity_layout_o,
        score_precalculation=score_precalculation,
    )  # fmt: skip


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
    sparsity_layout_mask: Tensor | None = None,
    sparsity_layout_bias: Tensor | None = None,
    sparsity_block_size: int | None = None,
) -> dict[Any, Any]:
    """A dictionary to pass as `layout_cache`. Each call leaves its output's layout there, as "sparsity_layout_o"."""
    return {} if layout_cache is None else layout_cache


def flash_attention_warm_up(
    sparsity_block_size: int,
    head_dimension: int,
    dtype: torch.dtype,
    shapes: Sequence[tuple[int, int]],
    *,
    value_dimension: int | None = None,
    relation_bounds: _Bounds | None = None,
    key_relations_are_unique: Sequence[bool] | None = None,
    key_relations_repeat: Sequence[bool] | None = None,
    relation_validity: bool = False,
    causal_lengths: bool = True,
    attention_mask: bool | torch.dtype = False,
    attention_bias: bool | torch.dtype = False,
    score_precalculation: str = "referenced_blocks",
    backward: bool = True,
    device: torch.device | str = "cuda",
) -> None:
    """Builds the kernels for such calls, by making one on zeros for each `(batch, length)` of `shapes`."""
    if not shapes:
        raise ValueError(f"shapes needs at least one (batch, length), got {shapes}")
    if attention_bias and relation_bounds is not None:
        raise ValueError(f"relative attention takes no attention bias, got attention_bias={attention_bias}")
    size = sparsity_block_size

    def zeros(*shape: int, kind: bool | torch.dtype = True, learned: bool = backward) -> Tensor:
        own = kind if isinstance(kind, torch.dtype) else dtype
        return torch.zeros(shape, dtype=own, device=device, requires_grad=learned)

    def operand(batch: int, length: int, width: int) -> _Compressed:
        layout = torch.ones(batch, ceil_div(length, size), ceil_div(width, size), dtype=torch.bool, device=device)
        return zeros(layout.numel(), size, size), layout

    for batch, length in shapes:
        operands = [operand(batch, length, x) for x in (head_dimension,) * 2 + (value_dimension or head_dimension,)]
        _, rows, columns = operands[0][1].shape
        layout = torch.ones(batch, rows, rows, dtype=torch.bool, device=device).tril()
        blocks, lengths = (int(layout.sum()), size, size), torch.full((batch,), length) if causal_lengths else None
        hidden = unpack(zeros(*blocks, kind=attention_mask, learned=False), layout, size) if attention_mask else None
        bias = unpack(zeros(*blocks, kind=attention_bias), layout, size) if attention_bias else None
        runs = None
        if relation_bounds is not None:
            tables = zeros(batch, sum(hi - lo + 1 for lo, hi in relation_bounds), columns * size)
            places = torch.arange(rows * size, device=device).expand(len(relation_bounds), batch, -1)
            runs = _relative_runs(tables, relation_bounds, batch, places, places)
        with torch.set_grad_enabled(backward):
            out = _attend(operands, layout, size, None, hidden, bias, lengths, None, None, runs)
        if backward:
            out.backward(torch.zeros_like(out))
