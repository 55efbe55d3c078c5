"""Derived tables: built once, and safe to read from any thread, stream or CUDA graph."""

import threading
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import torch

from sparsa.runtime.lifetime import is_capturing, keep_if_capturing
from sparsa.runtime.torch_private.streams import stream_handle

Table = TypeVar("Table")
Stream = tuple[int, int]  # the device's index and the stream's handle

_lock = threading.Lock()
_last_builds: dict[Stream, torch.cuda.Event] = {}
_up_to_date: set[Stream] = set()


def remembered(
    tables: dict[Hashable, Any], key: Hashable, build: Callable[[], Table], device: torch.device | None
) -> Table:
    """`tables[key]`, built if need be. `device` is where the work of building it is queued."""
    on_gpu = device is not None and device.type == "cuda"
    if key in tables:
        table: Table = tables[key]
    else:
        with torch.inference_mode(False):
            table = build()
        # What a CUDA graph computes has no contents until the graph is replayed.
        if not is_capturing():
            if on_gpu:
                _note_build(device)
            table = tables.setdefault(key, table)  # Another thread's kernel may be reading the one that it built.
    if on_gpu:
        _wait_for_builds(device)
    keep_if_capturing(table)
    return table


def _note_build(device: Any) -> None:
    own = device.index, stream_handle(device)
    with _lock:
        _last_builds[own] = torch.cuda.current_stream(device).record_event()
        _up_to_date.intersection_update({own})


def _wait_for_builds(device: Any) -> None:
    """Makes the current stream, not the host, wait for the tables that other streams may still be building."""
    own = device.index, stream_handle(device)
    if own in _up_to_date or is_capturing():
        return
    with _lock:
        for stream, event in _last_builds.items():
            if stream != own and stream[0] == own[0]:
                torch.cuda.current_stream(device).wait_event(event)
        _up_to_date.add(own)
