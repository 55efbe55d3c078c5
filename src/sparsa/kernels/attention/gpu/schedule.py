"""Turns a mask's tiles into work items: long rows cut into pieces, longest first, in an order that suits the L2 cache.

An item is `(tile row, first tile, tiles, slot)`, and runs once for each (batch, head) that shares its mask entry: its
repeats. A piece of a cut row writes to a scratch slot, and a merge `(tile row, first slot, pieces, 0)` joins them.
An empty row becomes one tile past the last column, so that no kernel needs a case for it.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from sparsa.kernels.attention.gpu.arguments import opaque
from sparsa.pattern.support import Support
from sparsa.pattern.tiles import NEVER_WAIT, SPANS, Tiles
from sparsa.pattern.validate import ceil_div
from sparsa.runtime.lifetime import is_capturing
from sparsa.runtime.torch_private.streams import stream_handle

_CACHED_BYTES = 20 << 20  # of a 50 MB L2 whose two halves each keep their own copy
_SHORTEST_PIECE = 512  # columns; below that, merging costs more than the balance gains


class Demand(NamedTuple):
    """What a kernel asks of a schedule."""

    transposed: bool
    height: int
    width: int
    gather: int  # tiles that one step takes together
    processors: int  # programs that run at once
    pieces: int  # for each of them, at least
    batch: int
    heads: int  # for which items run; each serves `members` query heads
    members: int
    group: int  # query heads per key head
    mask_lead: tuple[int, int]
    head_bytes: int  # that all of one head's items read between them


class Walk(NamedTuple):
    """A schedule as kernels read it. The numbers are opaque; those named `_at` are places in `table`."""

    table: Tensor
    programs: int
    items: int
    section: int  # repeats of an item that run side by side
    heads_per_entry: int
    mask_heads: int
    members: int
    group: int
    tile_rows: int
    rows: int
    columns: int
    band_lo: int
    band_hi: int
    slots: int
    merges: int
    merges_at: int
    tiles_at: int  # (column, kind) pairs
    bitmaps_at: int
    spans_at: int  # negative when there are none
    span_stride: int


class Schedule(NamedTuple):
    walk: Walk
    programs: int
    slots: int  # over all repeats
    merges: int  # over all repeats
    plain: bool  # whether every entry of every tile takes part, up to the last column
    streams: set[int]  # that the allocator knows to read the table, which may be dropped while they still do


def schedule_for(support: Support, demand: Demand, device: torch.device) -> Schedule:
    """The schedule, built once for each mask and safe to read on the current stream."""
    schedule = support.cached((demand, device), lambda: _build(support, demand, device), device)
    stream = stream_handle(device)
    if stream not in schedule.streams and not is_capturing():
        schedule.walk.table.record_stream(torch.cuda.current_stream(device))
        schedule.streams.add(stream)
    return schedule


def _build(support: Support, demand: Demand, device: torch.device) -> Schedule:
    side = support.mT if demand.transposed else support
    tiles, (rows, columns) = side.tiles(demand.height, demand.width), side.shape[-2:]
    entries, tile_rows = support.entries, ceil_div(rows, demand.height)
    repeats, count = demand.batch * demand.heads // entries, tiles.columns.shape[0]
    share = count * repeats // (demand.processors * demand.pieces)
    limit = (
        ceil_div(max(share, ceil_div(_SHORTEST_PIECE, demand.width * demand.members)), demand.gather) * demand.gather
    )
    if tiles.row_offsets.is_cpu or not _must_not_wait(support):
        items, merges = _cut_long_rows(tiles.row_offsets.cpu().numpy(), limit)
        longest, slots = int(items[:, 2].max()), int(merges[:, 2].sum())
    else:
        items, merges = _cut_all_rows(tiles.row_offsets, count, limit)
        longest, slots = ceil_div(count, len(items)), len(items) if len(merges) else 0
    section, entries_per_section = _section(demand, repeats, count / entries, longest)
    items = _ordered(items, tile_rows * entries_per_section, by_class=support.explicit is None)
    table, (_, merges_at, tiles_at, bitmaps_at, spans_at) = _pack(items, merges, tiles, columns, device)
    numbers = opaque(
        len(items) * repeats, len(items), section, demand.heads // demand.mask_lead[1], demand.mask_lead[1],
        demand.members, demand.group, tile_rows, rows, columns, *tiles.band, slots, len(merges), merges_at, tiles_at,
        bitmaps_at, -1 if tiles.spans is None else spans_at,
        0 if tiles.spans is None or len(tiles.spans) == 1 else 2 * rows,
    )  # fmt: skip
    banded = tiles.band[0] > 1 - rows or tiles.band[1] < columns - 1
    plain = not banded and tiles.spans is None and tiles.bitmaps.shape[0] == 0
    streams = {stream_handle(device)}
    return Schedule(Walk(table, *numbers), len(items) * repeats, slots * repeats, len(merges) * repeats, plain, streams)


def _must_not_wait(support: Support) -> bool:
    return is_capturing() or (support.explicit is not None and NEVER_WAIT in support.explicit._derived)


def _cut_long_rows(offsets: Any, limit: int) -> tuple[Any, Any]:
    """Items and merges, on the host. Rows of more than `limit` tiles are cut into equal pieces."""
    counts = offsets[1:] - offsets[:-1]
    items = np.empty((len(counts), 4), np.int32)
    items[:, 0], items[:, 1], items[:, 2], items[:, 3] = np.arange(len(counts)), offsets[:-1], counts, -1
    if counts.min() == 0:
        items[counts == 0, 1:3] = offsets[-1], 1
    if counts.max() <= limit:
        return items, items[:0]
    long = np.flatnonzero(counts > limit)
    pieces = -(-counts[long].astype(np.int64) // limit)
    first_slots, slots = pieces.cumsum() - pieces, np.arange(pieces.sum())
    row, parts, part = long.repeat(pieces), pieces.repeat(pieces), slots - first_slots.repeat(pieces)
    start, stop = counts[row] * part // parts, counts[row] * (part + 1) // parts
    cut = np.stack([row, offsets[row] + start, stop - start, slots], 1)
    merges = np.stack([long, first_slots, pieces, 0 * pieces], 1)
    return np.concatenate([cut, items[counts <= limit]], dtype=np.int32), merges.astype(np.int32)


def _cut_all_rows(offsets: Tensor, count: int, limit: int) -> tuple[Tensor, Tensor]:
    """Items and merges whose number follows from the shapes, so that the GPU is not waited for."""
    rows = torch.arange(len(offsets) - 1, device=offsets.device)
    pieces = max(1, ceil_div(count, len(rows) * limit))
    edges = offsets[:-1, None] + offsets.diff()[:, None] * torch.arange(pieces + 1, device=offsets.device) // pieces
    first, tiles = edges[:, :-1].flatten(), edges.diff().flatten()
    slots = torch.arange(len(first), device=offsets.device)
    columns = slots // pieces, first.masked_fill(tiles == 0, count), tiles.clamp(min=1)
    items = torch.stack([*columns, slots if pieces > 1 else torch.full_like(slots, -1)], 1).int()
    merges = torch.stack([rows, rows * pieces, torch.full_like(rows, pieces), rows], 1).int()
    return items, merges if pieces > 1 else merges[:0]


def _section(demand: Demand, repeats: int, tiles_per_entry: float, longest: int) -> tuple[int, int]:
    """How many repeats, and how many entries, run side by side.

    As many heads as the cache holds, but enough that the last section can hide its longest item.
    """
    balanced = 1.5 * longest * demand.processors / max(1, tiles_per_entry)
    wanted = max(1, _CACHED_BYTES // demand.head_bytes, round(balanced))
    section = next(size for size in range(min(wanted, repeats), 0, -1) if repeats % size == 0)
    return section, max(1, wanted // section)


def _ordered(items: Any, rows_per_section: int, by_class: bool) -> Any:
    """Longest first in each section.

    Neighbouring rows of a structured mask share their keys, so there only lengths a factor of two apart change places.
    """
    rows_per_section = min(rows_per_section, 2**31 - 1)
    if isinstance(items, Tensor):
        return items[(((items[:, 0] // rows_per_section).long() << 32) - items[:, 2]).argsort(stable=True)]
    lengths = np.frexp(items[:, 2])[1] if by_class else items[:, 2]
    return items[np.lexsort((-lengths, items[:, 0] // rows_per_section))]


def _pack(items: Any, merges: Any, tiles: Tiles, columns: int, device: torch.device) -> tuple[Tensor, list[int]]:
    """One int32 table on `device`, and where the items, merges, tiles, bitmaps and spans start in it."""
    beyond, count = ceil_div(columns, tiles.width), tiles.columns.shape[0]
    spans = () if tiles.spans is None else (tiles.spans,)
    starts = [0, 4 * len(items), 4 * (len(items) + len(merges))]
    starts.append(starts[2] + 2 * (count + 1))
    starts.append(starts[3] + tiles.bitmaps.numel())
    if not tiles.columns.is_cpu:
        pairs = torch.stack([F.pad(tiles.columns, (0, 1), value=beyond), F.pad(tiles.kinds, (0, 1), value=SPANS)], 1)
        parts = (torch.as_tensor(items), torch.as_tensor(merges), pairs, tiles.bitmaps, *spans)
        return torch.cat([part.flatten().to(device) for part in parts]), starts
    size = starts[4] + sum(part.numel() for part in spans)
    staging = torch.empty(size, dtype=torch.int32, device="cpu", pin_memory=device.type == "cuda")
    table = staging.numpy()
    table[: starts[1]], table[starts[1] : starts[2]] = items.ravel(), merges.ravel()
    listed = table[starts[2] : starts[3]].reshape(-1, 2)
    listed[:-1, 0], listed[:-1, 1], listed[-1] = tiles.columns.numpy(), tiles.kinds.numpy(), (beyond, SPANS)
    table[starts[3] : starts[4]] = tiles.bitmaps.numpy().ravel()
    for part in spans:
        table[starts[4] :] = part.numpy().ravel()
    return staging.to(device, non_blocking=True), starts
