"""Attention over a cache. Kernels read the lengths and the pages, so a step waits for nothing."""

import math
from typing import Any

from torch import Tensor

from sparsa.kernels.attention.built_in import as_function
from sparsa.kernels.attention.problem import Problem, capacity_of
from sparsa.kernels.attention.routes.tiled import obstacles_to
from sparsa.kernels.common.routing import plan_kernel
from sparsa.support.formulas import layout_predicate, row_predicate
from sparsa.support.support import Support


def support_of(call: Any) -> Support:
    """From a call's `MaskSource`. A GPU reads a dense mask where it lies, so the result must not outlive the call."""
    source, capacity = call.mask, capacity_of(call.k, call.page_table)
    rows = capacity if call.is_whole else call.q.shape[2]
    if source.kind != "dense" or (call.q.is_cpu and call.backend != "triton") or source.tensors[0].numel() == 0:
        return source.support(rows, capacity)
    dense = source.tensors[0].to(call.q.device).contiguous()  # A lookup clamps its indices, so a size of 1 broadcasts.
    layout = dense.view(math.prod(dense.shape[:2]), *dense.shape[2:])
    kept = row_predicate(layout[:, 0]) if dense.shape[2:] == (1, capacity) else layout_predicate(layout, 1)
    return Support((*dense.shape[:2], rows, capacity), kept)


def forward(problem: Problem, forced: str | None, out: Tensor, lse: Tensor) -> None:
    problem = as_function(problem)[0]
    obstacles = {name: reason for name, reason in obstacles_to(problem, forced).items() if name != "hopper"}
    plan_kernel("attention", "attention.cached_forward", forced, obstacles, problem, out, lse)
