"""Choosing the back end that serves a call."""

import contextlib
import functools
import importlib.util
import os
import threading
import warnings
from collections.abc import Iterator, Mapping

import torch

from sparsa.runtime.env import is_hopper

__all__ = ["backend"]

BACKENDS = ("reference", "cpu", "triton", "hopper", "cuda")


class _Choice(threading.local):
    def __init__(self) -> None:
        self.forced: str | None = None


_choice = _Choice()
_hopper_failure: str | None = None


@contextlib.contextmanager
def backend(name: str) -> Iterator[None]:
    """Forces one back end on this thread: "reference", "cpu", "triton", "hopper" or "cuda".

    A call that it cannot serve raises `ValueError`. The backward pass of a call uses the same back end.
    """
    if name not in BACKENDS:
        raise ValueError(f"backend must be one of {BACKENDS}, got {name!r}")
    previous, _choice.forced = _choice.forced, name
    try:
        yield
    finally:
        _choice.forced = previous


def forced_backend() -> str | None:
    return _choice.forced


def disable_hopper(error: BaseException) -> None:
    """Turns the Gluon kernels off for this process: their API is experimental, and may not match this Triton."""
    global _hopper_failure
    if _hopper_failure is None:
        _hopper_failure = f"Gluon failed ({type(error).__name__}: {str(error).strip()[-300:]})"
        warnings.warn(f"sparsa: {_hopper_failure}; using the portable Triton kernels", RuntimeWarning, stacklevel=2)


@functools.cache
def _triton_obstacle(on_gpu: bool) -> str | None:
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed"
    try:
        if on_gpu:  # This builds Triton's own C module.
            importlib.import_module("triton").runtime.driver.active.utils  # noqa: B018
    except Exception as error:  # Triton raises whatever its compiler or its loader did.
        reason = f"Triton cannot build its launcher, which needs a C compiler and Python.h ({error})"
        warnings.warn(f"sparsa: {reason}; using the slower reference back end", RuntimeWarning, stacklevel=2)
        return reason
    return None


def unavailable(name: str, device: torch.device) -> str | None:
    """Why a back end cannot run on `device`, or None if it can."""
    if name == "reference":
        return None
    if name == "cpu":
        if device.type != "cpu":
            return f"it needs CPU tensors, got {device}"
        from sparsa.runtime.build.cpp import compiler_available

        return None if compiler_available() else "no working C++ compiler was found"
    if device.type != "cuda":
        interpreted = name == "triton" and device.type == "cpu" and os.environ.get("TRITON_INTERPRET") == "1"
        return None if interpreted and not _triton_obstacle(False) else f"it needs CUDA tensors, got {device}"
    if name == "cuda":
        return None if torch.version.hip is None else "it needs an NVIDIA GPU"
    if (reason := _triton_obstacle(True)) is not None:
        return reason
    if name == "hopper":
        return _hopper_failure if is_hopper(device) else "it needs compute capability 9.0"
    return None


def choose_backend(
    operation: str, device: torch.device, forced: str | None, obstacles: Mapping[str, str | None]
) -> str:
    """The forced back end, or the first that can serve. `obstacles` maps each, best first, to why it cannot."""
    if forced is None:
        candidates = ("cpu",) if device.type == "cpu" else ("hopper", "triton", "cuda")
        for name, obstacle in obstacles.items():
            if name == "reference" or (obstacle is None and name in candidates and unavailable(name, device) is None):
                return name
        return "reference"
    if forced == "hopper" and "hopper" not in obstacles:
        forced = "triton"
    reason = unavailable(forced, device) or obstacles.get(forced, None if forced == "reference" else "it has no kernel")
    if reason is not None:
        raise ValueError(f"back end {forced!r} cannot serve {operation}: {reason}")
    return forced
