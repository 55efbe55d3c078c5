"""Launches the C++ eigensolver."""

from pathlib import Path

from sparsa.kernels.eig.problem import Problem, type_defines
from sparsa.runtime.build.cpp import load_library
from sparsa.runtime.cpu_launch import call_kernel
from sparsa.runtime.env import thread_count

_SOURCE = Path(__file__).with_name("cpu.cpp")


def solve(problem: Problem) -> None:
    library = load_library(_SOURCE, type_defines(problem.matrices.dtype))
    call_kernel(library, "solve_batch", *problem.kernel_arguments(), thread_count(), may_fail=True)
