"""What every back end of gather and scatter is given.

A back end is a module with ``follow(lookup, out)``. Without `lookup.x`, it writes an int64 for each element of the
index: an offset into the table's values, or -1. Only Triton's also takes an `x`, and adds into a float32 `out`.
All tensors are contiguous, and no size is zero.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from sparsa.pattern import Pattern
from sparsa.runtime.tables import derived

OUT_OF_RANGE = 0
MISSED = 1  # Some stored entry of the index names a place where the table has no block.


class Lookup(NamedTuple):
    """Each stored entry of an index names the entry of `table` that has its coordinates but along `dim` its value.

    Both patterns span all the leading dimensions, and have as many of them.
    """

    indices: Tensor  # int32 or int64 (nnz, b, b)
    pattern: Pattern
    dim: int  # counted from the end
    table: Pattern
    x: Tensor | None = None  # The table's values, to read, or with `adds` a term for each element of the index.
    adds: bool = False
    flags: Tensor | None = None  # int32 host memory. Once the stream is done, the places above hold 1 if they apply.
    backend: str | None = None

    @property
    def axis(self) -> int:
        """Which of (leading entry, row, column) the index replaces."""
        return max(0, self.dim + 3)

    @property
    def lead_stride(self) -> int:
        return math.prod(self.table.shape[self.dim + 1 : -2]) if self.axis == 0 else 0


@derived
def block_numbers(table: Pattern) -> Tensor | None:
    """The table's block at each place of its grid, or -1. None where that would outweigh the values."""
    places = math.prod(table.shape[:-2]) * math.prod(table._grid)
    if 4 * places > table.nnz * table.block_size**2:
        return None
    numbers = torch.arange(table.nnz, dtype=torch.int32, device=table.device)
    return numbers.new_full((places,), -1).index_put_((table._keys(),), numbers)


@derived
def corners(pattern: Pattern, dim: int, leading: tuple[int, ...]) -> Tensor:
    """int32 (nnz, 3): each block's leading entry (numbered within `leading`, and 0 along `dim`), row and column."""
    lead, rows, columns = pattern._coordinates()
    renumbered, stride = torch.zeros_like(lead), 1
    for at in range(-3, -len(leading) - 3, -1):
        if at != dim:
            renumbered += lead % pattern.shape[at] * stride
        lead, stride = lead // pattern.shape[at], stride * leading[at + 2]
    return torch.stack([renumbered, rows, columns], 1).int()
