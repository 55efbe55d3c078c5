"""Moving tiles in plain PyTorch, for a machine on which the C++ kernel does not build."""

import torch.nn.functional as F
from torch import Tensor

from sparsa.kernels.moves.op import Moves


def _tiles(x: Tensor, size: int) -> Tensor:
    """A padded copy, as ``(batch, matrices, tile rows, tile columns, size, size)``."""
    padded = F.pad(x, (0, -x.shape[3] % size, 0, -x.shape[2] % size))
    return padded.unflatten(3, (-1, size)).unflatten(2, (-1, size)).transpose(3, 4)


def move(source: Tensor, moves: Moves, target: Tensor) -> None:
    tiles, batch = _tiles(target, moves.size), slice(None)
    tiles[batch, *moves.targets.T] = _tiles(source, moves.size)[batch, *moves.sources.T]
    target.copy_(tiles.transpose(3, 4).flatten(4).flatten(2, 3)[..., : target.shape[2], : target.shape[3]])
