"""Random block layouts."""

import torch
from torch import Tensor

STANDARD_BLOCK_SIZE = 64
STANDARD_INNER_SIZE = 64


def random_layout(
    shape: tuple[int, ...], density: float, device: torch.device | str, *, diagonal: bool = False, seed: int = 0
) -> Tensor:
    """A bool layout ``(*lead, block rows, block columns)`` that keeps each block with probability ``density``."""
    generator = torch.Generator(device).manual_seed(seed)
    layout = torch.rand(shape, device=device, generator=generator) < density
    if diagonal:
        layout.diagonal(dim1=-2, dim2=-1).fill_(True)
    return layout


def standard_layout(device: torch.device | str) -> Tensor:
    """The layout of the block-operation targets: 16 x 4096 x 4096, with 10% of 64-blocks and the diagonal."""
    blocks = 4096 // STANDARD_BLOCK_SIZE
    return random_layout((16, blocks, blocks), 0.1, device, diagonal=True)
