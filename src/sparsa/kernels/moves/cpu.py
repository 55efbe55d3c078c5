"""Moving tiles in C++."""

from pathlib import Path

from torch import Tensor

from sparsa.kernels.moves.op import Moves
from sparsa.runtime.build.cpp import load_library
from sparsa.runtime.cpu_launch import call_kernel
from sparsa.runtime.env import thread_count


def move(source: Tensor, moves: Moves, target: Tensor) -> None:
    library = load_library(Path(__file__).with_name("cpu.cpp"))
    layouts = [(*x.shape, *x.stride()) for x in (source, target)]
    sizes = moves.targets.shape[0], moves.size, source.element_size(), thread_count()
    call_kernel(library, "move_tiles", source, target, *layouts, moves.sources, moves.targets, *sizes)
