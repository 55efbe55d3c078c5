"""`masks.selected` on a GPU, at a cost that follows the keys chosen.

The rest of the mask runs on the usual tiles. The chosen keys that it lacks then join the same softmax.
"""

import functools
import importlib
from typing import Any

import torch
from torch import Tensor

from sparsa.kernels.attention.built_in import as_function
from sparsa.kernels.attention.problem import Gradients, Problem, Results
from sparsa.kernels.attention.routes import tiled
from sparsa.runtime.backend import choose_backend
from sparsa.runtime.env import is_deterministic
from sparsa.runtime.gpu_launch import first_that_fits
from sparsa.runtime.plan import step
from sparsa.support.selection import has_selection, split
from sparsa.support.support import Support

_kernels: Any = functools.partial(importlib.import_module, "sparsa.kernels.attention.triton.indexed.plan")


def applies(problem: Problem, forced: str | None) -> bool:
    if forced not in (("triton",) if problem.q.is_cpu else (None, "triton", "hopper")):
        return False
    if not isinstance(problem.support, Support) or not has_selection(problem.support):
        return False
    scoring = as_function(problem)[0].scoring
    if scoring.activation != "softmax" or scoring.bias is not None:
        return False
    obstacles = {"triton": tiled.obstacles_to(problem, forced)["triton"]}
    return choose_backend("attention", problem.q.device, forced, obstacles) == "triton"


def forward(problem: Problem, forced: str | None, out: Tensor, lse: Tensor) -> None:
    def by_selection() -> None:
        _kernels().in_parts(as_function(problem)[0], out, lse, lambda rest, *to: tiled.forward(rest, forced, *to))

    first_that_fits([by_selection, lambda: tiled.forward(problem, forced, out, lse)])


def backward(problem: Problem, forced: str | None, results: Results, grads: Gradients) -> None:
    """The selection's kernels add with atomics, and learn no table, so those calls run on tiles."""
    scored, wanted = as_function(problem, grads)

    def by_selection() -> None:
        sums = [grad.new_empty_strided(grad.shape, grad.stride(), dtype=torch.float32).zero_() for grad in grads[:3]]
        rest = scored.support
        while rest is not None and has_selection(rest):
            _kernels().add_gradients(scored._replace(support=rest), results, Gradients(*sums))
            rest = split(rest, problem.q.device).rest
        if rest is not None:
            tiled.backward(problem._replace(support=rest), forced, results, grads)
        for grad, more in zip(grads, sums, strict=False):
            step(Tensor.copy_ if rest is None else Tensor.add_, grad, more)

    attempts = [] if wanted.captured is not None or is_deterministic() else [by_selection]
    first_that_fits([*attempts, lambda: tiled.backward(problem, forced, results, grads)])
