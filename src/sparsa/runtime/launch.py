"""The one door through which Triton and Gluon kernels are launched."""

import functools
from collections.abc import Callable, Hashable
from typing import Any

import torch

# Replaced to compile kernels for a GPU that is not present, instead of running them.
interceptor: Callable[..., Any] | None = None


@functools.cache
def multiprocessors(device: torch.device) -> int:
    # Without a GPU, a few: enough for small problems to have their rows cut.
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 8


def launch(kernel: Any, grid: tuple[int, ...], *args: Any, **options: Any) -> Any:
    """Runs `kernel` on the current stream of its first argument's device. An empty grid runs nothing."""
    if 0 in grid:
        return None
    if interceptor is not None:
        return interceptor(kernel, *args, **options)
    first = args[0] if isinstance(args[0], torch.Tensor) else getattr(args[0], "base", None)
    index = first.get_device() if isinstance(first, torch.Tensor) else -1
    if index < 0 or index == torch.cuda.current_device():
        return kernel.run(*args, grid=grid, warmup=False, **options)
    with torch.cuda.device(index):
        return kernel.run(*args, grid=grid, warmup=False, **options)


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
        compiled[programs, 1, 1](*args)
    else:
        compiled = kernel.run(*args, grid=(programs,), warmup=False, **options)
        if key is not None:
            _compiled[id(kernel), device.index, key] = compiled
