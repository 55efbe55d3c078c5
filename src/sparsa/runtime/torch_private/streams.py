"""The current CUDA stream, without the microseconds that a `torch.cuda.Stream` object costs."""

import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import torch

Result = TypeVar("Result")

# A build of PyTorch without CUDA has none of these.
raw_stream: Any = getattr(torch._C, "_cuda_getCurrentRawStream", None)
raw_allocate: Any = getattr(torch._C, "_cuda_cudaCachingAllocator_raw_alloc", None)
raw_free: Any = getattr(torch._C, "_cuda_cudaCachingAllocator_raw_delete", None)
current_device: Any = getattr(torch._C, "_cuda_getDevice", None)


def stream_handle(device: torch.device) -> int:
    """Zero for the default stream, and for a CPU."""
    return 0 if device.index is None else raw_stream(device.index)


def _is_warming_up() -> bool:
    key, trees = "tree_manager_containers", sys.modules.get("torch._inductor.cudagraph_trees")
    # Autograd's threads get it through PyTorch's own thread state, and other threads have none.
    if trees is None or not (hasattr(trees.local, key) or torch._C._is_key_in_tls(key)):
        return False
    manager = trees.get_manager(current_device(), create_if_none_exists=False)
    return (
        bool(manager) and torch.cuda.current_stream() == manager.stream and not torch.cuda.is_current_stream_capturing()
    )


def outside_graph_pool(build: Callable[..., Result], *arguments: Any) -> Result:
    """`build(*arguments)`, in memory that may outlive the call.

    While Inductor warms a CUDA graph up, all that this thread allocates comes from the graph's pool, which reuses it.
    """
    if not (torch.cuda.is_initialized() and _is_warming_up()):
        return build(*arguments)

    stream = torch.cuda.current_stream()

    def on_same_stream() -> Result:
        with torch.cuda.stream(stream):
            return build(*arguments)

    with ThreadPoolExecutor(1) as pool:
        return pool.submit(on_same_stream).result()


def keep_busy(cycles: int) -> None:
    """Occupies the current stream, so that the host can queue what follows before it starts."""
    torch.cuda._sleep(cycles)
