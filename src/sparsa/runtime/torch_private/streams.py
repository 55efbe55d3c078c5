"""The current CUDA stream, without the microseconds that a `torch.cuda.Stream` object costs."""

import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import torch

Result = TypeVar("Result")

# A build of PyTorch without CUDA has neither.
raw_stream: Any = getattr(torch._C, "_cuda_getCurrentRawStream", None)
current_device: Any = getattr(torch._C, "_cuda_getDevice", None)


def stream_handle(device: torch.device) -> int:
    """Zero for the default stream, and for a CPU."""
    return 0 if device.index is None else raw_stream(device.index)


def outside_graph_pool(build: Callable[[], Result]) -> Result:
    """`build()`, in memory that may outlive the call.

    While Inductor warms a CUDA graph up, all that this thread allocates comes from the graph's pool, which reuses it.
    """
    trees: Any = torch.cuda.is_initialized() and sys.modules.get("torch._inductor.cudagraph_trees")
    manager = trees and trees.get_manager(current_device(), create_if_none_exists=False)
    if (
        not manager
        or (stream := torch.cuda.current_stream()) != manager.stream
        or torch.cuda.is_current_stream_capturing()
    ):
        return build()

    def on_same_stream() -> Result:
        with torch.cuda.stream(stream):
            return build()

    with ThreadPoolExecutor(1) as pool:
        return pool.submit(on_same_stream).result()


def keep_busy(cycles: int) -> None:
    """Occupies the current stream, so that the host can queue what follows before it starts."""
    torch.cuda._sleep(cycles)
