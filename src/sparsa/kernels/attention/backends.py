"""Which back end serves an attention call."""

import functools
import importlib
from types import ModuleType

from sparsa.kernels.attention.problem import Problem
from sparsa.runtime.backend import choose_backend

_MODULES = {"hopper": "hopper", "triton": "gpu", "cpu": "cpu", "reference": "reference"}
_UNASKED: dict[str, str | None] = dict.fromkeys(_MODULES)


@functools.cache
def _load(name: str) -> ModuleType:
    return importlib.import_module(f"sparsa.kernels.attention.{_MODULES[name]}")


def backend_for(problem: Problem, forced: str | None) -> ModuleType:
    """The best back end with no obstacle. Each is imported and asked only once the better ones have declined."""
    obstacles = _UNASKED
    while True:
        name = choose_backend("attention", problem.q.device, forced, obstacles)
        module = _load(name)
        reason = module.obstacle(problem)
        if reason is None:
            return module
        obstacles = {**obstacles, name: reason}
