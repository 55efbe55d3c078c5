"""The current CUDA stream, without the microseconds that a `torch.cuda.Stream` object costs."""

import torch


def stream_handle(device: torch.device) -> int:
    """Zero for the default stream, and for a CPU."""
    return 0 if device.index is None else torch._C._cuda_getCurrentRawStream(device.index)
