"""What every eig back end receives."""

from typing import NamedTuple

import torch
from torch import Tensor

SOLVED, NOT_FINITE, NOT_CONVERGED = range(3)
LARGEST_KERNEL_SIZE = 128
MAX_SWEEPS = 300  # For one eigenvalue. Two or three is usual.


class Problem(NamedTuple):
    """A batch and its outputs, all contiguous and none empty."""

    matrices: Tensor  # (count, n, n)
    values: Tensor  # (count, n), complex
    vectors: Tensor | None  # (count, n, n), complex
    info: Tensor  # (count,), int32

    @property
    def workspace_elements(self) -> int:
        """The size of a `Workspace` (workspace.h). It is odd, so that neighbouring ones start in different banks."""
        n = self.matrices.shape[-1]
        rows = n + 6 if self.vectors is None else 2 * n + 7
        return rows * ((n + 1) | 1) | 1

    def kernel_arguments(self) -> tuple[Tensor | int | None, ...]:
        """The arguments that `solve_batch` starts with, in cpu.cpp and in gpu.cu."""
        return (*self, *self.values.shape, MAX_SWEEPS, self.workspace_elements)


def type_defines(dtype: torch.dtype) -> dict[str, object]:
    return {"FLOAT": "float" if dtype.to_real() == torch.float32 else "double", "IS_COMPLEX": dtype.is_complex}
