"""The one place where a call gets its back end.

A back end is the module of its name in an operator's folder. The reference's functions run on real tensors, as a step
of the plan. Those of the others are planners, with the same arguments.
"""

import importlib
import warnings
from collections.abc import Mapping
from typing import Any

import torch

from sparsa.kernels.common.dtypes import KERNEL_DTYPES, SCALAR_NAMES
from sparsa.runtime.backend import choose_backend
from sparsa.runtime.build.sources import BuildError
from sparsa.runtime.gpu_launch import CannotLaunch, first_that_fits
from sparsa.runtime.plan import step
from sparsa.runtime.specs import first_spec

Obstacles = Mapping[str, str | None]  # for each back end with a kernel, best first: why it cannot serve a call

# Each is said once: a compiler that fails on one kernel often fails on all.
_UNREPORTED: dict[type, str] = {
    BuildError: "sparsa's C++ compiler failed on a kernel. Point CXX at a newer g++ or clang++.",
    CannotLaunch: "No configuration of one of sparsa's kernels fits this GPU.",
}


def dtype_obstacles(dtype: torch.dtype, *backends: str) -> dict[str, str | None]:
    return dict.fromkeys(backends or ("triton", "cpu"), None if dtype in KERNEL_DTYPES else f"it has no {dtype} kernel")


def entry_obstacles(dtype: torch.dtype, block_size: int) -> dict[str, str | None]:
    """For an operation whose C++ and Triton also take float64 and complex values, in blocks of one entry."""
    obstacles = dtype_obstacles(dtype)
    if dtype in SCALAR_NAMES and dtype not in KERNEL_DTYPES:
        reason = None if block_size == 1 else f"it has no {dtype} kernel for blocks larger than 1"
        obstacles = {"triton": reason, "cpu": reason}
    return obstacles


def plan_kernel(operation: str, function: str, forced: str | None, obstacles: Obstacles, *arguments: Any) -> None:
    """Plans `function`, such as "matmul.multiply", on the forced back end or else the best that can serve."""
    folder, name = function.split(".")
    backend = choose_backend(operation, first_spec(arguments).device, forced, obstacles)
    if backend != "reference":
        planner = getattr(importlib.import_module(f"sparsa.kernels.{folder}.{backend}"), name)
        try:
            return first_that_fits([lambda: planner(*arguments)])
        except (CannotLaunch, BuildError) as error:
            if forced is not None:
                raise
            if (cause := _UNREPORTED.pop(type(error), None)) is not None:
                warnings.warn(
                    f"{cause} The slower reference back end stands in.\n{error}", RuntimeWarning, stacklevel=2
                )
    step(getattr(importlib.import_module(f"sparsa.kernels.{folder}.reference"), name), *arguments)
