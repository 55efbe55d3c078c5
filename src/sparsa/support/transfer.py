"""Copies to a GPU that do not wait for it."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from sparsa.runtime.tables import keep_if_capturing


def uploaded(arrays: Sequence[NDArray[Any]], device: torch.device, dtype: torch.dtype = torch.int32) -> list[Tensor]:
    """New contiguous tensors, made by one copy. Each starts at a multiple of 16 bytes."""
    if len(arrays) == 1:
        staging = torch.empty(arrays[0].shape, dtype=dtype, device="cpu", pin_memory=device.type == "cuda")
        staging.numpy()[...] = arrays[0]
        return [_sent(staging, device)]
    step = 16 // dtype.itemsize
    starts = [0, *itertools.accumulate(array.size + -array.size % step for array in arrays)]
    staging = torch.empty(starts[-1], dtype=dtype, device="cpu", pin_memory=device.type == "cuda")
    numbers = staging.numpy()
    for array, start in zip(arrays, starts, strict=False):
        numbers[start : start + array.size] = array.ravel()
    whole = _sent(staging, device)
    return [whole[start : start + array.size].view(array.shape) for array, start in zip(arrays, starts, strict=False)]


def moved(tensor: Tensor, device: torch.device) -> Tensor:
    """`tensor.to(device)`, for a tensor that is never written."""
    return _sent(tensor.pin_memory(), device) if tensor.is_cpu and device.type == "cuda" else tensor.to(device)


def _sent(staging: Tensor, device: torch.device) -> Tensor:
    keep_if_capturing(staging)  # Every replay reads it.
    return staging.to(device, non_blocking=True)
