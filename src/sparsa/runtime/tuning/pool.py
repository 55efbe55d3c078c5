"""Copies of a call's arguments, enough of them that each has left the cache before its turn comes again."""

import contextlib
import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

_ALIGNMENT = 256  # Copies keep their original's address modulo this, so that they run the same kernels.
_USUAL_CACHE_BYTES = 64 << 20


@functools.cache
def last_level_cache_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).L2_cache_size)
    with contextlib.suppress(OSError, ValueError):
        sizes = [path.read_text().strip() for path in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size")]
        return max(int(size[:-1]) << (20 if size[-1] == "M" else 10) for size in sizes)
    return _USUAL_CACHE_BYTES


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        spare = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + spare
    with contextlib.suppress(OSError, ValueError, AttributeError):
        return os.sysconf("SC_AVPHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return 1 << 30


def map_tensors(function: Callable[[Tensor], Any], tree: Any) -> Any:
    """Through tuples, named ones included. A pattern is no tuple, so its indices and tables stay shared."""
    if isinstance(tree, Tensor):
        return function(tree)
    if not isinstance(tree, tuple) or isinstance(tree, torch.Size):
        return tree
    parts = [map_tensors(function, part) for part in tree]
    return type(tree)(*parts) if hasattr(tree, "_fields") else tuple(parts)


def tensors_in(tree: Any) -> list[Tensor]:
    found: list[Tensor] = []
    map_tensors(found.append, tree)
    return found


def _span(x: Tensor) -> int:
    """Elements from the first to the last."""
    return 1 + sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True)) if x.numel() else 0


class Pool:
    def __init__(self, arguments: tuple[Any, ...], device: torch.device) -> None:
        self._arguments, self._turn = arguments, 0
        tensors = {id(x): x.detach() for x in tensors_in(arguments)}
        size = sum(_span(x) * x.element_size() + 2 * _ALIGNMENT for x in tensors.values())
        self.copies = max(1, min(2 * last_level_cache_bytes(device) // size + 2, free_bytes(device) // (2 * size)))
        self._stacks = {key: self._stack_of(x) for key, x in tensors.items()}

    def _stack_of(self, x: Tensor) -> Tensor:
        unit, span = _ALIGNMENT // x.element_size(), _span(x)
        shift = x.data_ptr() % _ALIGNMENT // x.element_size()
        pitch = (shift + span) // unit * unit + unit
        memory = x.new_empty(self.copies * pitch)
        memory.view(self.copies, pitch)[:, shift : shift + span] = x.as_strided((span,), (1,))
        return memory.as_strided((self.copies, *x.shape), (pitch, *x.stride()), shift)

    def next(self) -> tuple[Any, ...]:
        self._turn = (self._turn + 1) % self.copies
        arguments: tuple[Any, ...] = map_tensors(lambda x: self._stacks[id(x)][self._turn], self._arguments)
        return arguments
