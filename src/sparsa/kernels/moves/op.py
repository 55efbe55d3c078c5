"""`move_tiles`, for eager calls. `tensor/entries.py` holds the same moves in plain PyTorch, which a compiler can fuse.

A back end is a module with ``move(source, moves, target)``. Both tensors are ``(batch, matrices, rows, columns)`` of an
integer type; `target` is contiguous. What lies outside the source reads 0, and outside the target is dropped.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparsa.runtime.backend import forced_backend, kernel_module, unavailable
from sparsa.runtime.torch_private.interception import forward_mode_is_active, is_eager, literal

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

    def covers_target(self) -> bool:
        matrices, rows, columns = self.target_shape
        return len(self.targets) == matrices * -(-rows // self.size) * -(-columns // self.size)


def places(matrices: Tensor, rows: Tensor | None = None, columns: Tensor | None = None) -> Tensor:
    """The table of places; without rows and columns, each matrix is one tile."""
    zeros = torch.zeros_like(matrices)
    return torch.stack([matrices, zeros if rows is None else rows, zeros if columns is None else columns], 1).int()


def can_move(source: Tensor, size: int) -> bool:
    """Whether a kernel serves tiles of this size from this tensor."""
    if size < SMALLEST_TILE or not is_eager(source) or forward_mode_is_active() or forced_backend() == "reference":
        return False
    return source.element_size() in _BITS and source.numel() > 0 and _backend(source.device) is not None


def _backend(device: torch.device) -> str | None:
    name = "cpu" if device.type == "cpu" and forced_backend() != "triton" else "triton"
    return None if unavailable(name, device) else name


def move_tiles(source: Tensor, moves: Moves, fill_value: Any = 0) -> Tensor:
    """``(batch, *moves.target_shape)`` from ``(batch, *moves.source_shape)``, differentiable any number of times."""
    if source.requires_grad and torch.is_grad_enabled():
        return _Move.apply(source, moves, fill_value)
    return _move(source, moves, fill_value)


def _move(source: Tensor, moves: Moves, fill_value: Any) -> Tensor:
    shape = (source.shape[0], *moves.target_shape)
    target = source.new_empty(shape) if moves.covers_target() else source.new_full(shape, fill_value)
    if len(moves.targets) and target.numel():
        module = kernel_module("moves", _backend(source.device) or "triton")
        bits = _BITS[source.element_size()]
        module.move(literal(source).view(bits), moves, target.view(bits))
    return target


class _Move(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, source: Tensor, moves: Moves, fill_value: Any) -> Tensor:
        ctx.moves = moves
        return _move(source, moves, fill_value)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return move_tiles(grad, ctx.moves.reversed()), None, None
