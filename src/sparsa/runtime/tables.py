"""The one store for tables that are derived from patterns, masks and tensors.

A table lives as long as all its owners, of which each keeps its newest few. It is safe to read on any thread or stream.
One that a CUDA graph reads stays for good, because a graph cannot tell when it is freed.
"""

import threading
import weakref
from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple, ParamSpec, TypeVar

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from sparsa.runtime.env import is_capturing
from sparsa.runtime.plan import observed
from sparsa.runtime.torch_private.interception import outside_transforms, transforms_are_active
from sparsa.runtime.torch_private.streams import outside_graph_pool, raw_stream
from sparsa.runtime.torch_private.versions import versions

Parameters = ParamSpec("Parameters")
Table = TypeVar("Table")

_MOST_TABLES = 64  # A program can vary some keys, such as slices, without end.
_PLAIN = frozenset((int, float, bool, str, type(None)))
_lock = threading.Lock()
_captured: dict[int, object] = {}
_of_tensors = WeakIdKeyDictionary()


class _Entry(NamedTuple):
    table: Any
    gpu: int  # the index of the one that holds it, or -1
    built: torch.Event | int | None  # 0 stands for the default stream, which can be waited for at any later time
    streams: set[int]  # that have waited for it, and that the allocator knows to read it


class Tables:
    """The tables of one owner. A table must not refer to its owner, or both outlive their users."""

    def __init__(self, is_captured: bool = False) -> None:
        """With `is_captured`, a CUDA graph computes the owner, and so may compute its tables too."""
        self._entries: dict[Hashable, _Entry] = {}
        self._partners: weakref.WeakKeyDictionary[Tables, Tables] | None = None
        self._is_captured = is_captured

    def peek(self, key: Hashable) -> Any:
        """The table or None, for a caller that queues no work on it."""
        return self._entries[key].table if key in self._entries else None

    def put(self, key: Hashable, table: Table) -> Table:
        """For a table that is built already, and that the caller's own stream order covers."""
        self._entries[key] = _Entry(table, -1, None, set())
        return table

    def get(self, key: Hashable, build: Callable[..., Table], *arguments: Any) -> Table:
        """The table under `key`, which is `build(*arguments)` the first time."""
        table, index, _, streams = entry = self._entries.get(key) or self._add(key, build, arguments)
        if index >= 0 and ((stream := raw_stream(index)) or stream not in streams):  # No graph captures stream 0.
            _share(entry, stream)
        return table

    def _add(self, key: Hashable, build: Callable[..., Any], arguments: tuple[Any, ...]) -> _Entry:
        table = outside_graph_pool(_lasting, build, arguments)
        found = torch.cuda.is_initialized() and _gpu_tensors((table,), 1)
        index = found[0].get_device() if found else -1
        if is_capturing():
            entry = _Entry(table, index, None, set())
            # What a graph computes is empty until it is replayed, so it may be kept only if the owner is too.
            if table is None or (index >= 0 and not self._is_captured):
                return entry._replace(gpu=-1)
        elif index < 0:
            entry = _Entry(table, index, None, set())
        else:
            stream = raw_stream(index)
            entry = _Entry(table, index, stream and torch.accelerator.current_stream(index).record_event(), {stream})
        with _lock:
            if len(self._entries) >= _MOST_TABLES:
                del self._entries[next(iter(self._entries))]
            return self._entries.setdefault(key, entry)  # Another thread's kernel may be reading the one that it built.

    def shared_with(self, other: "Tables") -> "Tables":
        """The tables that are derived from both owners."""
        with _lock:
            if self._partners is None:
                self._partners = weakref.WeakKeyDictionary()
            return self._partners.get(other) or self._partners.setdefault(other, Tables())


def _lasting(build: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    """The table outlives the mode that its first user happens to be in."""
    if not (torch.is_inference_mode_enabled() or transforms_are_active()):
        return build(*arguments)
    with torch.inference_mode(False), outside_transforms():
        return build(*arguments)


def _gpu_tensors(items: Iterable[Any], enough: int = -1) -> list[Tensor]:
    found: list[Tensor] = []
    for x in items:
        if type(x) in _PLAIN:
            continue
        if isinstance(x, Tensor):
            found += [x] * x.is_cuda
        elif isinstance(x, (tuple, list)):
            found += _gpu_tensors(x, enough)
        elif hasattr(x, "__dict__") and getattr(x, "holds_tensors", True) and not (type(x) is Tables or callable(x)):
            found += _gpu_tensors(list(vars(x).values()), enough)
        if len(found) == enough:
            break
    return found


def _share(entry: _Entry, stream: int) -> None:
    if is_capturing():
        if entry.built is not None:  # Or a graph computes it, in memory of its own.
            _captured[id(entry.table)] = entry.table
    elif stream not in entry.streams:
        current = torch.cuda.current_stream(entry.gpu)
        if isinstance(entry.built, int):
            current.wait_stream(torch.cuda.default_stream(entry.gpu))
        elif entry.built is not None:
            entry.built.wait(current)
        for tensor in _gpu_tensors((entry.table,)):
            tensor.record_stream(current)
        entry.streams.add(stream)


def keep_if_capturing(owner: object) -> None:
    """For an owner that is found by its address, which must not go to another while a graph holds its tables."""
    if is_capturing():
        _captured[id(owner)] = owner


def tables_of(first: Tensor, *others: Tensor) -> Tables:
    """The tables that are derived from what some tensors hold, until PyTorch sees one of them written."""
    if first.is_inference():  # It has no version counter.
        return Tables()
    known = _of_tensors.get(first)
    if known is None or known[0] != versions([first]):
        known = _of_tensors[first] = versions([first]), Tables()
    return known[1].shared_with(tables_of(*others)) if others else known[1]


def derived(build: Callable[Parameters, Table]) -> Callable[Parameters, Table]:
    """Makes `build(owner, *key)` a table of `owner`, which a planner may ask for. Pass the key by position."""

    def get(owner: Any, *key: Hashable) -> Any:
        return owner._cached((build, key), build, owner, *key)

    get.__name__, get.__doc__ = build.__name__, build.__doc__
    return observed(get)  # type: ignore[return-value, arg-type]
