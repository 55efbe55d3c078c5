"""Which back end serves an attention call."""

from types import ModuleType

from sparsa.kernels.attention.problem import Problem
from sparsa.runtime.backend import choose_backend, kernel_module

_UNASKED: dict[str, str | None] = dict.fromkeys(("hopper", "triton", "cpu", "reference"))


def backend_for(problem: Problem, forced: str | None) -> ModuleType:
    """The best back end with no obstacle. Each is imported and asked only once the better ones have declined."""
    obstacles = _UNASKED
    while True:
        name = choose_backend("attention", problem.q.device, forced, obstacles)
        module = kernel_module("attention", name)
        reason = module.obstacle(problem)
        if reason is None:
            return module
        obstacles = {**obstacles, name: reason}
