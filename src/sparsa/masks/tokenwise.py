"""Masks given by a few integers for each token. The host never reads them."""

import math
from typing import Any

import torch
from torch import Tensor

from sparsa.masks.arguments import Device, Integers, finished, flag, integer, integer_tensor, shape_of_integers
from sparsa.masks.mask import Mask
from sparsa.masks.tracing import builder
from sparsa.pattern.validate import INDEX_LIMIT
from sparsa.support.formulas import COLUMN, Formula, Inputs, bisected, cast, joined, within
from sparsa.support.rules import Band, Rule
from sparsa.support.rules.logic import AllOf
from sparsa.support.support import Support

_MOST_COMPARED = 16  # ranges of a query; more are searched


def _segments_shape(ids: Any, *, kv_ids: Any = None, **_: Any) -> tuple[Any, ...]:
    return _paired_shape(shape_of_integers(ids), shape_of_integers(ids if kv_ids is None else kv_ids))


def _paired_shape(rows: Any, columns: Any) -> tuple[Any, ...]:
    if len(rows) not in (1, 2) or len(columns) != len(rows) or rows[:-1] != columns[:-1]:
        raise ValueError(
            f"ids and kv_ids must be (Lq,) and (Lk,), or (B, Lq) and (B, Lk), got shapes {rows} and {columns}"
        )
    return (rows[0], 1, rows[1], columns[1]) if len(rows) == 2 else (rows[0], columns[0])


@builder(_segments_shape)
def segments(
    ids: Integers,
    *,
    kv_ids: Integers | None = None,
    causal: bool = False,
    block_size: int | None = None,
    device: Device = None,
) -> Mask:
    """Keeps queries and keys with equal ids, wherever they lie. A negative id is padding, and keeps nothing.

    `ids` is `(L,)`, or `(B, L)` for the shape `(B, 1, L, L)`. The keys have `kv_ids` if those are given. With `causal`,
    `j <= i` holds too. The mask has its own copy of the ids, and nothing waits for the GPU.
    """
    assert isinstance(device, torch.device)
    causal, rows = flag("causal", causal), integer_tensor("ids", ids, device, (1, 2))
    columns = rows if kv_ids is None or kv_ids is ids else integer_tensor("kv_ids", kv_ids, device, (1, 2))
    shape = _paired_shape(tuple(rows.shape), tuple(columns.shape))
    if 0 in shape:
        return finished(Support(shape), block_size, device)
    dtype = rows.dtype if rows.dtype is columns.dtype else torch.int64
    inputs, of_queries = Inputs(shape[-2], shape[-1], device), _term(rows, dtype)
    query, key = (
        inputs.read("query", of_queries),
        inputs.read("key", of_queries if columns is rows else _term(columns, dtype)),
    )
    rule: Rule = inputs.predicate(("and", ("eq", query, key), ("le", inputs.number(0, dtype), query)))
    if causal:
        rule = AllOf((Band(-shape[-2], shape[-1] - shape[-2]), rule))
    return finished(Support(shape, rule), block_size, device)


def _term(ids: Tensor, dtype: torch.dtype) -> Tensor:
    copy = ids.to(dtype, copy=True, memory_format=torch.contiguous_format)
    return copy if copy.dim() == 2 else copy.unsqueeze(0)


@builder(lambda starts, stops, kv_len, **_: (*shape_of_integers(starts)[:-1], kv_len))
def ranges(
    starts: Integers, stops: Integers, kv_len: int, *, block_size: int | None = None, device: Device = None
) -> Mask:
    """Query `r` keeps the keys in `[starts[..., r, n], stops[..., r, n])` for any `n`.

    Both are `(*lead, q_len, n)`. Ranges may be empty or reversed, overlap, and reach outside the keys. The mask has its
    own copy of them, and nothing waits for the GPU.
    """
    assert isinstance(device, torch.device)
    first, last = integer_tensor("starts", starts, device, None), integer_tensor("stops", stops, device, None)
    if first.dim() < 2 or first.shape != last.shape:
        raise ValueError(
            f"starts and stops must both be (*lead, q_len, n), got shapes {tuple(first.shape)} and {tuple(last.shape)}"
        )
    shape, count = (*first.shape[:-1], integer("kv_len", kv_len, 0, INDEX_LIMIT)), first.shape[-1]
    if count == 0 or 0 in shape:
        return finished(Support(shape, Band(0, -1)), block_size, device)
    inputs = Inputs(shape[-2], shape[-1], device)
    formula = (_compared if count <= _MOST_COMPARED else _searched)(first, last, inputs)
    return finished(Support(shape, inputs.predicate(formula)), block_size, device)


def _compared(starts: Tensor, stops: Tensor, inputs: Inputs) -> Formula:
    *rows, count = starts.shape
    size, dtype = math.prod(rows), torch.promote_types(starts.dtype, stops.dtype)
    stride, ends = size + -size % 4, []  # Kernels are compiled for each term's alignment.
    for edges in starts, stops:
        terms = edges.new_empty_strided(
            (count, size // inputs.rows, inputs.rows), (stride, inputs.rows, 1), dtype=dtype
        )
        terms.view(count, *rows).copy_(edges.movedim(-1, 0))
        ends.append([inputs.read("query", term) for term in terms.unbind()])
    return joined("or", [within(start, cast(COLUMN, dtype), stop) for start, stop in zip(*ends, strict=True)])


def _searched(starts: Tensor, stops: Tensor, inputs: Inputs) -> Formula:
    """Bisects for the last range that starts at the key or before, and asks how far those up to it reach."""
    count, end = starts.shape[-1], inputs.columns
    starts, stops = (x.reshape(-1, count).clamp(0, end).int().contiguous() for x in (starts, stops))
    starts, order = starts.masked_fill(starts >= stops, end).sort()
    reach = stops.gather(1, order).masked_fill_(starts == end, 0).cummax(1).values
    row, first, last = (
        inputs.read("query", x.contiguous().view(-1, inputs.rows))
        for x in (torch.arange(len(starts), dtype=torch.int32, device=starts.device), starts[:, 0], reach[:, -1])
    )
    place = bisected(inputs.read("lookup", starts), row, count, inputs)
    return "and", within(first, COLUMN, last), ("lt", COLUMN, (*inputs.read("lookup", reach), row, place))
