"""Moving tiles in plain PyTorch, for when a kernel does not build."""

import torch.nn.functional as F
from torch import Tensor

from sparsa.kernels.moves.op import Moves


def move(source: Tensor, moves: Moves, target: Tensor) -> None:
    size = moves.size
    padded = [F.pad(x, (0, -x.shape[3] % size, 0, -x.shape[2] % size)) for x in (source, target)]
    read, written = (x.unfold(2, size, size).unfold(3, size, size) for x in padded)
    written[(slice(None), *moves.targets.T)] = read[(slice(None), *moves.sources.T)]
    target.copy_(padded[1][..., : target.shape[2], : target.shape[3]])
