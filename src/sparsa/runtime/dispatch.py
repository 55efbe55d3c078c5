"""The one table behind ``__torch_function__`` of sparse tensors and masks."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

Handler = TypeVar("Handler", bound=Callable[..., Any])

HANDLERS: dict[Callable[..., Any], list[Callable[..., Any]]] = {}


def implements(*functions: Callable[..., Any]) -> Callable[[Handler], Handler]:
    """Register the decorated handler for PyTorch functions and methods, whose arguments it receives unchanged.

    Several handlers may share a function (``&`` has one for masks and one for sparse tensors), so a handler returns
    ``NotImplemented`` for operands that are not its own.
    """

    def register(handler: Handler) -> Handler:
        for function in functions:
            HANDLERS.setdefault(function, []).append(handler)
        return handler

    return register


def dispatch(function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """The result of the first handler that accepts the call, or ``NotImplemented``."""
    for handler in HANDLERS.get(function, ()):
        result = handler(*args, **kwargs)
        if result is not NotImplemented:
            return result
    return NotImplemented


def unsupported(operation: object, kind: str = "sparse tensors") -> NotImplementedError:
    """The error for an operation that would need a dense copy."""
    name = getattr(operation, "__name__", operation)
    return NotImplementedError(f"{name} is not supported for sparsa's {kind}; call to_dense() first")
