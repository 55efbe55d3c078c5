"""Groups of block rows that share their loads of the dense operand, which is what bounds a product on Hopper."""

from typing import NamedTuple

import torch
from torch import Tensor

from sparsa.kernels.common.structure import Structure
from sparsa.pattern.pattern import offsets_of, rows_of
from sparsa.pattern.validate import ceil_div
from sparsa.runtime.env import is_capturing
from sparsa.runtime.tables import derived


class RowGroups(NamedTuple):
    """A group walks the union of its members' columns, one step for each."""

    groups: Tensor  # int32 (groups, 2 + members), longest first: first step, stop step, each member's block row
    steps: Tensor  # int32 (steps + 1, 1 + members): the block column, then each member's block of values or -1
    group_count: int
    step_count: int
    longest: int  # Steps of the first group.


@derived
def row_groups_of(structure: Structure, members: int) -> RowGroups | None:
    """None while a CUDA graph is captured, unless they exist: building them waits for the device."""
    if is_capturing():
        return None
    device, width = structure.offsets.device, structure.block_columns
    count = ceil_div(structure.block_rows, members)
    member_rows = torch.arange(count * members, device=device)
    places = rows_of(structure.offsets, structure.nnz)
    keys, step_of_entry = torch.unique(places // members * width + structure.columns, return_inverse=True)
    # The spare last step lets kernels read one ahead.
    steps = structure.offsets.new_full((len(keys) + 1, 1 + members), -1)
    steps[:-1, 0] = keys % width
    blocks = (
        torch.arange(structure.nnz, dtype=torch.int32, device=device) if structure.order is None else structure.order
    )
    steps[step_of_entry, 1 + places % members] = blocks
    offsets = offsets_of(keys // width, count)
    lengths, order = offsets.diff().sort(descending=True, stable=True)
    groups = torch.cat((offsets[:-1, None], offsets[1:, None], member_rows.view(count, members).int()), 1)
    return RowGroups(groups[order], steps, count, len(steps), int(lengths[0]))
