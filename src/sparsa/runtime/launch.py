"""The one door through which Triton and Gluon kernels are launched."""

import contextlib
import functools
import threading
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import torch

from sparsa.runtime.bound_launch import Binder, binder_of
from sparsa.runtime.torch_private.streams import stream_handle
from sparsa.runtime.torch_private.subclass import outside_tracing

# Replaced to compile kernels for a GPU that is not present, instead of running them.
interceptor: Callable[..., Any] | None = None


@functools.cache
def multiprocessors(device: torch.device) -> int:
    # Without a GPU, a few: enough for small problems to have their rows cut.
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 8


class Repeater(NamedTuple):
    """Two ways to repeat a launch on the same stream, with other arguments."""

    start: Callable[..., object]
    bind: Binder | None = None


Report = Callable[[Repeater, tuple[Any, ...]], None]


class _Thread(threading.local):
    report: Report | None = None


_thread = _Thread()


@contextlib.contextmanager
def reporting_to(report: Report) -> Iterator[None]:
    """Tells of each launch on this thread: how to repeat it, and its arguments."""
    previous, _thread.report = _thread.report, report
    try:
        yield
    finally:
        _thread.report = previous


def _repeater(compiled: Any, grid: tuple[int, ...]) -> Repeater:
    grid, stream = (*grid, 1, 1)[:3], stream_handle(torch.device("cuda", torch.cuda.current_device()))
    return Repeater(functools.partial(compiled[grid], stream=stream), binder_of(compiled, grid, stream))


def _run(kernel: Any, grid: tuple[int, ...], args: tuple[Any, ...], options: dict[str, Any]) -> Any:
    options["enable_fp_fusion"] = True  # Triton 3.9 warns that it will stop being the default.
    if _thread.report is None:
        return kernel.run(*args, grid=grid, warmup=False, **options)
    with outside_tracing():  # The interpreter copies tensors.
        compiled = kernel.run(*args, grid=grid, warmup=False, **options)
    if compiled is None:  # in the interpreter
        _thread.report(Repeater(functools.partial(kernel.run, grid=grid, warmup=False, **options)), args)
    else:
        constants = (options.get(parameter.name, parameter.default) for parameter in kernel.params[len(args) :])
        _thread.report(_repeater(compiled, grid), (*args, *constants))
    return compiled


def launch(kernel: Any, grid: tuple[int, ...], *args: Any, **options: Any) -> Any:
    """Runs `kernel` on the current stream of its first argument's device. An empty grid runs nothing."""
    if 0 in grid:
        return None
    if interceptor is not None:
        return interceptor(kernel, *args, **options)
    first = args[0] if isinstance(args[0], torch.Tensor) else getattr(args[0], "base", None)
    index = first.get_device() if isinstance(first, torch.Tensor) else -1
    if index < 0 or index == torch.cuda.current_device():
        return _run(kernel, grid, args, options)
    with torch.cuda.device(index):
        return _run(kernel, grid, args, options)


_compiled: dict[Hashable, Any] = {}


def launch_known(kernel: Any, key: Hashable, device: torch.device, programs: int, *args: Any, **options: Any) -> None:
    """`launch` without Triton's inspection of every argument, which costs more than the launch itself.

    `key` must determine all that Triton would specialise on: types, alignments, constants and options.
    Constants are passed by position. A key of None promises nothing.
    """
    if interceptor is not None or device.index is None:
        launch(kernel, (programs,), *args, **options)
    elif device.index != torch.cuda.current_device():
        with torch.cuda.device(device):
            launch_known(kernel, key, device, programs, *args, **options)
    elif (compiled := _compiled.get((id(kernel), device.index, key))) is not None:
        compiled[programs, 1, 1](*args, stream=stream_handle(device))
        if _thread.report is not None:
            _thread.report(_repeater(compiled, (programs,)), args)
    else:
        compiled = _run(kernel, (programs,), args, options)
        if key is not None:
            _compiled[id(kernel), device.index, key] = compiled
