"""The dense route: whole products, a slab at a time, from which the stored blocks are picked."""

import itertools
import math

import torch
from torch import Tensor

from sparsa.kernels.common.lines import clear_absent_, stacked_rows
from sparsa.kernels.sampled.reference import pad_rows
from sparsa.pattern import Pattern
from sparsa.runtime.env import is_capturing
from sparsa.runtime.plan import step
from sparsa.runtime.tables import derived
from sparsa.runtime.tuning.trial import Candidate
from sparsa.runtime.tuning.tuner import bucket

SLAB_BYTES = 256 * 2**20
_SMALLEST = 2**26  # multiplications; below this, the extra steps cost more than they save


def is_quicker(pattern: Pattern, left: Tensor, slowdown: float, traffic: int) -> bool:
    """Whether the whole product beats a kernel that takes `slowdown` times as long for each multiplication.

    Writing an entry of the whole product costs as much as `traffic` steps along the inner dimension.
    """
    inner, (height, width) = left.shape[-1], pattern.shape[-2:]
    if height * width * inner < _SMALLEST:
        return False
    density = _density(pattern)
    return density * slowdown * inner > inner + traffic * (1 + 3 * density) and _is_possible(pattern, left)


def as_candidate(left: Tensor, pattern: Pattern) -> dict[str, Candidate]:
    """This route for the tuner, where it fits and has a chance."""
    return {"dense": sampled_product} if _density(pattern) > 0.002 and _is_possible(pattern, left) else {}


def _is_possible(pattern: Pattern, left: Tensor) -> bool:
    row_bytes = (pattern.shape[-1] + 128) * pattern.block_size * left.element_size()
    is_one_slab = row_bytes * (pattern.row_offsets.shape[0] - 1) <= SLAB_BYTES
    return bool(is_one_slab or (row_bytes <= SLAB_BYTES and _host_offsets(pattern) is not None))


@derived
def _host_offsets(pattern: Pattern) -> Tensor | None:
    """They say which blocks each slab holds. None if fetching them would wait while a CUDA graph is captured."""
    return None if is_capturing() and pattern.row_offsets.is_cuda else pattern.row_offsets.cpu()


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
    step(_in_slabs, left, right, pattern, out)


def _in_slabs(left: Tensor, right: Tensor, pattern: Pattern, out: Tensor) -> None:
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
    start, stop = 0, pattern.nnz
    if last_row - first_row < len(pattern.row_offsets) - 1:
        start, stop = _host_offsets(pattern)[[first_row, last_row]].tolist()  # type: ignore[index]
    rows, columns = stacked_rows(pattern)[start:stop], pattern.column_indices[start:stop]
    if size * out.element_size() >= 16:
        # Indexing costs the same for each element, whatever its size.
        product, out = product.view(torch.complex128), out.view(torch.complex128)
    blocks = product.view(len(product), last_row - first_row, size, -1, out.shape[-1]).transpose(2, 3)
    indices = [None, rows - first_row if first_row else rows, columns]
    torch.ops.aten.index.Tensor_out(blocks, indices, out=out[:, start:stop])
