"""Public functions as single nodes of a ``torch.compile`` graph."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor

from sparsa.pattern import Pattern
from sparsa.runtime.dispatch import HANDLERS, dispatch
from sparsa.runtime.torch_private.interception import (
    constant,
    outside_transforms,
    transforms_are_active,
    tree_leaves,
    tree_map,
)
from sparsa.runtime.torch_private.subclass import (
    data_dependence_error,
    eager_after_breaks,
    in_fake_mode,
    overridable_calls,
    plain_calls,
    run_while_tracing,
)

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

COMPILER_HOOKS: list[Callable[[], None]] = []
"""What prepares the compiler for sparse tensors. It runs before each traced operation."""

_FUNCTIONS: dict[str, Callable[..., Any]] = {}
_PATTERN_TAG = "sparsa.Pattern"


def traced(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Keep Dynamo out of a function, whose body is then traced on fake tensors like that of any PyTorch operator.

    Dynamo cannot follow the pattern of a sparse tensor that was computed inside the graph. Arguments may be tensors,
    constants, containers of those, and patterns.
    """
    name = name_of(function)
    _FUNCTIONS[name] = function

    @functools.wraps(function)
    @eager_after_breaks
    def call(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        if not torch.compiler.is_dynamo_compiling():
            note_use()
            return function(*args, **kwargs)
        _allow_in_graph()
        return call_by_name(name, *[_flatten(x) for x in args], **{key: _flatten(x) for key, x in kwargs.items()})

    return call


def note_use() -> None:
    """Precedes each operation, because a tensor becomes an input of Dynamo's graph at its first use."""
    if in_fake_mode():
        for hook in COMPILER_HOOKS:
            hook()


def note_write(sparse: Any) -> None:
    """A graph can neither give an input another pattern nor tell its aliases, so it ends at such a write if it may."""
    if transforms_are_active() or sparse._contents.is_transformed:
        raise NotImplementedError("a sparse tensor cannot be written in place under torch.func; make a new one")
    if sparse._contents.is_input:
        break_graph("a write to a sparse input")


def break_graph(operation: str) -> None:
    """Ends the graph that is being traced before this operation, if it may end."""
    if in_fake_mode() and not in_settled_graph():
        raise data_dependence_error(f"sparsa: {operation} runs between compiled graphs")


def in_settled_graph() -> bool:
    """Whether a graph is being traced that cannot end here: under `fullgraph`, in an export or in a back end."""
    if not in_fake_mode():
        return False
    from sparsa.runtime.torch_private.compiler import may_break_graph

    return not may_break_graph()


def name_of(function: Callable[..., Any]) -> str:
    """What a graph calls a `traced` function."""
    return f"{function.__module__}.{function.__qualname__}"


def untraced(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """For host work, which Dynamo would try to compile: it ends the graph instead.

    A call that takes nothing differentiable runs outside `torch.func`, whose wrappers have no memory to read.
    """

    @functools.wraps(function)
    @eager_after_breaks
    def call(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        if torch.compiler.is_dynamo_compiling():
            return torch.compiler.disable(function)(*args, **kwargs)
        if transforms_are_active() and not any(map(_may_be_differentiable, tree_leaves((args, kwargs)))):
            args, kwargs = tree_map(lambda x: constant(x) if isinstance(x, Tensor) else x, (args, kwargs))
            with outside_transforms():
                return function(*args, **kwargs)
        return function(*args, **kwargs)

    return call


def _may_be_differentiable(x: Any) -> bool:
    """A function may close over such a tensor."""
    return x.is_floating_point() or x.is_complex() or hasattr(x, "_contents") if isinstance(x, Tensor) else callable(x)


def require_indices(sparse: Any, operation: str) -> None:
    """For an operation whose result's pattern is worked out from the indices, which a traced graph does not have."""
    sparse._contents.pattern._require_data(operation)


def specialized(number: Any) -> Any:
    """Dynamo makes an integer that varies symbolic. This ties the graph to its present value."""
    return int(number) if isinstance(number, torch.SymInt) else number


def _flatten(argument: Any) -> Any:
    if isinstance(argument, Pattern):
        return _PATTERN_TAG, tuple(argument._tensors), tuple(argument.shape), argument.block_size
    return argument


def unflatten(argument: Any) -> Any:
    if isinstance(argument, tuple) and argument and argument[0].__class__ is str and argument[0] == _PATTERN_TAG:
        return Pattern._from_tensors(argument[1], argument[2], specialized(argument[3]))
    return argument


def call_by_name(name: str, /, *args: Any, **kwargs: Any) -> Any:
    # Dynamo turns __torch_function__ off around a graph, believing that it has inlined every use.
    with overridable_calls():
        return run_by_name(name, *args, **kwargs)


def run_by_name(name: str, /, *args: Any, **kwargs: Any) -> Any:
    note_use()
    return _FUNCTIONS[name](*map(unflatten, args), **{key: unflatten(x) for key, x in kwargs.items()})


@run_while_tracing
def is_handled(function: Callable[..., Any]) -> bool:
    """Whether the dispatch table has a PyTorch function, asked so that Dynamo does not guard on the table."""
    return function in HANDLERS


def dispatch_in_graph(function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """What `__torch_function__` does under Dynamo: one node that runs the function's handler."""
    _allow_in_graph()
    return call_by_name(_name_of_handled(function), *args, **kwargs)


@run_while_tracing
def _name_of_handled(function: Callable[..., Any]) -> str:
    def call(*args: Any, **kwargs: Any) -> Any:
        result = dispatch(function, args, kwargs)
        if result is not NotImplemented:
            return result
        with plain_calls():
            return function(*args, **kwargs)

    name = torch.overrides.resolve_name(function) or f"{function.__module__}.{function.__name__}"
    _FUNCTIONS[name] = call
    return name


@run_while_tracing
def _allow_in_graph() -> None:
    # Registered only once Dynamo is running, because doing so imports it.
    torch.compiler.allow_in_graph(call_by_name)
