"""A selection turned round: for each block of keys, the queries that chose it. Nothing here waits for a GPU."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from sparsa.pattern.validate import ceil_div
from sparsa.runtime.tables import derived
from sparsa.scores.mods.program import reciprocal_of
from sparsa.support.banded import banded
from sparsa.support.selection import split
from sparsa.support.support import Support


class Choosers(NamedTuple):
    """A choice is `query * K + place`. An item is some of one block's choices; a spare one has none."""

    choices: Tensor  # int32 (1 or entries, M * K), by block
    items: Tensor  # int32 (1 or entries, items, 3): the block's first key, and where the choices start and stop
    entries: int
    item_count: int
    places: int  # K
    factor: int  # with `shift`, the `reciprocal_of` K
    shift: int


@derived
def _by_block(support: Support, device: torch.device) -> tuple[Tensor, Tensor]:
    """The choices, and where each block's start. Padding, repeats and what the band hides come after the last."""
    (rows, table, size), within, _ = split(support, device)
    (lo, hi, _), (q_len, kv_len) = banded(within, device), support.shape[-2:]
    starts, queries = table[rows.clamp(0, len(table) - 1)], torch.arange(q_len, device=device)[:, None]
    first, last = (queries + (lo - size + 1)).clamp_(min=0), (queries + hi).clamp_(max=kv_len - 1)
    is_kept = (starts > F.pad(starts[..., :-1], (1, 0), value=-1)) & (starts >= first) & (starts <= last)
    count = ceil_div(kv_len, size)
    blocks, choices = torch.where(is_kept, starts // size, count).flatten(1).sort(stable=True)
    wanted = torch.arange(count + 1, dtype=torch.int32, device=device).repeat(len(rows), 1)
    return choices.int(), torch.searchsorted(blocks, wanted)


@derived
def choosers(support: Support, longest: int, device: torch.device) -> Choosers:
    """For the selection that `split` finds, in items of at most `longest` choices."""
    (_, table, size), (choices, offsets) = split(support, device).selection, _by_block(support, device)
    blocks, counts = offsets.shape[1] - 1, (offsets.diff() + (longest - 1)) // longest
    ends, most = counts.cumsum(1), choices.shape[1] // longest + blocks
    items = torch.arange(most, device=device).repeat(len(choices), 1)
    block = torch.searchsorted(ends, items, right=True).clamp_(max=blocks - 1)
    end = offsets.gather(1, block + 1)
    first = torch.minimum(offsets.gather(1, block) + (items - (ends - counts).gather(1, block)) * longest, end)
    fields = torch.stack([block * size, first, torch.minimum(first + longest, end)], 2).int()
    return Choosers(choices, fields, len(choices), most, table.shape[1], *reciprocal_of(table.shape[1]))
