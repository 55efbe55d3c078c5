"""Multiplies by a transient dense copy of the sparse operand, where that is quicker than the sparse kernels."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from sparsa.kernels.matmul.problem import Product, Structure
from sparsa.pattern.pattern import rows_of

MAX_BYTES = 256 * 10**6

# Called with values (batch, nnz, b, b), their structure, the first stacked block row, and a contiguous (batch, lead,
# rows, padded depth) to fill. Leading entries are whole, unless there is only one.
Expand = Callable[[Tensor, Structure, int, Tensor], None]


def pays(product: Product, break_even: float, expansion_columns: int) -> bool:
    """Whether this route is the quicker one, and possible.

    `break_even` is the density at which the sparse kernel ties with a dense product, and expanding costs as much as
    `expansion_columns` more columns of that product.
    """
    structure, (batch, _, _, columns) = product.structure, product.dense.shape
    if _shares_values(product):
        columns *= batch
    quicker = structure.density * columns > break_even * (columns + expansion_columns)
    return quicker and structure.block_size * _row_bytes(product) <= MAX_BYTES


def is_worth_timing(product: Product) -> bool:
    return product.structure.density > 0.002 and product.structure.block_size * _row_bytes(product) <= MAX_BYTES


def multiply(product: Product, out: Tensor, expand: Expand) -> None:
    """Write the product, without its epilogue."""
    values, structure, dense, _ = product
    shared = _shares_values(product)
    for batch, lead, rows in _panels(product, 1 if shared else len(values)):
        panel_values = values[batch]
        batch = slice(None) if shared else batch
        target = out[batch, lead, rows]
        panel = out.new_empty((len(panel_values), *target.shape[1:3], _padded_depth(structure)))
        expand(panel_values, structure, lead.start * structure.block_rows + rows.start // structure.block_size, panel)
        _dense_product(panel[..., : structure.depth], dense[batch, lead], target)
        del panel  # Before the next one is allocated.


def expand_plainly(values: Tensor, structure: Structure, first_row: int, panel: Tensor) -> None:
    """An `Expand` in plain PyTorch, for a CPU."""
    size, (batch, leads, height, width) = structure.block_size, panel.shape
    offsets = structure.offsets[first_row : first_row + leads * -(-height // size) + 1]
    span = slice(int(offsets[0]), int(offsets[-1]))
    blocks = values[:, span] if structure.order is None else values[:, structure.order[span]]
    rows, columns = rows_of(offsets - offsets[0], blocks.shape[1]), structure.columns[span]
    grid = values.new_zeros(batch, len(offsets) - 1, size, -(-width // size), size)
    grid.transpose(2, 3)[:, rows, columns] = blocks.mT if structure.transposed else blocks
    panel.copy_(grid.view(batch, leads, -1, grid.shape[3] * size)[..., :height, :width])


def _shares_values(product: Product) -> bool:
    """Whether one expansion serves the whole batch."""
    return product.values.stride(0) == 0 and product.dense.shape[1] == 1


def _padded_depth(structure: Structure) -> int:
    """Dense kernels want aligned rows."""
    return -(-structure.depth // 8) * 8


def _row_bytes(product: Product) -> int:
    return _padded_depth(product.structure) * product.values.element_size()


def _panels(product: Product, batch: int) -> Iterator[tuple[slice, slice, slice]]:
    """Ranges of batch entries, leading entries and rows, each within the allowance."""
    lead, height, size = product.dense.shape[1], product.structure.height, product.structure.block_size
    allowed = MAX_BYTES // _row_bytes(product)
    row_step = height if height <= allowed else allowed // size * size
    lead_step = max(1, allowed // height)
    batch_step = max(1, allowed // (height * lead))
    for b in range(0, batch, batch_step):
        for entry in range(0, lead, lead_step):
            for row in range(0, height, row_step):
                yield slice(b, b + batch_step), slice(entry, entry + lead_step), slice(row, row + row_step)


def _dense_product(left: Tensor, right: Tensor, out: Tensor) -> None:
    # Unlike matmul, these never copy a broadcast operand, and with out= autocast leaves them alone.
    left, right, out = left.flatten(0, 1), right.flatten(0, 1), out.view(-1, *out.shape[2:])
    if out.stride(-1) != 1:
        left, right, out = right.mT, left.mT, out.mT
    if len(out) == 1:
        torch.mm(left[0], right[0], out=out[0])
    else:
        torch.bmm(left.expand(len(out), -1, -1), right.expand(len(out), -1, -1), out=out)
