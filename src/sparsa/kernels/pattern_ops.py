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

from sparsa.pattern import Pattern
from sparsa.pattern.bitmaps import word_count
from sparsa.pattern.validate import ceil_div
from sparsa.runtime.backend import choose_backend, kernel_module
from sparsa.runtime.replay import may_replay, replayed
from sparsa.runtime.torch_private.shortcuts import may_skip_dispatcher, needs_gradient, operand_places, shorten
from sparsa.runtime.torch_private.subclass import unknown_size

Results = TypeVar("Results", Tensor, tuple[Tensor, Tensor])

PATTERN_SCHEMA = (
    "Tensor row_offsets, Tensor column_indices, Tensor bitmap_ids, Tensor bitmaps, SymInt[] shape, int block_size"
)
KERNEL_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
ELEMENT_NAMES = {torch.float32: "float", torch.float16: "float16", torch.bfloat16: "bfloat16"}  # as in simd.h
# Inductor's CUDA graphs copy their inputs and own all memory allocated inside them, so no table could be found or kept.
OUTSIDE_GRAPHS = (torch.Tag.cudagraph_unsafe,)

_library = torch.library.Library("sparsa", "FRAGMENT")


class Outline(NamedTuple):
    """What is known of a pattern before its indices are."""

    shape: Sequence[int]
    block_size: int
    may_be_partial: bool


def pattern_arguments(pattern: Pattern) -> tuple[Any, ...]:
    """The arguments that `PATTERN_SCHEMA` names."""
    return *pattern._tensors, pattern.shape, pattern.block_size


def pattern_from(
    row_offsets: Tensor, column_indices: Tensor, bitmap_ids: Tensor, bitmaps: Tensor, shape: Sequence[int], size: int
) -> Pattern:
    """The reverse of `pattern_arguments`, with the pattern's derived tables."""
    return Pattern._from_tensors((row_offsets, column_indices, bitmap_ids, bitmaps), shape, size)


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


def define_pattern_op(
    schema: str, build: Callable[..., Pattern], outline: Callable[..., Outline]
) -> Callable[..., Pattern]:
    """Register an op that computes a pattern, for traced graphs. `outline` takes the same arguments as `build`."""

    def run(*arguments: Any) -> tuple[Tensor, ...]:
        pattern = build(*arguments)
        offsets, columns, ids, bitmaps = pattern._tensors
        if outline(*arguments).may_be_partial and not len(bitmaps):  # The graph was traced for one with bitmaps.
            ids, bitmaps = pattern._ids(), F.pad(bitmaps, (0, 0, 0, 0, 0, 1), value=-1)
        # A compiled graph reuses the memory of results, so they must not be shared with a cache.
        return tuple(tensor.clone() for tensor in (offsets, columns, ids, bitmaps))

    def fake(*arguments: Any) -> tuple[Tensor, ...]:
        shape, size, partial = outline(*arguments)
        count, rows = unknown_size(), math.prod(shape[:-2]) * ceil_div(shape[-2], size)
        table = (unknown_size(1) if partial else 0, size, word_count(size))
        sizes = ((rows + 1,), (count,), (count if partial else 0,), table)
        return tuple(arguments[0].new_empty(size, dtype=torch.int32) for size in sizes)

    tags = (torch.Tag.dynamic_output_shape, *OUTSIDE_GRAPHS)
    name = _library.define(f"{schema} -> (Tensor, Tensor, Tensor, Tensor)", tags=tags)
    op = getattr(torch.ops.sparsa, name).default
    _library.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(op, fake, lib=_library)
    return lambda *arguments: Pattern._wrap(op(*arguments), *outline(*arguments)[:2])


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


def check_values(values: Tensor, pattern: Pattern) -> None:
    """Kernels trust these sizes, and an op can be called without the functional layer's checks."""
    size = pattern.block_size
    if values.shape[-3:] != (pattern.nnz, size, size):
        raise ValueError(f"values {tuple(values.shape)} do not fit {pattern.nnz} blocks of size {size}")
    if values.device != pattern.device:
        raise ValueError(f"the values are on {values.device}, and their pattern is on {pattern.device}")


def backend_module(
    folder: str, operation: str, operand: Tensor, forced: str | None, any_dtype: bool = False
) -> ModuleType:
    """The module of ``kernels/<folder>`` that serves tensors like `operand`."""
    obstacles = _obstacles(torch.float32 if any_dtype else operand.dtype)
    return kernel_module(folder, choose_backend(operation, operand.device, forced, obstacles))


def wide_dtype(dtype: torch.dtype) -> torch.dtype:
    """What arithmetic on `dtype` is done in."""
    return torch.promote_types(dtype, torch.float32) if dtype.is_floating_point or dtype.is_complex else dtype


@functools.cache
def _obstacles(dtype: torch.dtype) -> dict[str, str | None]:
    obstacle = None if dtype in KERNEL_DTYPES else f"it has no {dtype} kernel"
    return {"triton": obstacle, "cpu": obstacle, "reference": None}
