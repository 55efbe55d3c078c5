"""Sequences of unequal length: packed end to end, or padded."""

from typing import Any

import numpy as np
from torch import Tensor

from sparsa.masks.arguments import Device, Integers, finished, flag, integer, integers
from sparsa.masks.mask import Mask
from sparsa.masks.tracing import builder
from sparsa.pattern.validate import INDEX_LIMIT
from sparsa.support.rules import Box
from sparsa.support.rules.base import Array
from sparsa.support.support import Support


def _documents_shape(
    lengths: Any, causal: Any = False, kv_lengths: Any = None, *, q_len: Any = None, kv_len: Any = None, **_: Any
) -> tuple[Any, Any]:
    def total(parts: Any) -> Any:
        return parts.sum().item() if isinstance(parts, Tensor) else sum(parts)

    q_len = total(lengths) if q_len is None else q_len
    if kv_len is None:
        kv_len = q_len if kv_lengths is None else total(kv_lengths)
    return q_len, kv_len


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
) -> Mask:
    """Keeps queries and keys of the same document. With `causal`, each one's last query lines up with its last key.

    `q_len` and `kv_len` state the totals, which are checked. They give the mask a shape inside `torch.compile`, where
    a tensor of lengths cannot be read.
    """
    lengths = integers("lengths", lengths, 0, INDEX_LIMIT)
    if kv_lengths is not None:
        kv_lengths = integers("kv_lengths", kv_lengths, 0, INDEX_LIMIT)
        if len(kv_lengths) != len(lengths):
            raise ValueError(f"lengths has {len(lengths)} documents but kv_lengths has {len(kv_lengths)}")
    support = Support.of_documents(lengths, kv_lengths, flag("causal", causal))
    for name, stated, total in ("q_len", q_len, support.shape[0]), ("kv_len", kv_len, support.shape[1]):
        if stated is not None and integer(name, stated) != total:
            raise ValueError(f"{name} is {stated}, but the documents add up to {total}")
    return finished(support, block_size, device)


def first_keys(counts: Array, q_len: int, kv_len: int) -> Support:
    """`j < counts[b]`, with shape `(B, 1, q_len, kv_len)`."""
    shape = len(counts), 1, q_len, kv_len
    if len(counts) == 0:
        return Support(shape)
    bounds = np.zeros((len(counts), 4), np.int64)
    bounds[:, 1], bounds[:, 3] = q_len, counts
    return Support(shape, Box(bounds))


def _padding_shape(lengths: Any, max_len: Any, *, kv_len: Any = None, **_: Any) -> tuple[Any, ...]:
    count = lengths.shape[0] if isinstance(lengths, Tensor) else len(lengths)
    return count, 1, max_len, max_len if kv_len is None else kv_len


@builder(_padding_shape)
def padding(
    lengths: Integers, max_len: int, *, kv_len: int | None = None, block_size: int | None = None, device: Device = None
) -> Mask:
    """Keeps `j < lengths[b]`. The shape is `(B, 1, max_len, max_len)`, or ends in `kv_len` if that is given."""
    q_len = integer("max_len", max_len, 0, INDEX_LIMIT)
    kv_len = q_len if kv_len is None else integer("kv_len", kv_len, 0, INDEX_LIMIT)
    return finished(first_keys(integers("lengths", lengths, 0, kv_len), q_len, kv_len), block_size, device)
