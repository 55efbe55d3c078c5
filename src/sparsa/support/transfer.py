"""Copies to a GPU that do not wait for it."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sparsa.runtime.env import is_capturing
from sparsa.runtime.tables import keep_if_capturing

_NUMPY = {torch.int32: np.int32, torch.int64: np.int64}
_MOST_INLINE_BYTES = 1 << 16  # CUDA sends so many with the command itself, which is quicker than pinning them.


def uploaded(arrays: Sequence[NDArray[Any]], device: torch.device, dtype: torch.dtype = torch.int32) -> list[Tensor]:
    """New contiguous tensors, made by one copy. Each starts at a multiple of 16 bytes."""
    if len(arrays) == 1:
        return [moved(torch.from_numpy(arrays[0].astype(_NUMPY[dtype], order="C")), device)]
    step = 16 // dtype.itemsize
    starts = [0, *itertools.accumulate(array.size + -array.size % step for array in arrays)]
    numbers = np.zeros(starts[-1], _NUMPY[dtype])
    for array, start in zip(arrays, starts, strict=False):
        numbers[start : start + array.size] = array.ravel()
    whole = moved(torch.from_numpy(numbers), device)
    return [whole[start : start + array.size].view(array.shape) for array, start in zip(arrays, starts, strict=False)]


def moved(tensor: Tensor, device: torch.device) -> Tensor:
    """`tensor.to(device)`, for a tensor that is never written."""
    if not tensor.is_cpu or device.type != "cuda":
        return tensor.to(device)
    if tensor.nbytes > _MOST_INLINE_BYTES or is_capturing():
        tensor = tensor.pin_memory()
        keep_if_capturing(tensor)  # Every replay reads it.
    return tensor.to(device, non_blocking=True)
