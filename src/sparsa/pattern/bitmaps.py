"""Packed bitmaps: int32 words `(count, height, ceil(width / 32))`, column `c` at bit `c % 32` of word `c // 32`."""

from collections.abc import Iterator

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from sparsa.runtime.torch_private.interception import is_eager

FULL = -1
_CHUNK_ELEMENTS = 1 << 24


def word_count(width: int) -> int:
    return (width + 31) // 32


def chunks(count: int, elements_each: int) -> Iterator[slice]:
    """Slices of `range(count)` that keep temporaries to some tens of megabytes."""
    step = max(1, _CHUNK_ELEMENTS // max(1, elements_each))
    return (slice(start, min(start + step, count)) for start in range(0, count, step))


def no_bitmaps(height: int, width: int, device: torch.device) -> Tensor:
    return torch.empty(0, height, word_count(width), dtype=torch.int32, device=device)


def pack(bits: Tensor) -> Tensor:
    """Packs the last dimension of a bool tensor into words."""
    words = word_count(bits.shape[-1])
    bits = F.pad(bits, (0, 32 * words - bits.shape[-1])).contiguous()
    if is_eager(bits) and bits.is_cpu and bits.numel():
        return torch.from_numpy(np.packbits(bits.numpy(), axis=-1, bitorder="little").view(np.int32))
    shifts = torch.arange(32, dtype=torch.int32, device=bits.device)
    return (bits.unflatten(-1, (words, 32)).int() << shifts).sum(-1, dtype=torch.int32)


def unpack(words: Tensor, width: int) -> Tensor:
    """The inverse of `pack`."""
    shifts = torch.arange(8, dtype=torch.uint8, device=words.device)
    octets = words.reshape(-1).contiguous().view(torch.uint8).view(*words.shape[:-1], 4 * words.shape[-1])
    return (octets[..., : (width + 7) // 8, None] >> shifts & 1).bool().flatten(-2)[..., :width]


def rectangles(rows: Tensor, columns: Tensor, height: int, width: int) -> Tensor:
    """Bitmaps whose first `rows[n]` rows and `columns[n]` columns are set."""
    starts = torch.arange(0, width, 32, device=rows.device)
    filled = (columns.clamp(max=width)[:, None] - starts).clamp(0, 32)
    row_words = ((1 << filled.long()) - 1).int()
    return row_words[:, None, :] * (torch.arange(height, device=rows.device) < rows[:, None])[:, :, None]


def deduplicate(words: Tensor) -> tuple[Tensor, Tensor]:
    """The distinct bitmaps, and each input's index among them."""
    count = words.shape[0]
    if count == 0:
        return words, torch.zeros(0, dtype=torch.int64, device=words.device)
    flat = words.reshape(count, -1)
    # Sorting hashes is far quicker than sorting rows; a collision is caught below.
    weights = np.random.default_rng(0).integers(-(2**63), 2**63, flat.shape[1], dtype=np.int64) | 1
    multipliers = torch.from_numpy(weights).to(words.device)
    hashes = torch.cat([(flat[part].long() * multipliers).sum(1) for part in chunks(count, 4 * flat.shape[1])])
    distinct, ids = torch.unique(hashes, return_inverse=True)
    example = torch.zeros_like(distinct).scatter_reduce_(0, ids, torch.arange(count, device=words.device), "amax")
    table = words[example]
    if all(torch.equal(table[ids[part]], words[part]) for part in chunks(count, flat.shape[1])):
        return table, ids
    table, ids = torch.unique(words, dim=0, return_inverse=True)
    return table, ids


def transpose(words: Tensor, width: int) -> Tensor:
    """The bitmaps of the transposed blocks."""
    count, height, _ = words.shape
    parts = [pack(unpack(words[part], width).mT) for part in chunks(count, 4 * height * max(width, 32))]
    return torch.cat([no_bitmaps(width, height, words.device), *parts])


class BitmapPool:
    """Classifies tiles as empty, full or partial, a chunk at a time, and keeps each distinct partial bitmap once."""

    def __init__(self, height: int, width: int, device: torch.device) -> None:
        self._height, self._width = height, width
        self._tables = [no_bitmaps(height, width, device)]
        self._size = 0

    def add(self, words: Tensor, rows_left: Tensor, columns_left: Tensor) -> tuple[Tensor, Tensor]:
        """Provisional ids, and which tiles hold anything. Bits past the rows and columns left in the shape are cut."""
        inside = rectangles(rows_left, columns_left, self._height, self._width)
        words = words & inside
        occupied = words.flatten(1).ne(0).any(1)
        partial = occupied & (words != inside).flatten(1).any(1)
        table, table_ids = deduplicate(words[partial])
        ids = torch.full_like(partial, FULL, dtype=torch.int64)
        ids[partial] = table_ids + self._size
        self._tables.append(table)
        self._size += table.shape[0]
        return ids, occupied

    def finish(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        """Final int32 ids for provisional ones, and the table that they index."""
        table = torch.cat(self._tables)
        if len(self._tables) > 2:
            table, renamed = deduplicate(table)
            ids = F.pad(renamed, (0, 1), value=FULL)[ids]
        return ids.int(), table
