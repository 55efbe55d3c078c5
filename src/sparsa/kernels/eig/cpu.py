"""Launches the C++ eigensolver."""

from pathlib import Path

import torch

from sparsa.kernels.eig.problem import Problem, type_defines
from sparsa.runtime.cpp import load_library

_SOURCE = Path(__file__).with_name("cpu.cpp")


def solve(problem: Problem) -> None:
    library = load_library(_SOURCE, type_defines(problem.matrices.dtype))
    if library.call("solve_batch", *problem.kernel_arguments(), torch.get_num_threads()):
        raise MemoryError(f"no memory for the workspace of eig on matrices {tuple(problem.matrices.shape)}")
