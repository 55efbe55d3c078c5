"""The one door through which Triton and Gluon kernels are launched."""

from collections.abc import Callable
from typing import Any

import torch

# Replaced to compile kernels for a GPU that is not present, instead of running them.
interceptor: Callable[..., Any] | None = None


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
