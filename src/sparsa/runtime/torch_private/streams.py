"""The current CUDA stream, without the microseconds that a `torch.cuda.Stream` object costs."""

import torch


def stream_handle(device: torch.device) -> int:
    """Zero for the default stream, and for a CPU."""
    return 0 if device.index is None else torch._C._cuda_getCurrentRawStream(device.index)


def takes_launches(device: torch.device) -> bool:
    """Whether this CUDA device is the current one, and its stream is not being captured."""
    return device.index == torch._C._cuda_getDevice() and not torch._C._cuda_isCurrentStreamCapturing()


def keep_busy(cycles: int) -> None:
    """Occupies the current stream, so that the host can queue what follows before it starts."""
    torch.cuda._sleep(cycles)
