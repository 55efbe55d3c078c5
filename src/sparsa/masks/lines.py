"""Whole rows, columns and diagonals. Leading dimensions of the indices become those of the mask."""

from typing import Any

import numpy as np
import torch

from sparsa.masks.arguments import (
    Device,
    Integers,
    both_lengths,
    finished,
    flag,
    integer,
    integers,
    plain_shape,
    shape_of_integers,
)
from sparsa.masks.mask import Mask
from sparsa.masks.tracing import builder
from sparsa.masks.windows import causal_support, window_support
from sparsa.pattern.validate import INDEX_LIMIT
from sparsa.support.rules import Lines
from sparsa.support.rules.base import Array
from sparsa.support.support import Support


def lines_support(indices: Array, direction: int, q_len: int, kv_len: int) -> Support:
    """The lines at raw `indices` `(*lead, count)`."""
    shape = (*indices.shape[:-1], q_len, kv_len)
    if indices.size == 0:
        return ~Support(shape)
    return Support(shape, Lines(indices.reshape(-1, indices.shape[-1]), direction))


def _global_support(name: str, indices: Integers, q_len: int, kv_len: int) -> Support:
    columns = integers(name, indices, 0, kv_len - 1, None)
    keys = lines_support(columns, Lines.COLUMNS, q_len, kv_len)
    if columns.size == 0 or columns.flat[columns.argmax()] < kv_len - q_len:  # `max` takes five times as long.
        return keys
    rows = columns - (kv_len - q_len)
    # Tokens before the first query are moved past the last one, where they match nothing.
    return keys | lines_support(np.where(rows < 0, q_len, rows), Lines.ROWS, q_len, kv_len)


def _global_shape(q_len: Any, indices: Any, **keywords: Any) -> tuple[Any, ...]:
    return *shape_of_integers(indices)[:-1], *plain_shape(q_len, **keywords)


@builder(_global_shape)
def global_tokens(
    q_len: int, indices: Integers, *, kv_len: int | None = None, block_size: int | None = None, device: Device = None
) -> Mask:
    """Keeps entries whose `i` or `j` is in `indices`: those tokens see all others and are seen by them."""
    return finished(_global_support("indices", indices, *both_lengths(q_len, kv_len)), block_size, device)


@builder(lambda q_len, window, global_indices=(), **keywords: _global_shape(q_len, global_indices, **keywords))
def longformer(
    q_len: int,
    window: int,
    global_indices: Integers = (),
    *,
    step: int = 1,
    kv_len: int | None = None,
    block_size: int | None = None,
    device: Device = None,
) -> Mask:
    """Keeps `window` keys on each side of the query, `step` apart, and the rows and columns of `global_indices`."""
    lengths, step = both_lengths(q_len, kv_len), integer("step", step, 1, INDEX_LIMIT)
    reach = integer("window", window) * step
    support = window_support(*lengths, reach, reach, step) | _global_support("global_indices", global_indices, *lengths)
    return finished(support, block_size, device)


def _vertical_slash_shape(q_len: Any, verticals: Any, slashes: Any, **keywords: Any) -> tuple[Any, ...]:
    lead = torch.broadcast_shapes(shape_of_integers(verticals)[:-1], shape_of_integers(slashes)[:-1])
    return *lead, *plain_shape(q_len, **keywords)


@builder(_vertical_slash_shape)
def vertical_slash(
    q_len: int,
    verticals: Integers,
    slashes: Integers,
    *,
    causal: bool = True,
    kv_len: int | None = None,
    block_size: int | None = None,
    device: Device = None,
) -> Mask:
    """Keeps entries whose `j` is in `verticals` or whose `i - j` is in `slashes`; with `causal`, only if `j <= i`."""
    q_len, kv_len = both_lengths(q_len, kv_len)
    columns = integers("verticals", verticals, 0, kv_len - 1, None)
    diagonals = kv_len - q_len - integers("slashes", slashes, 1 - q_len, kv_len - 1, None)
    support = lines_support(columns, Lines.COLUMNS, q_len, kv_len)
    support |= lines_support(diagonals, Lines.DIAGONALS, q_len, kv_len)
    return finished(support & causal_support(q_len, kv_len) if flag("causal", causal) else support, block_size, device)
