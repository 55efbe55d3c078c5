"""Where a support's rule, evaluated on the host, meets its explicit pattern, which may be on a GPU."""

import math
from collections.abc import Sequence

import numpy as np
import torch

from sparsa.pattern.pattern import Pattern, rows_of
from sparsa.pattern.retile import count_tiles
from sparsa.pattern.validate import ceil_div
from sparsa.support.rules import Band, Rule, factors
from sparsa.support.rules.base import Array
from sparsa.support.spans import Outline
from sparsa.support.tiles import FULL, SPANS, Tiles
from sparsa.support.tiling import Tiling
from sparsa.support.whole_blocks import cover_of

_MOST_BLOCKS_PLANNED_ON_HOST = 1 << 20


def planning_copy(pattern: Pattern) -> Pattern:
    """The host's copy of a pattern that came from there, else the pattern. Planning on it never waits for a GPU."""
    return pattern._host_copy or pattern


def moved(pattern: Pattern, device: torch.device) -> Pattern:
    """`pattern.to(device)`, remembering the host's copy."""
    source, result = planning_copy(pattern), pattern.to(device)
    if source.device.type == "cpu" and result.device.type != "cpu" and source.nnz <= _MOST_BLOCKS_PLANNED_ON_HOST:
        # A new wrapper, because the source holds on to the result.
        result._host_copy = result._host_copy or Pattern._wrap(source._tensors, source.shape, source.block_size)
    return result


def plannable(pattern: Pattern) -> Pattern:
    """The pattern, with a copy on the host. For callers that have had to wait for the GPU anyway."""
    if pattern.device.type not in ("cpu", "meta") and pattern.nnz <= _MOST_BLOCKS_PLANNED_ON_HOST:
        pattern._host_copy = Pattern._adopt(
            [tensor.cpu() for tensor in pattern._tensors], pattern.shape, pattern.block_size
        )
    return pattern


def never_waiting(pattern: Pattern) -> Pattern:
    """Marks a pattern that is new at every step, so that planning on it keeps to sizes that the host knows."""
    pattern._never_waits = True
    return pattern


def transposed(pattern: Pattern) -> Pattern:
    """`pattern.mT`, planned where the pattern is."""
    if pattern._never_waits:
        return never_waiting(pattern.mT)
    copy = planning_copy(pattern)
    return pattern.mT if copy is pattern else moved(copy.mT, pattern.device)


def selected(pattern: Pattern, entries: Array) -> Pattern:
    """The pattern of these flat leading entries, planned where the pattern is."""
    return moved(planning_copy(pattern)._select(torch.tensor(entries), entries.shape)[0], pattern.device)


def stacked(pattern: Pattern) -> Pattern:
    """The pattern with exactly one leading dimension."""
    return Pattern._adopt(pattern._tensors, (math.prod(pattern.shape[:-2]), *pattern.shape[-2:]), pattern.block_size)


def unstacked(pattern: Pattern, shape: Sequence[int]) -> Pattern:
    """A stacked pattern of one entry or all, in its full shape."""
    return Pattern._adopt(pattern._expanded((math.prod(shape[:-2]),))._tensors, shape, pattern.block_size)


def pattern_of(rule: Rule, explicit: Pattern | None, entries: int, rows: int, columns: int, block_size: int) -> Pattern:
    """`rule & explicit` as a stacked pattern of one entry, or all if they differ."""
    tiling = Tiling(Outline(rows, columns, Band(-rows, columns), None, rule), entries, block_size, block_size)
    count, offsets, block_columns, kinds, bitmaps = tiling.listing(
        None if explicit is None else planning_copy(explicit)
    )
    tensors = [torch.from_numpy(array) for array in (offsets, block_columns, np.maximum(kinds, FULL), bitmaps)]
    pattern = Pattern._from_csr(tensors[0], tensors[1], (count, rows, columns), block_size, *tensors[2:])
    return pattern if explicit is None else pattern.to(explicit.device)


def _is_band(outline: Outline) -> bool:
    return outline.spans is None and not factors(outline.rest)


def _keeps_everything(outline: Outline) -> bool:
    return _is_band(outline) and outline.band.lo <= 1 - outline.rows and outline.band.hi >= outline.columns - 1


def tile_count(outline: Outline, explicit: Pattern | None, entries: int, height: int, width: int) -> int:
    """See `Support.tile_count`."""
    if entries * outline.rows * outline.columns == 0:
        return 0
    if explicit is None:
        return Tiling(outline, entries, height, width).tile_count()
    pattern = planning_copy(explicit)
    own_entries, size = math.prod(pattern.shape[:-2]), pattern.block_size
    if pattern.device.type == "cpu" or pattern._bitmaps.shape[0] or size < 16:
        count = count_tiles(pattern, height, width)
    elif pattern._never_waits:
        # Merging blocks would wait for the GPU. Counting a tile for each makes larger tiles look no cheaper.
        count = pattern.nnz * ceil_div(size, height) * ceil_div(size, width)
    else:
        # Counting would wait for the GPU, so take the blocks to be spread at random.
        density = pattern.nnz / (own_entries * math.prod(pattern._grid))
        occupancy = 1 - (1 - density) ** (ceil_div(height, size) * ceil_div(width, size))
        count = round(occupancy * own_entries * ceil_div(outline.rows, height) * ceil_div(outline.columns, width))
    count *= entries // own_entries
    return count if _keeps_everything(outline) else min(count, Tiling(outline, entries, height, width).tile_count())


def tiles_of(outline: Outline, explicit: Pattern | None, entries: int, height: int, width: int) -> Tiles:
    """See `Support.tiles`."""
    if explicit is None:
        return Tiling(outline, entries, height, width).tiles()
    pattern = planning_copy(explicit)
    stays = pattern.device.type != "cpu"
    if _keeps_everything(outline):
        stays |= height == width == pattern.block_size
    else:
        stays &= _is_band(outline) and pattern._bitmaps.shape[0] == 0
    if stays:
        return banded_tiles(pattern, outline.band, entries, height, width)
    tiles = Tiling(outline, entries, height, width).tiles(pattern)
    return Tiles(*(field.to(pattern.device) if isinstance(field, torch.Tensor) else field for field in tiles))  # type: ignore[arg-type]


def banded_tiles(pattern: Pattern, band: Band, entries: int, height: int, width: int) -> Tiles:
    """All the pattern's tiles, on its device. Those outside the band stay: dropping them would wait for a GPU."""
    rows, columns = pattern.shape[-2:]
    offsets, tile_columns, kinds, bitmaps = cover_of(pattern, height, width)
    count, cut = tile_columns.shape[0], None
    if columns % width:
        cut = tile_columns == columns // width
    if band.lo > 1 - rows or band.hi < columns - 1:
        diagonal = tile_columns.long() * width - rows_of(offsets, count) % max(1, ceil_div(rows, height)) * height
        outside = (diagonal < band.lo + height - 1) | (diagonal > band.hi - width + 1)
        cut = outside if cut is None else cut | outside
    if cut is not None:
        kinds = kinds.masked_fill(cut & (kinds == FULL), SPANS)
    if math.prod(pattern.shape[:-2]) != entries:
        if pattern._never_waits:  # Each copy would carry the unused tiles of `cut_without_waiting` along.
            count = int(offsets[-1]) if any(length % pattern.block_size for length in (rows, columns)) else count
            tile_columns, kinds = tile_columns[:count], kinds[:count]
        starts = torch.arange(entries, dtype=torch.int32, device=offsets.device)[:, None] * count + offsets[:-1]
        offsets = torch.nn.functional.pad(starts.flatten(), (0, 1), value=count * entries)
        tile_columns, kinds = tile_columns.repeat(entries), kinds.repeat(entries)
    return Tiles(height, width, offsets, tile_columns, kinds, bitmaps, (band.lo, band.hi), None)
