"""Sequences of unequal length: packed end to end, or padded."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from sparsa.masks.arguments import (
    Device,
    Integers,
    finished,
    flag,
    integer,
    integer_tensor,
    integers,
    shape_of_integers,
)
from sparsa.masks.mask import Mask
from sparsa.masks.tracing import builder
from sparsa.pattern.validate import INDEX_LIMIT
from sparsa.runtime.tables import Tables
from sparsa.support import transfer
from sparsa.support.rules import Box, Sequences
from sparsa.support.rules.base import Array
from sparsa.support.rules.sequences import NO_LIMIT
from sparsa.support.support import Support

_EDGES = Tables()  # Making these anew would take a third of a padding mask's time.


def _documents_shape(
    lengths: Any,
    causal: Any = False,
    kv_lengths: Any = None,
    *,
    q_len: Any = None,
    kv_len: Any = None,
    check: Any = True,
    **_: Any,
) -> tuple[Any, ...]:
    batch = shape_of_integers(lengths)[:-1]

    def total(parts: Any) -> Any:
        parts = parts[0] if batch else parts
        return parts.sum().item() if isinstance(parts, Tensor) else sum(parts)

    if not check and (q_len is None or (kv_len is None and kv_lengths is not None)):
        raise ValueError("with check=False the lengths are not read, so give q_len, and kv_len if you give kv_lengths")
    q_len = total(lengths) if q_len is None else q_len
    if kv_len is None:
        kv_len = q_len if kv_lengths is None else total(kv_lengths)
    return *((*batch, 1) if batch else ()), q_len, kv_len


@builder(_documents_shape)
def documents(
    lengths: Integers,
    causal: bool = False,
    kv_lengths: Integers | None = None,
    *,
    q_len: int | None = None,
    kv_len: int | None = None,
    block_size: int | None = None,
    device: Device = None,
    check: bool = True,
) -> Mask:
    """Keeps queries and keys of the same document. With `causal`, each one's last query lines up with its last key.

    `lengths` is `(n,)`. `(B, n)`, or `B` lists, with equal totals, gives the shape `(B, 1, q_len, kv_len)`.

    `q_len` and `kv_len` state the totals, which are checked. They give the mask a shape inside `torch.compile`, where
    a tensor of lengths cannot be read.

    With `check=False` the host never reads the lengths, and needs the totals. A negative length counts as 0, documents
    are cut off at the totals, and tokens past the last document keep nothing.
    """
    assert isinstance(device, torch.device)
    if kv_lengths is not None and (counts := _counts(lengths)) != (kv_counts := _counts(kv_lengths)):
        raise ValueError(f"lengths has {counts} documents but kv_lengths has {kv_counts}")
    given = {"lengths": lengths} if kv_lengths is None else {"lengths": lengths, "kv_lengths": kv_lengths}
    if flag("check", check):
        sides = [_read(name, _filled(x)) for name, x in given.items()]
        support = _checked_documents(sides, flag("causal", causal), q_len, kv_len, device)
    else:
        totals = _documents_shape(lengths, causal, kv_lengths, q_len=q_len, kv_len=kv_len, check=False)[-2:]
        totals = integer("q_len", totals[0], 0, INDEX_LIMIT), integer("kv_len", totals[1], 0, INDEX_LIMIT)
        tensors = [integer_tensor(name, _filled(x), device, (1, 2)) for name, x in given.items()]
        support = _unread_documents(tensors, flag("causal", causal), *totals)
    return finished(support, block_size, device)


def _is_nested(lengths: Integers) -> bool:
    return isinstance(lengths, list | tuple) and len(lengths) > 0 and bool(shape_of_integers(lengths[0]))


def _counts(lengths: Integers) -> Any:
    """The number of documents, or a list of each item's."""
    if _is_nested(lengths):
        return [_counts(item) for item in lengths]
    *batch, count = shape_of_integers(lengths) or (0,)
    return [count] * batch[0] if batch else count


def _filled(lengths: Integers) -> Integers:
    """Lists of lists get empty documents, to make them equally long."""
    if not _is_nested(lengths):
        return lengths
    items = [integers("each item's lengths", item, -(2**63), 2**63 - 1) for item in lengths]
    table = np.zeros((len(items), max(map(len, items))), np.int64)
    for row, item in zip(table, items, strict=True):
        row[: len(item)] = item
    return table


def _read(name: str, lengths: Integers) -> Array:
    return integers(name, lengths, 0, INDEX_LIMIT, 2 if len(shape_of_integers(lengths)) == 2 else 1)


def _checked_documents(sides: list[Array], causal: bool, q_len: Any, kv_len: Any, device: torch.device) -> Support:
    if sides[0].ndim == 1:
        support = Support.of_documents(sides[0], sides[1] if len(sides) > 1 else None, causal)
        totals = list(support.shape)
    elif len(sides[0]) == 0:
        support = Support((0, 1, *(totals := [integer("q_len", q_len or 0), integer("kv_len", kv_len or q_len or 0)])))
    else:
        offsets = [np.concatenate([np.zeros((len(x), 1), np.int64), x.cumsum(1)], 1) for x in sides]
        for ends in (x[:, -1] for x in offsets):
            if (ends != ends[0]).any():
                raise ValueError(f"every item's documents must add up to one total, got {ends.tolist()}")
        totals, tensors = [int(offsets[side][0, -1]) for side in (0, -1)], transfer.uploaded(offsets, device)
        support = Support((len(sides[0]), 1, *totals), Sequences(tensors[0], tensors[-1], hi=0 if causal else NO_LIMIT))
    for name, stated, total in ("q_len", q_len, totals[0]), ("kv_len", kv_len, totals[1]):
        if stated is not None and integer(name, stated) != total:
            raise ValueError(f"{name} is {stated}, but the documents add up to {total}")
    return support


def _unread_documents(sides: list[Tensor], causal: bool, q_len: int, kv_len: int) -> Support:
    shape = (sides[0].shape[0], 1, q_len, kv_len) if sides[0].dim() == 2 else (q_len, kv_len)
    if 0 in shape:
        return Support(shape)
    rows = columns = _offsets(sides[0], q_len)
    if len(sides) > 1 or kv_len != q_len:  # Only then does it matter where a document that is cut off ends.
        rows, columns = rows.clamp_(max=q_len), _offsets(sides[-1], kv_len).clamp_(max=kv_len)
    return Support(shape, Sequences(rows, columns, hi=0 if causal else NO_LIMIT))


def _offsets(lengths: Tensor, total: int) -> Tensor:
    lengths = lengths if lengths.dim() == 2 else lengths[None]
    entries, count = lengths.shape
    lengths = lengths if count * total <= INDEX_LIMIT else lengths.long()
    offsets = lengths.new_zeros((entries, count + 1))
    torch.clamp(lengths, 0, total, out=offsets[:, 1:])
    return offsets.cumsum_(1)


def first_keys(counts: Array, q_len: int, kv_len: int) -> Support:
    """`j < counts[b]`, with shape `(B, 1, q_len, kv_len)`."""
    shape = len(counts), 1, q_len, kv_len
    if len(counts) == 0:
        return Support(shape)
    bounds = np.zeros((len(counts), 4), np.int64)
    bounds[:, 1], bounds[:, 3] = q_len, counts
    return Support(shape, Box(bounds))


def _unread_first_keys(counts: Tensor, q_len: int, kv_len: int) -> Support:
    shape = counts.shape[0], 1, q_len, kv_len
    if 0 in shape:
        return Support(shape)
    rows, zeros, ends = _EDGES.get((q_len, kv_len, counts.dtype, counts.device), _edges, q_len, kv_len, counts)
    return Support(shape, Sequences(rows, torch.clamp(counts.unsqueeze(1), zeros, ends).contiguous()))


def _edges(q_len: int, kv_len: int, like: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    unit = torch.arange(2, dtype=like.dtype, device=like.device)[None]
    return unit * q_len, unit * 0, unit * kv_len


def _padding_shape(lengths: Any, max_len: Any, *, kv_len: Any = None, **_: Any) -> tuple[Any, ...]:
    count = lengths.shape[0] if isinstance(lengths, Tensor) else len(lengths)
    return count, 1, max_len, max_len if kv_len is None else kv_len


@builder(_padding_shape)
def padding(
    lengths: Integers,
    max_len: int,
    *,
    kv_len: int | None = None,
    block_size: int | None = None,
    device: Device = None,
    check: bool = True,
) -> Mask:
    """Keeps `j < lengths[b]`. The shape is `(B, 1, max_len, max_len)`, or ends in `kv_len` if that is given.

    With `check=False` the host never reads the lengths, and they are clamped to the number of keys.
    """
    assert isinstance(device, torch.device)
    q_len = integer("max_len", max_len, 0, INDEX_LIMIT)
    kv_len = q_len if kv_len is None else integer("kv_len", kv_len, 0, INDEX_LIMIT)
    if flag("check", check):
        support = first_keys(integers("lengths", lengths, 0, kv_len), q_len, kv_len)
    else:
        support = _unread_first_keys(integer_tensor("lengths", lengths, device, (1,)), q_len, kv_len)
    return finished(support, block_size, device)
