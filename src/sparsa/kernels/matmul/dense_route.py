"""Multiplies by a transient dense copy of the sparse operand, where that is quicker than the sparse kernels."""

import itertools
from collections.abc import Callable

import torch
from torch import Tensor

from sparsa.kernels.common.structure import Structure
from sparsa.kernels.matmul.problem import Product
from sparsa.pattern.pattern import rows_of
from sparsa.pattern.validate import ceil_div
from sparsa.runtime.plan import step
from sparsa.runtime.specs import contiguous_strides
from sparsa.runtime.symbols import either, larger, smaller

MAX_BYTES = 256 * 10**6

# A planner. It takes values (batch, nnz, b, b), their structure, the first stacked block row, and a contiguous
# (batch, lead, rows, padded depth) to fill. Leading entries are whole, unless there is only one.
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
    shared, size, width = _shares_values(product), structure.block_size, _padded_depth(structure)
    sizes = (batch, leads, height) = 1 if shared else values.shape[0], *out.shape[1:3]
    allowed = MAX_BYTES // _row_bytes(product)
    if batch * leads * height <= allowed:  # Spares each run the arithmetic of slices.
        expand(values[:1] if shared else values, structure, 0, panel := out.new_empty((*sizes, width)))
        return _dense_product(panel[..., : structure.depth], dense, out)
    steps = (
        larger(1, allowed // (height * leads)),
        smaller(leads, larger(1, allowed // height)),
        either(height <= allowed, height, allowed // size * size),
    )
    memory = out.new_empty((*steps, width))
    for numbers in itertools.product(*(range(ceil_div(*pair)) for pair in zip(sizes, steps, strict=True))):
        entries, lead, rows = (slice(n * length, (n + 1) * length) for n, length in zip(numbers, steps, strict=True))
        matrices = slice(None) if shared else entries, lead
        target, part = out[matrices][:, :, rows], values[entries]
        shape = (part.shape[0], *target.shape[1:3], width)
        panel = memory.as_strided(shape, contiguous_strides(shape))
        expand(part, structure, lead.start * structure.block_rows + rows.start // size, panel)
        _dense_product(panel[..., : structure.depth], dense[matrices], target)


def expand_plainly(values: Tensor, structure: Structure, first_row: int, panel: Tensor) -> None:
    """The step of an `Expand` in plain PyTorch, for a CPU."""
    size, (batch, leads, height, width) = structure.block_size, panel.shape
    offsets = structure.offsets[first_row : first_row + leads * ceil_div(height, size) + 1]
    span = slice(int(offsets[0]), int(offsets[-1]))
    blocks = values[:, span] if structure.order is None else values[:, structure.order[span]]
    rows, columns = rows_of(offsets - offsets[0], blocks.shape[1]), structure.columns[span]
    grid = values.new_zeros(batch, len(offsets) - 1, size, ceil_div(width, size), size)
    grid.transpose(2, 3)[:, rows, columns] = blocks.mT if structure.transposed else blocks
    panel.copy_(grid.view(batch, leads, -1, grid.shape[3] * size)[..., :height, :width])


def _shares_values(product: Product) -> bool:
    """Whether one expansion serves the whole batch."""
    return product.values.stride(0) == 0 and product.dense.shape[1] == 1


def _padded_depth(structure: Structure) -> int:
    """Dense kernels want aligned rows."""
    return ceil_div(structure.depth, 8) * 8


def _row_bytes(product: Product) -> int:
    return _padded_depth(product.structure) * product.values.element_size()


def _dense_product(left: Tensor, right: Tensor, out: Tensor) -> None:
    left, right, out = left.flatten(0, 1), right.flatten(0, 1), out.flatten(0, 1)
    if out.stride(-1) != 1:
        left, right, out = right.mT, left.mT, out.mT
    if out.shape[0] == 1:
        step(_write, torch.mm, left[0], right[0], out[0])
    else:
        step(_write, torch.bmm, *(x.expand(out.shape[0], *x.shape[1:]) for x in (left, right)), out)


def _write(product: Callable[..., Tensor], left: Tensor, right: Tensor, out: Tensor) -> None:
    product(left, right, out=out)  # Unlike matmul, it never copies a broadcast operand. Autocast leaves it alone.
