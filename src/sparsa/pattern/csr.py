"""Between the offsets of a CSR structure and the rows of its entries."""

import torch
from torch import Tensor


def offsets_of(sorted_rows: Tensor, row_count: int) -> Tensor:
    """CSR offsets for ascending row numbers, without waiting for a GPU."""
    bounds = torch.arange(row_count + 1, dtype=sorted_rows.dtype, device=sorted_rows.device)
    return torch.searchsorted(sorted_rows.contiguous(), bounds, out_int32=True)


def rows_of(row_offsets: Tensor, count: int) -> Tensor:
    """The int64 row of each of a CSR structure's `count` entries, without waiting for a GPU."""
    entries = torch.arange(count, dtype=row_offsets.dtype, device=row_offsets.device)
    if type(row_offsets) is not Tensor:  # On a GPU, torch 2.11's Inductor searches a slice from its base's start.
        return torch.searchsorted(row_offsets, entries, right=True) - 1
    if row_offsets.is_cpu and count:
        return torch.repeat_interleave(row_offsets.diff().long(), output_size=count)
    return torch.searchsorted(row_offsets[1:], entries, right=True)
