"""Building masks inside a traced graph.

A builder runs on the host, on real numbers. So a graph records only its name and arguments, in one `sparsa::build_mask`
node, whose results have sizes that the compiler may assume nothing about. Exported graphs hold the builders' names.
"""

import functools
import inspect
import json
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec

import torch
from torch import Tensor

from sparsa.masks.mask import Mask
from sparsa.runtime.torch_private.interception import as_user_code, dispatch_is_intercepted
from sparsa.runtime.torch_private.streams import current_device
from sparsa.runtime.torch_private.subclass import eager_after_breaks, in_fake_mode, plain_calls, unknown_size
from sparsa.support.support import DEFAULT_BLOCK_SIZE, combined_block_size
from sparsa.tensor.tracing import traced, untraced

Parameters = ParamSpec("Parameters")

CPU = torch.device("cpu")
_BUILDERS: dict[str, Callable[..., Mask]] = {}


def builder(
    shape_of: Callable[..., Sequence[Any]], name: str | None = None
) -> Callable[[Callable[Parameters, Mask]], Callable[Parameters, Mask]]:
    """Makes a function that returns a mask traceable, and fills in its `device` keyword.

    `shape_of` takes the same arguments, which may be symbolic, and gives the mask's shape. Graphs know the function by
    `name`, or else by its own.
    """

    def decorate(build: Callable[Parameters, Mask]) -> Callable[Parameters, Mask]:
        known_as = name or build.__name__
        assert known_as not in _BUILDERS, known_as
        _BUILDERS[known_as] = build

        @functools.wraps(build)
        def build_or_record(*args: Any, **kwargs: Any) -> Mask:
            device = placed(kwargs.pop("device", None), *args, *kwargs.values())
            if not in_fake_mode():
                return _BUILDERS[known_as](*args, **kwargs, device=device)
            shape, packer = shape_of(*args, **kwargs), _Packer()
            template = json.dumps([packer.pack(args), {key: packer.pack(x) for key, x in kwargs.items()}])
            if packer.tensors:  # If all were constants, PyTorch would try to fold results whose sizes it cannot know.
                packer.tensors.append(torch.empty(0, device=CPU))
            tensors = torch.ops.sparsa.build_mask(known_as, template, packer.numbers, packer.tensors, device)
            return Mask._of_tensors(tensors, shape, _block_size(inspect.signature(build).bind(*args, **kwargs)))

        # Dynamo reaches the body only after a graph break at the call.
        general = traced(untraced(build_or_record))

        @functools.wraps(build)
        @eager_after_breaks
        def call(*args: Any, **kwargs: Any) -> Mask:
            if torch.compiler.is_dynamo_compiling() or dispatch_is_intercepted():
                return general(*args, **kwargs)
            kwargs["device"] = placed(kwargs.get("device"), *args, *kwargs.values())
            return build(*args, **kwargs)

        return call

    return decorate


def _block_size(call: inspect.BoundArguments) -> int:
    """The block size that a call's result will have."""
    call.apply_defaults()
    if call.arguments.get("block_size") is not None:
        return int(call.arguments["block_size"])
    sizes = (x.block_size for x in call.arguments.values() if isinstance(x, Mask))
    return functools.reduce(combined_block_size, sizes, DEFAULT_BLOCK_SIZE)


def placed(device: Any, *arguments: object) -> torch.device:
    """The device asked for, or else that of the first tensor argument off the CPU."""
    if device is None:
        with plain_calls():  # A mask's properties would each go through `__torch_function__`.
            for x in arguments:
                if isinstance(x, Tensor) and not x.is_cpu:
                    return x.device
        return CPU
    if in_fake_mode():
        return torch.empty(0, device=device).device
    return _with_index(device, torch.cuda.is_initialized() and current_device())


@functools.lru_cache(64, typed=True)
def _with_index(device: Any, current: int | bool) -> torch.device:
    return torch.empty(0, device=device).device


class _Packer:
    """Splits arguments into a JSON template and the parts that may change from one run of a graph to the next."""

    def __init__(self) -> None:
        self.numbers: list[Any] = []
        self.tensors: list[Tensor] = []

    def pack(self, argument: Any) -> Any:
        if isinstance(argument, Mask):
            return {"mask": self.pack([argument._tensors, argument.shape, argument.block_size])}
        if isinstance(argument, Tensor):
            self.tensors.append(argument.detach() if argument.requires_grad else argument)
            return {"tensor": len(self.tensors) - 1}
        if isinstance(argument, int | torch.SymInt) and not isinstance(argument, bool):
            self.numbers.append(argument)
            return {"number": len(self.numbers) - 1}
        if isinstance(argument, list | tuple | range):
            return [self.pack(part) for part in argument]
        return float(argument) if isinstance(argument, torch.SymFloat) else argument


def _unpack(template: Any, numbers: list[int], tensors: list[Tensor]) -> Any:
    if isinstance(template, list):
        return [_unpack(part, numbers, tensors) for part in template]
    if not isinstance(template, dict):
        return template
    if "mask" in template:
        return Mask._of_tensors(*_unpack(template["mask"], numbers, tensors))
    return tensors[template["tensor"]] if "tensor" in template else numbers[template["number"]]


torch.library.define(
    "sparsa::build_mask",
    "(str builder, str template, SymInt[] numbers, Tensor[] tensors, Device device)"
    " -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    tags=(torch.Tag.cudagraph_unsafe, torch.Tag.dynamic_output_shape),
)


@torch.library.impl("sparsa::build_mask", "default")
def _build_mask(name: str, template: str, numbers: list[int], tensors: list[Tensor], device: torch.device) -> Any:
    args, kwargs = json.loads(template)
    kwargs = {key: _unpack(x, numbers, tensors) for key, x in kwargs.items()}
    with as_user_code():  # for the tracer of functions
        mask = _BUILDERS[name](*_unpack(args, numbers, tensors), **kwargs, device=device)
    # A compiled graph reuses the memory of results, so they must not be shared with a cache.
    results = mask._support.to_tensors(device)
    return results if mask._support.rule.holds_tensors else tuple(tensor.clone() for tensor in results)


@torch.library.register_fake("sparsa::build_mask")
def _fake_build_mask(name: str, template: str, numbers: Any, tensors: Any, device: torch.device) -> Any:
    program = torch.empty(unknown_size(), dtype=torch.int64, device=CPU)
    return program, *[torch.empty(unknown_size(), dtype=torch.int32, device=device) for _ in range(4)]
