"""The list and fused operations that optimisers, gradient clipping and gradient scaling call."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from sparsa.functional.pointwise import RULES
from sparsa.runtime.dispatch import implements
from sparsa.runtime.torch_private.subclass import FUSED_UPDATES, foreach_function
from sparsa.tensor import SparseTensor, entries, unwrap_stored
from sparsa.tensor.pattern_ops import require_same

__all__: list[str] = []


def _item(argument: Any, at: int) -> Any:
    return argument[at] if isinstance(argument, list | tuple) else argument


def _single_function(name: str) -> Callable[..., Any]:
    """What the list operation of this name does to one tensor."""
    if name in ("maximum_", "minimum_"):
        return Tensor.clamp_min_ if name == "maximum_" else Tensor.clamp_max_
    if name in ("maximum", "minimum"):
        return torch.clamp_min if name == "maximum" else torch.clamp_max
    if name.startswith("addc"):
        return lambda x, a, b, value=1, scalars=None: getattr(x, name)(
            a, b, value=value if scalars is None else scalars
        )
    if name == "norm":
        return torch.linalg.vector_norm
    return getattr(Tensor if name.endswith("_") else torch, name)


def _register_list_form(name: str) -> None:
    function = foreach_function(name)
    if function is None:
        return
    single = _single_function(name)

    @implements(function)
    def handler(*args: Any, **kwargs: Any) -> Any:
        lengths = {len(x) for x in (*args, *kwargs.values()) if isinstance(x, list | tuple)}
        if len(lengths) != 1:
            raise ValueError(f"the lists given to {function.__name__} must have one length, got {sorted(lengths)}")
        results = tuple(
            single(*[_item(x, at) for x in args], **{key: _item(x, at) for key, x in kwargs.items()})
            for at in range(lengths.pop())
        )
        return args[0] if name.endswith("_") else results


for _name in (*RULES, "copy", "norm"):
    _register_list_form(_name)
    _register_list_form(f"{_name}_")


def _register_fused(function: Callable[..., Any]) -> None:
    @implements(function)
    def handler(*args: Any, **kwargs: Any) -> Any:
        plain = [list(x) if isinstance(x, list | tuple) else x for x in args]
        updated = [(at, x) for at, x in enumerate(args[0]) if isinstance(x, SparseTensor)]
        for at, first in updated:
            for column in (x for x in plain if isinstance(x, list) and x and x[at].dim()):
                if not isinstance(column[at], SparseTensor) or column[at]._is_transposed != first._is_transposed:
                    raise ValueError("a fused optimiser needs a sparse parameter's gradient and state laid out like it")
                column[at], pattern, _ = unwrap_stored(column[at])
                require_same(column[at], pattern, first._contents.pattern, "a fused optimiser")
        if any(isinstance(x, SparseTensor) for column in plain if isinstance(column, list) for x in column):
            raise ValueError("a fused optimiser cannot apply a sparse gradient to a dense parameter")
        function(*plain, **kwargs)
        for _, first in updated:
            absent = entries.absent_entries(first._contents.pattern)
            if absent is not None:
                first._contents.values.masked_fill_(absent, 0)
            increment_version(first)
        return None


for _function in FUSED_UPDATES:
    _register_fused(_function)
