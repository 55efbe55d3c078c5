"""The dense route: whole products, a slab at a time, from which the stored blocks are picked."""

import itertools
import math

import torch
from torch import Tensor

from sparsa.kernels.common.lines import stacked_rows
from sparsa.kernels.sampled.reference import clear_absent_, pad_rows
from sparsa.pattern import Pattern
from sparsa.runtime.tuning.trial import Candidate
from sparsa.runtime.tuning.tuner import bucket

SLAB_BYTES = 256 * 2**20
_SMALLEST = 2**26  # multiplications; below this, the extra steps cost more than they save


def is_quicker(pattern: Pattern, left: Tensor, slowdown: float, traffic: int) -> bool:
    """Whether the whole product beats a kernel that takes `slowdown` times as long for each multiplication.

    Writing an entry of the whole product costs as much as `traffic` steps along the inner dimension.
    """
    size, inner, (height, width) = pattern.block_size, left.shape[-1], pattern.shape[-2:]
    if height * width * inner < _SMALLEST or (width + 128) * size * left.element_size() > SLAB_BYTES:
        return False
    density = _density(pattern)
    return density * slowdown * inner > inner + traffic * (1 + 3 * density)


def as_candidate(left: Tensor, pattern: Pattern) -> dict[str, Candidate]:
    """This route for the tuner, where it fits and has a chance."""
    fits = (pattern.shape[-1] + 128) * pattern.block_size * left.element_size() <= SLAB_BYTES
    return {"dense": sampled_product} if fits and _density(pattern) > 0.002 else {}


def _density(pattern: Pattern) -> float:
    return pattern.nnz * pattern.block_size**2 / math.prod(pattern.shape)


def describe_product(left: Tensor, right: Tensor, pattern: Pattern, out: Tensor) -> str:
    """What decides which sampled products share a tuned choice."""
    shape = "x".join(bucket(size) for size in (*pattern.shape[-2:], left.shape[-1]))
    layouts = "".join("r" if x.stride(-1) == 1 else "c" for x in (left, right))
    return (
        f"{str(out.dtype)[6:]} matrices={bucket(math.prod(left.shape[:2]))} shape={shape} "
        f"block={pattern.block_size} density={bucket(_density(pattern))} layouts={layouts}"
    )


def sampled_product(left: Tensor, right: Tensor, pattern: Pattern, out: Tensor) -> None:
    """Write the entries of ``left @ right.mT``; see ``op.py`` for the operands."""
    batch, size, leads = len(out), pattern.block_size, math.prod(pattern.shape[:-2])
    left = pad_rows(left, size).reshape(batch, leads, -1, left.shape[-1])
    # Matrix libraries are several times slower when the rows of the result are not aligned.
    right = pad_rows(right, max(size, 8)).reshape(batch, leads, -1, right.shape[-1])
    block_rows, width = left.shape[2] // size, right.shape[2]

    room = SLAB_BYTES // (size * width * out.element_size())
    row_step = min(block_rows, room)
    lead_step = min(leads, max(1, room // block_rows))
    batch_step = min(batch, max(1, room // (block_rows * leads)))
    slab = out.new_empty(batch_step * lead_step * row_step * size * width)
    starts = range(0, batch, batch_step), range(0, leads, lead_step), range(0, block_rows, row_step)
    for entry, lead, row in itertools.product(*starts):
        matrices = slice(entry, entry + batch_step), slice(lead, lead + lead_step)
        x, y = left[matrices][:, :, row * size : (row + row_step) * size], right[matrices]
        shape = (*x.shape[:-1], width)
        product = torch.matmul(x, y.mT, out=slab[: math.prod(shape)].view(shape))
        _pick(product.flatten(1, 2), pattern, lead * block_rows + row, out[matrices[0]])
    clear_absent_(out, pattern)


def _pick(product: Tensor, pattern: Pattern, first_row: int, out: Tensor) -> None:
    """Copy the stored blocks of `product`, which holds stacked block rows from `first_row` on, to their places."""
    size = pattern.block_size
    last_row = first_row + product.shape[1] // size
    start, stop = pattern._cached(("blocks between", first_row, last_row), lambda: _span(pattern, first_row, last_row))
    rows, columns = stacked_rows(pattern)[start:stop], pattern.column_indices[start:stop]
    if size * out.element_size() >= 16:
        # Indexing costs the same for each element, whatever its size.
        product, out = product.view(torch.complex128), out.view(torch.complex128)
    blocks = product.view(len(product), last_row - first_row, size, -1, out.shape[-1]).transpose(2, 3)
    indices = [None, rows - first_row if first_row else rows, columns]
    torch.ops.aten.index.Tensor_out(blocks, indices, out=out[:, start:stop])


def _span(pattern: Pattern, first_row: int, last_row: int) -> tuple[int, int]:
    offsets = pattern.row_offsets
    if first_row == 0 and last_row == len(offsets) - 1:
        return 0, pattern.nnz  # known without waiting for the device
    return int(offsets[first_row]), int(offsets[last_row])
