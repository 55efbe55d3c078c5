"""Every kind of mask as plain tensors, which is how one crosses `torch.library`, and the way back to a `Support`."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from sparsa.pattern import Pattern, bitmaps
from sparsa.pattern.pattern import as_blocks
from sparsa.pattern.validate import ceil_div
from sparsa.runtime.env import is_capturing
from sparsa.runtime.tables import tables_of
from sparsa.support.rules import Sequences, factors
from sparsa.support.rules.sequences import NO_LIMIT
from sparsa.support.support import Support

_WINDOWS = {"documents": (-NO_LIMIT, NO_LIMIT), "causal_documents": (-NO_LIMIT, 0)}
JAGGED = (*_WINDOWS, "windowed_documents")
_DENSE_BLOCK_SIZE = 64


class MaskSource(NamedTuple):
    """A mask of one `kind`, which says what `tensors` holds.

    - "none": nothing.
    - "support": those of a `Support`.
    - "pattern": those of a `Pattern`.
    - "true_entries": those of a `Pattern`, then bool values.
    - "dense": one bool tensor, whose last two dimensions may be 1.
    - "documents", "causal_documents": the offsets of the sequences of `q`, `k` and `v`, then those of `q` again if
      they must equal the keys'.
    - "windowed_documents": the same offsets. `shape` is the `window_of` a band.
    - "masked_documents": the same offsets, then the tensors of the band's `Support`, which a traced call cannot read.
    """

    kind: str
    tensors: list[Tensor]
    shape: list[int]  # of the support or the pattern
    block_size: int = 0
    last_diagonal: int | None = None  # if given, only `j - i <= last_diagonal` is kept

    @property
    def offsets(self) -> list[Tensor]:
        """A jagged batch's offsets, or none."""
        return self.tensors if self.kind in JAGGED else self.tensors[:-5] if self.kind == "masked_documents" else []

    def support(self, q_len: int, kv_len: int) -> Support:
        """The entries that take part. Bool values, and offsets that are new, are read, which waits for a GPU."""
        if self.kind == "none":
            return Support.up_to(q_len, kv_len, kv_len if self.last_diagonal is None else self.last_diagonal)
        if self.kind == "support":
            support = Support.from_tensors(self.tensors, tuple(self.shape))
        elif self.kind == "dense":
            support = Support.of(_broadcast_entries(self.tensors[0], q_len, kv_len))
        elif self.kind in JAGGED:
            support = _sequences(self.tensors, q_len, kv_len, *_WINDOWS.get(self.kind, self.shape))
        elif self.kind == "masked_documents":
            window = window_of(Support.from_tensors(self.tensors[-5:], self.shape))
            support = _sequences(self.tensors[:-5], q_len, kv_len, *window)
        else:
            pattern = Pattern._from_tensors(self.tensors[:4], self.shape, self.block_size)
            support = Support.of(pattern if self.kind == "pattern" else _true_entries(pattern, self.tensors[4]))
        return support if self.last_diagonal is None else up_to_diagonal(support, self.last_diagonal)


def source_of(mask: Support | MaskSource) -> MaskSource:
    if isinstance(mask, MaskSource):
        return mask
    return MaskSource("support", list(mask.to_tensors(torch.device("cpu"))), list(mask.shape))


def up_to_diagonal(support: Support, diagonal: int) -> Support:
    """The part of `support` where `j - i <= diagonal`."""
    q_len, kv_len = support.shape[-2:]
    band = Support.up_to(q_len, kv_len, diagonal)
    if support.diagonals() is not None:  # It needs no tables, and a new length would have to look for them.
        return support & band
    return support._cached(("up to diagonal", diagonal), lambda: support & band)


def _broadcast_entries(mask: Tensor, q_len: int, kv_len: int) -> Pattern:
    """A broadcast dimension is expanded to one block only, so a mask over keys alone never becomes `Lq x Lk`."""
    size, lead = _DENSE_BLOCK_SIZE, mask.shape[:-2]
    compact = mask.expand(*lead, *(size if length == 1 else length for length in mask.shape[-2:]))
    height, width = (ceil_div(length, size) for length in compact.shape[-2:])
    blocks = as_blocks(compact, size).view(math.prod(lead), height, size, width, size)
    layout = blocks.any(-1).any(-2).expand(-1, ceil_div(q_len, size), ceil_div(kv_len, size))
    entry, row, column = layout.nonzero(as_tuple=True)
    return Pattern._from_blocks(
        entry * layout.shape[1] + row,
        column,
        (*lead, q_len, kv_len),
        size,
        lambda part: bitmaps.pack(blocks[entry[part], row[part] % height, :, column[part] % width]),
    )


def _true_entries(pattern: Pattern, values: Tensor) -> Pattern:
    """`values` is `(*batch, nnz, b, b)`; the batch dimensions become leading ones."""
    batch, size = values.shape[:-3], pattern.block_size
    if not batch and size == 1 and bool(values.all()):
        return pattern
    starts = torch.arange(math.prod(batch), device=pattern.device) * (pattern.row_offsets.shape[0] - 1)
    rows, columns = (starts[:, None] + pattern._rows()).flatten(), pattern.column_indices.long().repeat(len(starts))
    blocks = values.flatten(0, -3)
    if size == 1:
        kept = blocks.flatten().nonzero()[:, 0]
        return Pattern._from_blocks(rows[kept], columns[kept], (*batch, *pattern.shape), 1)
    return Pattern._from_blocks(rows, columns, (*batch, *pattern.shape), size, lambda part: bitmaps.pack(blocks[part]))


def window_of(support: Support) -> list[int]:
    """A plain band's first and last diagonal, counted from the one through its last query and key."""
    if (band := support.diagonals()) is None or band[2] != 1:
        raise ValueError(
            "a Mask for a jagged batch must be a plain band, such as sliding_window or causal, "
            f"got another kind with shape {tuple(support.shape)}"
        )
    if not factors(support.rule):
        return [-NO_LIMIT, NO_LIMIT]
    shift = support.shape[-1] - support.shape[-2]
    return [min(max(diagonal - shift, -NO_LIMIT), NO_LIMIT) for diagonal in band[:2]]


def _sequences(offsets: Sequence[Tensor], q_len: int, kv_len: int, lo: int, hi: int) -> Support:
    """A jagged batch's support. It reads the offsets themselves, so it must not outlive the call."""
    if offsets[0].is_cpu:
        of_queries, of_keys = _checked_offsets(offsets, q_len, kv_len)
        is_whole = (of_queries[0], of_queries[-1], of_keys[0], of_keys[-1]) == (0, q_len, 0, kv_len)
        if is_whole and lo == -NO_LIMIT and hi in (0, NO_LIMIT):  # As numbers, it finds the tables of the last call.
            return Support.of_documents(np.diff(of_queries), np.diff(of_keys), hi == 0)
    elif not is_capturing():  # Checking waits for the GPU, so only new offsets are checked. Kernels clamp any others.
        tables = tables_of(*{id(x): x for x in offsets}.values())
        tables.get((q_len, kv_len, *map(id, offsets)), lambda: bool(_checked_offsets(offsets, q_len, kv_len)))
    rows = _as_row(offsets[0])
    return Support((q_len, kv_len), Sequences(rows, rows if offsets[1] is offsets[0] else _as_row(offsets[1]), lo, hi))


def _as_row(offsets: Tensor) -> Tensor:
    return (offsets.contiguous() if offsets.dtype in (torch.int32, torch.int64) else offsets.long())[None]


def _checked_offsets(offsets: Sequence[Tensor], q_len: int, kv_len: int) -> tuple[list[int], list[int]]:
    distinct = {id(x): x for x in offsets}
    read = {key: x.tolist() for key, x in distinct.items()}
    of_queries, of_keys, of_values, *aligned = (read[id(x)] for x in offsets)
    for name, bounds, length in (("q", of_queries, q_len), ("k", of_keys, kv_len)):
        if bounds[0] < 0 or bounds[-1] > length or bounds != sorted(bounds):
            raise ValueError(f"{name}'s offsets must rise from 0 to at most its {length} tokens, got {bounds}")
    if of_values != of_keys:
        raise ValueError(f"k and v must have the same offsets, got {of_keys} and {of_values}")
    if aligned and (of_queries != of_keys or q_len != kv_len):
        raise ValueError(f"with alibi_slopes, q and k must have the same offsets, got {of_queries} and {of_keys}")
    return of_queries, of_keys
