"""Serving a call with the reference back end when its C++ kernel does not build."""

import inspect
import warnings
from collections.abc import Callable
from types import ModuleType
from typing import Any

from sparsa.runtime.sources import BuildError

_has_warned = False


def warn_of(error: BuildError) -> None:
    """Warns of the first failure only: a compiler that fails on one kernel often fails on all."""
    global _has_warned
    if not _has_warned:
        _has_warned = True
        warnings.warn(
            "sparsa's C++ compiler failed on a kernel, so the slower reference back end stands in for any that does "
            f"not build. Point CXX at a newer g++ or clang++.\n{error}",
            RuntimeWarning,
            stacklevel=2,
        )


def with_fallback(module: ModuleType, reference: ModuleType, forced: Callable[[], str | None]) -> ModuleType:
    """`module`, with `reference` behind each function. A kernel is built before its first call writes anything."""

    def guarded(name: str) -> Callable[..., Any]:
        def run(*arguments: Any) -> Any:
            try:
                return getattr(module, name)(*arguments)
            except BuildError as error:
                if forced() == "cpu":
                    raise
                warn_of(error)
            return getattr(reference, name)(*arguments)

        return run

    result = ModuleType(module.__name__)
    for name, value in vars(module).items():
        setattr(result, name, guarded(name) if inspect.isfunction(vars(reference).get(name)) else value)
    return result
