"""Moving tiles in C++."""

import ctypes
from pathlib import Path

import torch
from torch import Tensor

from sparsa.kernels.moves.op import Moves
from sparsa.runtime.cpp import load_library

_SOURCE = Path(__file__).with_name("cpu.cpp")


def move(source: Tensor, moves: Moves, target: Tensor) -> None:
    layouts = [(ctypes.c_int64 * 8)(*x.shape, *x.stride()) for x in (source, target)]
    sizes = len(moves.targets), moves.size, source.element_size(), torch.get_num_threads()
    load_library(_SOURCE).call("move_tiles", source, target, *layouts, moves.sources, moves.targets, *sizes)
