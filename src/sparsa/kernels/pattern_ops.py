# ruff: noqa
"""What the ops over the values of a pattern share: how a pattern crosses a schema, registration, and back ends."""

import functools
import inspect
import math
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, NamedTuple, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from sparsa.kernels.common.dtypes import *
from sparsa.kernels.common.patterns import *
from sparsa.pattern import Pattern
from sparsa.pattern.bitmaps import word_count
from sparsa.pattern.validate import ceil_div
from sparsa.runtime.backend import choose_backend, kernel_module
from sparsa.runtime.replay import may_replay, replayed
from sparsa.runtime.torch_private.shortcuts import may_skip_dispatcher, needs_gradient, operand_places, shorten
from sparsa.runtime.torch_private.subclass import unknown_size

Results = TypeVar("Results", Tensor, tuple[Tensor, Tensor])

_library = torch.library.Library("sparsa", "FRAGMENT")


def define(
    schema: str,
    run: Callable[..., Tensor],
    fake: Callable[..., Tensor],
    save: Callable[..., None],
    backward: Callable[..., Any],
) -> Callable[..., Tensor]:
    """Register a differentiable op of the ``sparsa`` namespace, and return a function that takes all its arguments."""
    name = _library.define(schema, tags=OUTSIDE_GRAPHS)
    op = getattr(torch.ops.sparsa, name).default
    _library.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(op, fake, lib=_library)
    torch.library.register_autograd(op, backward, setup_context=save, lib=_library)
    shorten(op, run)
    operands = operand_places(op)

    def forward(ctx: Any, *arguments: Any) -> Tensor:
        save(ctx, arguments, output := run(*arguments))
        return output

    def gradients(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return tuple(None if isinstance(x, list) else x for x in backward(ctx, *grads))

    methods = {"forward": staticmethod(forward), "backward": staticmethod(gradients)}
    direct: Any = type(name.title().replace("_", ""), (torch.autograd.Function,), methods)

    def call(*arguments: Any) -> Tensor:
        tensors = [x for place in operands if (x := arguments[place]) is not None]
        if not may_skip_dispatcher(tensors):
            return op(*arguments)
        return (direct.apply if needs_gradient(tensors) else run)(*arguments)

    return call


def on_pattern(function: Callable[..., Results]) -> Callable[..., Results]:
    """The body of an op, from a function that takes `pattern` in place of `PATTERN_SCHEMA`, and the back end last.

    Calls that recur on a GPU are replayed, so the function must return new tensors and change nothing else.
    """
    at: int = list(inspect.signature(function).parameters).index("pattern")

    def listed(arguments: tuple[Any, ...]) -> Sequence[Tensor]:
        results = function(*arguments)
        return [results] if isinstance(results, Tensor) else results

    def run(*arguments: Any) -> Any:
        pattern = pattern_from(*arguments[at : at + 6])
        arguments = (*arguments[:at], pattern, *arguments[at + 6 :])
        if not may_replay(pattern.device, arguments[-1]):
            return function(*arguments)
        key = function, *[Tensor if isinstance(x, Tensor) else x for x in arguments[at + 1 :]]
        inputs = [x for x in arguments if isinstance(x, Tensor)]
        results = replayed(pattern._derived.setdefault("replays", {}), key, inputs, lambda: listed(arguments))
        return results[0] if len(results) == 1 else tuple(results)

    return run


def backend_module(
    folder: str, operation: str, operand: Tensor, forced: str | None, any_dtype: bool = False
) -> ModuleType:
    """The module of ``kernels/<folder>`` that serves tensors like `operand`."""
    obstacles = _obstacles(torch.float32 if any_dtype else operand.dtype)
    return kernel_module(folder, choose_backend(operation, operand.device, forced, obstacles))


@functools.cache
def _obstacles(dtype: torch.dtype) -> dict[str, str | None]:
    obstacle = None if dtype in KERNEL_DTYPES else f"it has no {dtype} kernel"
    return {"triton": obstacle, "cpu": obstacle, "reference": None}
