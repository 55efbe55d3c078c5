"""The rows of a pattern or of its transpose, as products read them."""

from torch import Tensor

from sparsa.pattern import Pattern
from sparsa.pattern.validate import ceil_div
from sparsa.runtime.env import is_capturing
from sparsa.runtime.plan import observed
from sparsa.runtime.tables import Tables, derived


class Structure:
    """The rows of a sparse left operand, and where each of their blocks lies in the values.

    Entry `e` of `columns` is block `order[e]` of the values, or block `e` if there is no order. It is a table of its
    pattern, and owns the schedules that are `derived` from it.
    """

    def __init__(self, rows: Pattern, order: Tensor | None = None, transposed: bool = False) -> None:
        self.offsets, self.columns = rows.row_offsets, rows.column_indices
        self.order = order
        self.transposed = transposed  # Whether each block is to be read transposed.
        self.block_size = rows.block_size
        self.lead = tuple(rows.shape[:-2])
        self.height, self.depth = rows.shape[-2:]
        self.block_rows = ceil_div(self.height, self.block_size)
        self.block_columns = ceil_div(self.depth, self.block_size)
        self.stacked_rows = self.offsets.shape[0] - 1  # Block rows over all leading entries.
        self.nnz, self.device = rows.nnz, rows.device
        self.density = self.nnz / max(1, self.stacked_rows * self.block_columns)
        self.longest = rows._longest[0]
        # A small pattern that was built on a GPU often serves only one step, of a few products.
        self.unsorted_products = 4 * (self.longest is not None and self.nnz < 1 << 20)
        self._cached = Tables(is_capturing()).get


@derived
def structure_of(pattern: Pattern, transpose: bool) -> Structure:
    """The structure of the pattern, or of its transpose over the same values."""
    if not transpose:
        return Structure(pattern)
    rows, order = pattern._transposed()
    return Structure(rows, order, transposed=pattern.block_size > 1)


@observed
def longest_row(structure: Structure) -> int:
    """No row has more blocks. Unless the pattern's builder said, that takes a wait, which a CUDA graph cannot hold."""
    if structure.longest is None and not is_capturing():
        structure.longest = int(structure.offsets.diff().max())
    return structure.longest or structure.block_columns
