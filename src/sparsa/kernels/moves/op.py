"""`move_tiles`, for eager calls. `tensor/entries.py` holds the same moves in plain PyTorch, which a compiler can fuse.

A back end is a module with ``move(source, moves, target)``. Both tensors are ``(batch, matrices, rows, columns)`` of an
integer type; `target` is contiguous. What lies outside the source reads 0, and outside the target is dropped.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparsa.kernels.common.routing import plan_kernel
from sparsa.pattern.validate import ceil_div
from sparsa.runtime.backend import forced_backend, unavailable
from sparsa.runtime.ops import Operator, Wire
from sparsa.runtime.plan import Planned
from sparsa.runtime.torch_private.interception import forward_mode_is_active, is_eager

SMALLEST_TILE = 4
_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Moves(NamedTuple):
    """Tile `n` goes from `sources[n]` to `targets[n]`: int32 (matrix, row, column), in tiles. No place repeats."""

    size: int
    sources: Tensor
    targets: Tensor
    source_shape: tuple[int, int, int]
    target_shape: tuple[int, int, int]

    def reversed(self) -> "Moves":
        return Moves(self.size, self.targets, self.sources, self.target_shape, self.source_shape)


class Call(NamedTuple):
    source: Tensor
    moves: Moves
    fill_value: Any
    backend: str | None


def places(matrices: Tensor, rows: Tensor | None = None, columns: Tensor | None = None) -> Tensor:
    """The table of places; without rows and columns, each matrix is one tile."""
    zeros = torch.zeros_like(matrices)
    return torch.stack([matrices, zeros if rows is None else rows, zeros if columns is None else columns], 1).int()


def can_move(source: Tensor, size: int) -> bool:
    """Whether a kernel serves tiles of this size from this tensor."""
    if size < SMALLEST_TILE or not is_eager(source) or forward_mode_is_active() or forced_backend() == "reference":
        return False
    name = "cpu" if source.is_cpu and forced_backend() != "triton" else "triton"
    return source.element_size() in _BITS and source.numel() > 0 and unavailable(name, source.device) is None


def move_tiles(source: Tensor, moves: Moves, fill_value: Any = 0) -> Tensor:
    """``(batch, *moves.target_shape)`` from ``(batch, *moves.source_shape)``, differentiable any number of times."""
    return _op(Call(source, moves, fill_value, "triton" if forced_backend() == "triton" else None))


def _allocate(call: Call) -> Tensor:
    return call.source.new_empty((call.source.shape[0], *call.moves.target_shape))


def _plan(call: Call) -> Tensor:
    (source, moves, fill_value, backend), target = call, _allocate(call)
    count, (matrices, rows, columns) = moves.targets.shape[0], moves.target_shape
    if count != matrices * ceil_div(rows, moves.size) * ceil_div(columns, moves.size):
        target.fill_(fill_value)
    if count and target.numel():
        bits, kernels = _BITS[source.element_size()], dict.fromkeys(["triton", "cpu"])
        plan_kernel("moving tiles", "moves.move", backend, kernels, source.view(bits), moves, target.view(bits))
    return target


_op: Operator[Call] = Operator(
    "move_tiles(Tensor source, int size, Tensor sources, Tensor targets, SymInt[] source_shape, SymInt[] target_shape, "
    "Scalar fill_value, str? backend) -> Tensor",
    Call,
    Planned(_plan, lambda call: (call.source.dtype, call.source.stride(), *call.moves.target_shape)),
    _allocate,
    wires={"moves": Wire(5, tuple, Moves)},
    save=lambda ctx, call, _: setattr(ctx, "moves", call.moves),
    gradient=lambda ctx, _, grad: {"source": move_tiles(grad, ctx.moves.reversed())},
)
