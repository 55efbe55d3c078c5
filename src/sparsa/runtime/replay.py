"""Repeats a GPU call without the Python that planned it, which takes longer than most kernels do.

A call that recurs is watched once. If all it did was allocate, take views and launch kernels, later calls like it
allocate the same and launch the same, on their own tensors. Any other call goes on taking the long way.
"""

import functools
from collections.abc import Callable, Hashable, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparsa.runtime import launch
from sparsa.runtime.bound_launch import Bound
from sparsa.runtime.torch_private.interception import Watcher, dispatch_is_intercepted
from sparsa.runtime.torch_private.shortcuts import allocator_for
from sparsa.runtime.torch_private.streams import stream_handle, takes_launches
from sparsa.runtime.tuning.tuner import standing_choices

Tensors = Sequence[Tensor | None]
Filler = Callable[[list[Any]], Any]  # makes an argument from a call's inputs and allocations

_CALLS_BEFORE_WATCHING = 2  # Watching costs as much as several calls, and the first builds tables.
_MOST_KEYS = 64
_MOST_BINDINGS = 256  # The layers of a model may share a recording, each with addresses of its own.
_aten = torch.ops.aten
_EMPTY = {_aten.empty, _aten.empty_like, _aten.empty_strided, _aten.new_empty, _aten.new_empty_strided}
_ZEROS = {_aten.zeros, _aten.new_zeros}


class _Allocation(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    fill: float | None


class _Recording(NamedTuple):
    """It holds the tables that the kernels read, and none of the watched call's own tensors."""

    allocate: Callable[..., Tensor]
    allocations: list[_Allocation]
    launches: list[tuple[launch.Repeater, Filler]]
    results: list[int | None]
    # By the addresses of a call's tensors, which PyTorch's allocator repeats from step to step.
    bindings: dict[Hashable, list[Bound] | None] | None = None

    def play(self, inputs: Tensors, addresses: list[int]) -> Tensors:
        tensors = list(inputs)
        for shape, strides, dtype, fill in self.allocations:
            tensor = self.allocate(shape, strides, dtype)
            tensors.append(tensor if fill is None else tensor.fill_(fill))
            addresses.append(tensor.data_ptr())
        place = tuple(addresses)
        if self.bindings is None or (bound := self.bindings.get(place) or self._bind(place, tensors)) is None:
            for repeater, arguments in self.launches:
                repeater.start(*arguments(tensors))
        else:
            for start in bound:
                start()
        return [None if slot is None else tensors[slot] for slot in self.results]

    def _bind(self, addresses: Hashable, tensors: list[Tensor | None]) -> list[Bound] | None:
        """None for addresses that are new. Binding takes longer than launching does."""
        assert self.bindings is not None
        bound = None
        if addresses in self.bindings:
            bound = [bind(arguments(tensors)) for (_, bind), arguments in self.launches if bind]
        elif len(self.bindings) >= _MOST_BINDINGS:
            self.bindings.clear()
        self.bindings[addresses] = bound
        return bound


def _place_of(tensor: Tensor) -> Hashable:
    """PyTorch hands out aliases of some allocations, so they are not known by identity."""
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


def _memory_of(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _tuple_with(
    make: Callable[..., Any], fixed: list[Any], fillers: list[tuple[int, Filler]], tensors: list[Any]
) -> Any:
    items = fixed.copy()
    for place, filler in fillers:
        items[place] = filler(tensors)
    return make(items)


def _descriptor_with(kind: type, fields: dict[str, Any], base: Filler, tensors: list[Any]) -> object:
    descriptor: object = object.__new__(kind)
    descriptor.__dict__.update(fields, base=base(tensors))
    return descriptor


class _Recorder(Watcher):
    def __init__(self, inputs: Tensors, device: torch.device) -> None:
        super().__init__()
        self.device, self.inputs, self.repeatable = device, len(inputs), True
        self.tensors: list[Any] = list(inputs)  # Allocations are held, so that no two share an address.
        self.unused: Hashable = None  # the place of the last allocation, until a launch
        self.recording = _Recording(allocator_for(device), [], [], [])

    def saw(self, operator: Any, args: Sequence[Any], result: Any) -> None:
        kind, allocations = operator.overloadpacket, self.recording.allocations
        if kind in _EMPTY or kind in _ZEROS:
            self.repeatable &= result.device == self.device
            self.tensors.append(result)
            self.unused = _place_of(result)
            fill = 0 if kind in _ZEROS else None
            allocations.append(_Allocation(tuple(result.shape), result.stride(), result.dtype, fill))
        elif operator is _aten.fill_.Scalar and _place_of(args[0]) == self.unused:
            allocations[-1] = allocations[-1]._replace(fill=args[1])
        elif kind is _aten.promote_types:
            pass
        elif not (operator.is_view and isinstance(result, Tensor) and result.data_ptr() == args[0].data_ptr()):
            self.repeatable = False

    def launched(self, repeater: launch.Repeater, arguments: tuple[Any, ...]) -> None:
        self.unused = None
        if (filler := self._filler(arguments)) is None:
            self.repeatable = False
        else:
            self.recording.launches.append((repeater, filler))

    def _filler(self, argument: Any) -> Filler | None:
        """None for an argument that is the same in every call. A kernel reads only the address of a tensor."""
        if isinstance(argument, Tensor):
            memory, start = _memory_of(argument), (argument.data_ptr(), argument.dtype)
            own = [(slot, x) for slot, x in enumerate(self.tensors) if x is not None and _memory_of(x) == memory]
            slot = next((slot for slot, x in own if (x.data_ptr(), x.dtype) == start), None)
            self.repeatable &= slot is not None or not own
            return None if slot is None else itemgetter(slot)
        if isinstance(argument, tuple):
            found = [self._filler(item) for item in argument]
            fixed = [None if filler else item for item, filler in zip(argument, found, strict=True)]
            fillers = [(place, filler) for place, filler in enumerate(found) if filler]
            return (
                functools.partial(_tuple_with, getattr(argument, "_make", tuple), fixed, fillers) if fillers else None
            )
        if base := isinstance(getattr(argument, "base", None), Tensor) and self._filler(argument.base):
            return functools.partial(_descriptor_with, type(argument), {**vars(argument), "base": None}, base)
        return None

    def finish(self, results: Tensors) -> _Recording | None:
        slots = {_place_of(x): slot for slot, x in enumerate(self.tensors) if slot >= self.inputs and x.numel()}
        places = [None if x is None else _place_of(x) for x in results]
        if not (self.repeatable and self.recording.launches and set(places) <= {None, *slots}):
            return None
        binds = all(repeater.bind for repeater, _ in self.recording.launches)
        return self.recording._replace(results=[slots.get(place) for place in places], bindings={} if binds else None)


def may_replay(device: torch.device, backend: str | None) -> bool:
    """Whether calls run as Triton launches on the current stream, with nothing that must see each one."""
    # On ROCm, kernels are specialised on the sizes of storages too. On a CPU, Triton means its interpreter.
    usable = torch.version.hip is None and takes_launches(device) if device.type == "cuda" else backend == "triton"
    return usable and backend != "reference" and launch.interceptor is None and not dispatch_is_intercepted()


def replayed(known: dict[Hashable, Any], key: Hashable, inputs: Tensors, run: Callable[[], Tensors]) -> Tensors:
    """`run()`, whose results are new tensors. Ask `may_replay` first. The first input is not None.

    What it does may depend on `key`, on the layouts of `inputs` and on the owner of `known`, but not on any data.
    """
    if (choices := standing_choices()) is None:
        return run()
    first: Any = inputs[0]
    device, precision = first.device, first.dtype is torch.float32 and torch.backends.cuda.matmul.fp32_precision
    facts = [key, choices, stream_handle(device), torch.are_deterministic_algorithms_enabled(), precision]
    addresses: list[int] = []
    for x in inputs:
        if x is None:
            facts.append(None)
        else:
            addresses.append(address := x.data_ptr())
            facts += x.shape, x.stride(), x.dtype, x.get_device(), address & 15, addresses.index(address)
    key = tuple(facts)
    found = known.get(key, 0)
    if type(found) is _Recording:
        return found.play(inputs, addresses)
    if found is None:
        return run()
    if len(known) >= _MOST_KEYS:
        known.clear()
    if found < _CALLS_BEFORE_WATCHING:
        known[key] = found + 1
        return run()
    recorder = _Recorder(inputs, device)
    with launch.reporting_to(recorder.launched), recorder:
        results = run()
    known[key] = recorder.finish(results)
    return results
