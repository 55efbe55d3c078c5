"""The schedule of any mask, as a table: its tiles, and its items with the longest first.

An item is `(tile row, first tile, tiles, slot)`, and a split row is `(tile row, first slot, splits, 0)`.
"""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from sparsa.kernels.attention.triton.schedule import Demand, Schedule, longest_item, section_of, with_walk
from sparsa.pattern.validate import ceil_div
from sparsa.runtime.env import is_capturing
from sparsa.runtime.tables import derived
from sparsa.support.support import Support
from sparsa.support.tiles import SPANS, Tiles


@derived
def listed_schedule(support: Support, demand: Demand, device: torch.device) -> Schedule:
    side = support.mT if demand.transposed else support
    tiles, (rows, columns) = side.tiles(demand.height, demand.width), side.shape[-2:]
    entries, count = support.entries, tiles.columns.shape[0]
    limit = longest_item(demand, count)
    if tiles.row_offsets.is_cpu or not _must_not_wait(support):
        items, split_rows = _split_long_rows(tiles.row_offsets.cpu().numpy(), limit)
        longest, slots = int(items[:, 2].max()), int(split_rows[:, 2].sum())
    else:
        items, split_rows = _split_all_rows(tiles.row_offsets, count, limit)
        longest, slots = ceil_div(count, len(items)), len(items) if len(split_rows) else 0
    section, entries_per_section = section_of(demand, count // entries, longest)
    items = longest_first(items, ceil_div(rows, demand.height) * entries_per_section, by_class=support.explicit is None)
    table, (_, split_rows_at, tiles_at, bitmaps_at, spans_at) = _pack(items, split_rows, tiles, columns, device)
    is_banded = tiles.band[0] > 1 - rows or tiles.band[1] < columns - 1
    return with_walk(
        demand, (rows, columns), tiles.band, len(items), slots, len(split_rows), section,
        table=table, split_rows_at=split_rows_at, tiles_at=tiles_at, bitmaps_at=bitmaps_at,
        spans_at=-1 if tiles.spans is None else spans_at,
        span_stride=0 if tiles.spans is None or len(tiles.spans) == 1 else 2 * rows,
    )._replace(plain=not is_banded and tiles.spans is None and tiles.bitmaps.shape[0] == 0)  # fmt: skip


def _must_not_wait(support: Support) -> bool:
    return is_capturing() or (support.explicit is not None and support.explicit._never_waits)


def _split_long_rows(offsets: Any, limit: int) -> tuple[Any, Any]:
    """Items and split rows, on the host. Rows of more than `limit` tiles are split evenly."""
    counts = offsets[1:] - offsets[:-1]
    items = np.empty((len(counts), 4), np.int32)
    items[:, 0], items[:, 1], items[:, 2], items[:, 3] = np.arange(len(counts)), offsets[:-1], counts, -1
    if counts.min() == 0:
        items[counts == 0, 1:3] = offsets[-1], 1
    if counts.max() <= limit:
        return items, items[:0]
    long = np.flatnonzero(counts > limit)
    splits = -(-counts[long].astype(np.int64) // limit)
    first_slots, slots = splits.cumsum() - splits, np.arange(splits.sum())
    row, parts, part = long.repeat(splits), splits.repeat(splits), slots - first_slots.repeat(splits)
    start, stop = counts[row] * part // parts, counts[row] * (part + 1) // parts
    cut = np.stack([row, offsets[row] + start, stop - start, slots], 1)
    split_rows = np.stack([long, first_slots, splits, 0 * splits], 1)
    return np.concatenate([cut, items[counts <= limit]], dtype=np.int32), split_rows.astype(np.int32)


def _split_all_rows(offsets: Tensor, count: int, limit: int) -> tuple[Tensor, Tensor]:
    """Items and split rows whose number follows from the shapes, so that the GPU is not waited for."""
    rows = torch.arange(len(offsets) - 1, device=offsets.device)
    splits = max(1, ceil_div(count, len(rows) * limit))
    edges = offsets[:-1, None] + offsets.diff()[:, None] * torch.arange(splits + 1, device=offsets.device) // splits
    first, tiles = edges[:, :-1].flatten(), edges.diff().flatten()
    slots = torch.arange(len(first), device=offsets.device)
    columns = slots // splits, first.masked_fill(tiles == 0, count), tiles.clamp(min=1)
    items = torch.stack([*columns, slots if splits > 1 else torch.full_like(slots, -1)], 1).int()
    split_rows = torch.stack([rows, rows * splits, torch.full_like(rows, splits), rows], 1).int()
    return items, split_rows if splits > 1 else split_rows[:0]


def longest_first(items: Any, rows_per_section: int, by_class: bool) -> Any:
    """Longest first in each section.

    Neighbouring rows of a structured mask share their keys, so there only lengths a factor of two apart change places.
    """
    rows_per_section = min(rows_per_section, 2**31 - 1)
    if isinstance(items, Tensor):
        return items[(((items[:, 0] // rows_per_section).long() << 32) - items[:, 2]).argsort(stable=True)]
    lengths = np.frexp(items[:, 2])[1] if by_class else items[:, 2]
    return items[np.lexsort((-lengths, items[:, 0] // rows_per_section))]


def _pack(items: Any, split_rows: Any, tiles: Tiles, columns: int, device: torch.device) -> tuple[Tensor, list[int]]:
    """One int32 table on `device`, and where the items, split rows, tiles, bitmaps and spans start in it."""
    beyond, count = ceil_div(columns, tiles.width), tiles.columns.shape[0]
    spans = () if tiles.spans is None else (tiles.spans,)
    starts = [0, 4 * len(items), 4 * (len(items) + len(split_rows))]
    starts.append(starts[2] + 2 * (count + 1))
    starts.append(starts[3] + tiles.bitmaps.numel())
    if not tiles.columns.is_cpu:
        pairs = torch.stack([F.pad(tiles.columns, (0, 1), value=beyond), F.pad(tiles.kinds, (0, 1), value=SPANS)], 1)
        parts = (torch.as_tensor(items), torch.as_tensor(split_rows), pairs, tiles.bitmaps, *spans)
        return torch.cat([part.flatten().to(device) for part in parts]), starts
    size = starts[4] + sum(part.numel() for part in spans)
    staging = torch.empty(size, dtype=torch.int32, device="cpu", pin_memory=device.type == "cuda")
    table = staging.numpy()
    table[: starts[1]], table[starts[1] : starts[2]] = items.ravel(), split_rows.ravel()
    listed = table[starts[2] : starts[3]].reshape(-1, 2)
    listed[:-1, 0], listed[:-1, 1], listed[-1] = tiles.columns.numpy(), tiles.kinds.numpy(), (beyond, SPANS)
    table[starts[3] : starts[4]] = tiles.bitmaps.numpy().ravel()
    for part in spans:
        table[starts[4] :] = part.numpy().ravel()
    return staging.to(device, non_blocking=True), starts
