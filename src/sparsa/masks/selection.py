"""Blocks chosen by the content of queries and keys."""

import math
import warnings
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from sparsa.masks.arguments import Device, flag, integer
from sparsa.masks.blocks import BlockGrid
from sparsa.masks.chosen import selected
from sparsa.masks.mask import Mask
from sparsa.masks.tracing import builder
from sparsa.pattern import Pattern
from sparsa.pattern.bitmaps import chunks
from sparsa.pattern.pattern import rows_of
from sparsa.pattern.validate import check_block_count, checked_shape
from sparsa.support.covering import never_waiting
from sparsa.support.support import Support


def _check_inputs(q: Tensor, k: Tensor) -> None:
    for name, x in ("q", q), ("k", k):
        if not isinstance(x, Tensor) or not x.is_floating_point():
            raise TypeError(f"{name} must be a float tensor, got {getattr(x, 'dtype', type(x).__name__)}")
    fits = q.dim() == k.dim() == 4 and q.shape[0] == k.shape[0] and q.shape[3] == k.shape[3]
    if not fits or k.shape[1] == 0 or q.shape[1] % k.shape[1]:
        raise ValueError(
            "q and k must be (B, H, Lq, D) and (B, Hk, Lk, D), where Hk divides H, "
            f"got shapes {tuple(q.shape)} and {tuple(k.shape)}"
        )
    if q.device != k.device:
        raise ValueError(f"q is on {q.device} but k is on {k.device}")


def _block_means(x: Tensor, size: int) -> Tensor:
    whole, dtype = x.shape[2] // size, torch.promote_types(x.dtype, torch.float32)
    means = x[:, :, : whole * size].unflatten(2, (whole, size)).mean(3, dtype=dtype)
    if x.shape[2] % size:
        means = torch.cat([means, x[:, :, whole * size :].mean(2, keepdim=True, dtype=dtype)], 2)
    return means


def _best_columns(q: Tensor, k: Tensor, visible: Tensor, keep: int, size: int, keep_diagonal: bool) -> Tensor:
    """`(B * H, R, keep)`, ascending. In a row that sees fewer blocks, those come first."""
    queries, keys = _block_means(q, size).unflatten(1, (k.shape[1], -1)), _block_means(k, size)[:, :, None]
    columns, lowest = torch.arange(keys.shape[3], device=q.device), torch.finfo(queries.dtype).min
    best = []
    for rows in chunks(len(visible), q.shape[0] * q.shape[1] * len(columns)):
        scores = queries[..., rows, :] @ keys.to(queries.dtype).mT
        # Every visible block must outrank the hidden ones, whatever the inputs hold.
        scores = scores.nan_to_num_(lowest).masked_fill_(columns >= visible[rows, None], -math.inf)
        if keep_diagonal:
            tops = torch.arange(rows.start, rows.stop, device=q.device)[:, None] * size
            first, last = (x + (k.shape[2] - q.shape[2]) for x in (tops, (tops + size).clamp(max=q.shape[2]) - 1))
            scores.masked_fill_((columns >= first // size) & (columns <= last // size), math.inf)
        best.append(scores.topk(keep, sorted=False).indices.int().sort().values)
    return (best[0] if len(best) == 1 else torch.cat(best, 3)).flatten(0, 2)


def _best_of_each_query(q: Tensor, k: Tensor, keep: int, size: int) -> Tensor:
    """`(B, H, Lq, keep)`: the query's own block, then the best of those before it, padded with -1."""
    (batch, heads, q_len, _), keys = q.shape, _block_means(k, size)[:, :, None]
    own = (torch.arange(q_len, device=q.device)[:, None] + (k.shape[2] - q_len)) // size
    columns, best = torch.arange(keys.shape[3], device=q.device), own.int().repeat(batch, heads, 1, keep)
    for rows in chunks(q_len if keep > 1 else 0, batch * heads * len(columns)):
        scores = (q[:, :, rows].to(keys.dtype).unflatten(1, (k.shape[1], -1)) @ keys.mT).flatten(1, 2)
        scores = scores.nan_to_num_(torch.finfo(keys.dtype).min).masked_fill_(columns >= own[rows], -math.inf)
        found = scores.topk(keep - 1, sorted=False).indices
        best[:, :, rows, 1:] = found.masked_fill_(found >= own[rows], -1)
    return best


def _row_tables(grid: BlockGrid, entries: int, keep: int, count: int, device: torch.device) -> tuple[Any, ...]:
    """The blocks that each row sees, the pattern's offsets, and which of an entry's `R * keep` columns it has."""
    # `visible_counts` again, on the device: copying it there would wait, and could not be captured in a CUDA graph.
    (q_len, kv_len), ends = grid.shape, torch.arange(1, grid.rows + 1, device=device) * grid.block_size
    seen = ends.clamp(max=q_len) + (kv_len - q_len) if grid.causal else torch.full_like(ends, kv_len)
    visible = (seen.clamp(min=0) + grid.block_size - 1) // grid.block_size
    offsets = F.pad(visible.clamp(max=keep).repeat(entries).cumsum(0), (1, 0)).int()
    if count == grid.rows * keep or count * entries == 0:
        return visible, offsets, None
    rows = rows_of(offsets[: grid.rows + 1], count)
    return visible, offsets, rows * keep + torch.arange(count, device=device) - offsets[rows]


def _shape(
    q: Any, k: Any, *_: Any, block_size: Any, causal: Any = False, per_query: Any = False, **__: Any
) -> tuple[Any, ...]:
    """The mask's shape. It also warns, because a traced call runs no other part of the builder."""
    if (
        causal
        and not per_query
        and block_size != 1
        and q.shape[2] > 1
        and torch.is_grad_enabled()
        and (q.requires_grad or k.requires_grad)
    ):
        warnings.warn(
            "sparsa: top_blocks(causal=True) pools whole blocks, so later tokens of a block help to choose the keys of "
            "earlier ones. A model that is trained on it can learn to read them; "
            "per_query=True does not look ahead",
            stacklevel=4,
        )
    return *q.shape[:3], k.shape[2]


@builder(_shape)
def top_blocks(
    q: Tensor,
    k: Tensor,
    keep: int,
    *,
    block_size: int,
    causal: bool = False,
    keep_diagonal: bool = False,
    per_query: bool = False,
    device: Device = None,
) -> Mask:
    """Each block row keeps the `keep` blocks with the largest `mean(q) . mean(k)`. The shape is `(B, H, Lq, Lk)`.

    With `causal` it chooses among the blocks that reach the diagonal or lie below it, and `j <= i` holds. The number
    of blocks follows from the shapes, so nothing waits for the GPU. The choice has no gradient.

    The choice looks ahead even with `causal`: the means span whole blocks, so a token affects which keys the earlier
    queries of its block see. That suits a prompt, but not training or scoring a next-token model, so with `causal` it
    warns if `q` or `k` needs a gradient.

    With `keep_diagonal`, the blocks that `j == i` crosses rank first. With `per_query`, each query keeps its own block
    and the `keep - 1` before it with the largest `q . mean(k)`; with `causal`, no later token then affects it.
    """
    _check_inputs(q, k)
    grid = BlockGrid(q.shape[2], k.shape[2], block_size, None, causal)
    shape = checked_shape(_shape(q, k, block_size=block_size, causal=causal, per_query=per_query), block_size)
    entries = q.shape[0] * q.shape[1]
    keep = min(integer("keep", keep, 1), grid.columns)
    keep_diagonal = flag("keep_diagonal", keep_diagonal)
    if flag("per_query", per_query):
        with torch.autocast(q.device.type, enabled=False):
            best = _best_of_each_query(q.detach(), k.detach(), keep, block_size)
        return selected(best, k.shape[2], block_size=block_size, causal=causal, device=device)
    count = int(np.minimum(grid.visible_counts(), keep).sum())
    check_block_count(count * entries)

    # What follows from the shapes alone takes as many launches as the choice does.
    key = _row_tables, entries, keep, block_size, grid.causal, q.device
    visible, offsets, places = Support(shape[2:])._cached(key, _row_tables, grid, entries, keep, count, q.device)
    columns = offsets[:0]
    if count * entries:
        with torch.autocast(q.device.type, enabled=False):
            columns = _best_columns(q.detach(), k.detach(), visible, keep, block_size, keep_diagonal).flatten(1)
        columns = columns if places is None else columns.index_select(1, places)
    pattern = Pattern._from_csr(offsets, columns.flatten(), shape, block_size)
    return grid.mask(pattern if q.is_cpu else never_waiting(pattern), device)
