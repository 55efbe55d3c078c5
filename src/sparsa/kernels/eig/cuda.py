"""Chooses how the CUDA eigensolver spreads matrices over threads, and launches it."""

from dataclasses import dataclass
from pathlib import Path

import torch

from sparsa.kernels.eig.problem import Problem, type_defines
from sparsa.pattern.validate import ceil_div
from sparsa.runtime.build import nvrtc
from sparsa.runtime.plan import step

SOURCE = Path(__file__).with_name("gpu.cu")
_WARP = 32
_MAX_BLOCKS = 2**31 - 1


@dataclass(frozen=True)
class Config:
    team: int  # Threads for one matrix: a power of two. A team larger than a warp is a whole block.
    teams_per_block: int
    scratch_blocks: int = 0  # If not 0, workspaces are in global memory, and this many blocks loop over the batch.

    def defines(self, dtype: torch.dtype) -> dict[str, object]:
        return {**type_defines(dtype), "TEAM": self.team, "IN_SHARED_MEMORY": not self.scratch_blocks}


def choose_config(n: int, workspace_bytes: int, limits: nvrtc.Limits) -> Config:
    team = 1 if n <= 6 else 4 if n <= 10 else 8 if n <= 16 else 32 if n <= 48 else 64 if n <= 64 else 128
    if workspace_bytes > limits.shared_bytes:
        return Config(128, 1, 2 * limits.processors)
    return Config(team, max(1, min(_WARP // team, limits.shared_bytes // workspace_bytes)))


def solve(problem: Problem, config: Config | None = None) -> None:
    matrices = problem.matrices
    count, n, _ = matrices.shape
    workspace_bytes = problem.workspace_elements * matrices.element_size()
    config = config or choose_config(n, workspace_bytes, nvrtc.limits(matrices.device))
    blocks = min(ceil_div(count, config.teams_per_block), config.scratch_blocks or _MAX_BLOCKS)
    scratch, shared_bytes = None, config.teams_per_block * workspace_bytes
    if config.scratch_blocks:
        scratch, shared_bytes = matrices.new_empty((blocks * shared_bytes,), dtype=torch.uint8), 0
    kernel = nvrtc.load_kernel(SOURCE, "solve_batch", matrices.device, config.defines(matrices.dtype))
    threads = config.team * config.teams_per_block
    step(kernel.launch, blocks, threads, shared_bytes, *problem.kernel_arguments(), scratch)
