"""Moving tiles in Triton."""

import triton
import triton.language as tl
from torch import Tensor

from sparsa.kernels.moves.op import Moves
from sparsa.pattern.validate import ceil_div
from sparsa.runtime.gpu_launch import launch

_ELEMENTS = 4096  # for each program


def move(source: Tensor, moves: Moves, target: Tensor) -> None:
    size, count = int(moves.size), moves.targets.shape[0]
    group, rows = max(1, _ELEMENTS // size**2), min(size, _ELEMENTS // size)
    programs = ceil_div(count, group) * (size // rows)
    launch(
        move_tiles_kernel, source.shape[0] * programs, source, target, moves.sources, moves.targets, count, programs,
        *source.stride(), *source.shape[2:], *target.shape[1:], SIZE=size, GROUP=group, ROWS=rows,
    )  # fmt: skip


@triton.jit
def _locate(places: tl.tensor, tiles: tl.tensor, down: tl.tensor, count: tl.tensor, SIZE: tl.constexpr) -> tl.tuple:
    matrix = tl.load(places + 3 * tiles, tiles < count, 0).to(tl.int64)
    row = tl.load(places + 3 * tiles + 1, tiles < count, 0).to(tl.int64) * SIZE + down
    column = tl.load(places + 3 * tiles + 2, tiles < count, 0).to(tl.int64) * SIZE + tl.arange(0, SIZE)[None, None, :]
    return matrix, row, column


@triton.jit(do_not_specialize=["count", "programs", "matrices"])
def move_tiles_kernel(
    source: tl.tensor, target: tl.tensor, sources: tl.tensor, targets: tl.tensor, count: tl.tensor, programs: tl.tensor,
    batch_stride: tl.tensor, matrix_stride: tl.tensor, row_stride: tl.tensor, column_stride: tl.tensor,
    source_rows: tl.tensor, source_columns: tl.tensor, matrices: tl.tensor, rows: tl.tensor, columns: tl.tensor,
    SIZE: tl.constexpr, GROUP: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """ROWS rows of each of GROUP tiles."""
    batch, part = (tl.program_id(0) // programs).to(tl.int64), tl.program_id(0) % programs
    tiles = (part // (SIZE // ROWS)).to(tl.int64) * GROUP + tl.arange(0, GROUP)[:, None, None]
    down = part % (SIZE // ROWS) * ROWS + tl.arange(0, ROWS)[None, :, None]
    matrix, row, column = _locate(sources, tiles, down, count, SIZE)
    source += batch * batch_stride + matrix * matrix_stride + row * row_stride + column * column_stride
    values = tl.load(source, (tiles < count) & (row < source_rows) & (column < source_columns), 0)
    matrix, row, column = _locate(targets, tiles, down, count, SIZE)
    target += ((batch * matrices + matrix) * rows + row) * columns + column
    tl.store(target, values, (tiles < count) & (row < rows) & (column < columns))
