"""The usual route: one back end's kernels walk the mask's tiles. This says which back ends can serve a call."""

import math

import torch
from torch import Tensor

from sparsa.kernels.attention.built_in import as_function
from sparsa.kernels.attention.problem import LONGEST, Gradients, Problem, Results, alignment
from sparsa.kernels.common.dtypes import KERNEL_DTYPES
from sparsa.kernels.common.routing import plan_kernel
from sparsa.runtime.backend import choose_backend
from sparsa.runtime.env import is_deterministic


def obstacles_to(problem: Problem, forced: str | None) -> dict[str, str | None]:
    (q, k, v), scoring = problem[:3], problem.scoring
    if q.dtype not in KERNEL_DTYPES:
        return dict.fromkeys(("hopper", "triton", "cpu"), f"it takes float32, bfloat16 and float16, got {q.dtype}")
    portable = hopper = None
    if q.is_cpu and forced in (None, "cpu", "reference"):
        return {"cpu": None}
    sizes, widest = (int(q.shape[3]), int(v.shape[3])), (256, 256) if q.dtype is torch.float32 else (576, 512)
    if sizes[0] > widest[0] or sizes[1] > widest[1]:
        portable = f"it takes head sizes up to {widest[0]} and {widest[1]} in {q.dtype}, got {sizes[0]} and {sizes[1]}"
    elif any(size > LONGEST for size in (*problem.lengths, q.stride(2), k.stride(2), v.stride(2))):
        portable = f"it takes lengths and token strides up to {LONGEST}, got lengths {problem.lengths}"
    elif q.dtype is torch.float32:
        hopper = f"it takes bfloat16 and float16, got {q.dtype}"
    elif any(size % 8 or size > 256 for size in sizes):
        hopper = f"it takes head sizes that are multiples of 8 up to 256, got {sizes[0]} and {sizes[1]}"
    elif scoring.bias is not None or scoring.relative is not None or scoring.activation != "softmax":
        hopper = "it takes no sparse bias, relative terms or activation other than softmax"
    elif alignment(q, k, v) == 1:
        # Only an error may show the strides: a plan that did would serve no others.
        strides = f", got strides {q.stride()}, {k.stride()} and {v.stride()}" if forced == "hopper" else ""
        hopper = f"it needs rows aligned to 16 bytes{strides}"
    return {"hopper": portable or hopper, "triton": portable, "cpu": None}


def _adds_bias(problem: Problem, forced: str | None) -> bool:
    """The C++ kernel holds scores transposed, and reads a dense bias as it does a sparse one, in runs of keys."""
    return problem.q.is_cpu and forced in (None, "cpu")


def backend_for(problem: Problem, forced: str | None) -> str:
    problem = as_function(problem, keep_bias=_adds_bias(problem, forced))[0]
    return choose_backend("attention", problem.q.device, forced, obstacles_to(problem, forced))


def forward(problem: Problem, forced: str | None, out: Tensor, lse: Tensor) -> None:
    problem = as_function(problem, keep_bias=_adds_bias(problem, forced))[0]
    plan_kernel("attention", "attention.forward", forced, obstacles_to(problem, forced), problem, out, lse)


def backward(problem: Problem, forced: str | None, results: Results, grads: Gradients) -> None:
    problem, grads = as_function(problem, grads, _adds_bias(problem, forced))
    adds_atomically = any(x is not None for x in (grads.bias, grads.projected, grads.captured))
    if adds_atomically and (problem.q.is_cuda or forced == "triton") and is_deterministic():
        forced = "reference"
    plan_kernel("attention", "attention.backward", forced, obstacles_to(problem, forced), problem, results, grads)


def write_empty_rows(out: Tensor, lse: Tensor, sinks: Tensor | None) -> None:
    """The results of queries that see no key."""
    out.zero_()
    lse[0], lse[1] = -math.inf if sinks is None else sinks[:, None], 0
