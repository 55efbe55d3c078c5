"""Following a sparse index in C++."""

from pathlib import Path

import torch
from torch import Tensor

from sparsa.kernels.common.lines import lines_of
from sparsa.kernels.indexed.problem import Lookup
from sparsa.runtime.cpp import load_library

_SOURCE = Path(__file__).with_name("cpu.cpp")


def locate(lookup: Lookup, flags: Tensor | None) -> Tensor:
    index, pattern, dim, table = lookup
    positions, lines = index.to(torch.int64, copy=True), lines_of(pattern, False)
    load_library(_SOURCE).call(
        "locate", positions, flags, lookup.corners(), lines.bitmap_ids, lines.bitmaps, pattern.nnz, pattern.block_size,
        lookup.axis, lookup.lead_stride, table.shape[dim], table.row_offsets, table.column_indices, lookup.layout(),
        *table._grid, table.block_size, torch.get_num_threads(),
    )  # fmt: skip
    return positions
