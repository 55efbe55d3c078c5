"""What PyTorch's schemas and tensors declare about writes, random draws and shared memory."""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import is_traceable_wrapper_subclass
from torch.utils._pytree import tree_leaves


def namespace_of(target: Any) -> str | None:
    """The library of a registered operator, such as "aten". None for anything else."""
    if isinstance(target, torch._ops.OpOverloadPacket):
        return str(target._qualified_op_name.partition("::")[0])
    return target.namespace if isinstance(target, torch._ops.OpOverload) else None


def overloads_of(target: Any, keywords: Collection[str]) -> list[Any]:
    """The overloads that a call with these keywords may reach, without those that only TorchScript has."""
    if not isinstance(target, torch._ops.OpOverloadPacket):
        return [target] if isinstance(target, torch._ops.OpOverload) else []
    return [
        overload
        for overload in (getattr(target, name) for name in target.overloads())
        if torch._C._dispatch_has_kernel(overload.name())
        and all(argument.name in keywords for argument in overload._schema.arguments if argument.is_out)
    ]


def only_returns(overload: Any) -> bool:
    """Whether an operator has a result and writes to no argument.

    `_SchemaInfo` adds the running statistics of normalisations, which their schemas leave out.
    """
    return bool(overload._schema.returns) and not torch._C._SchemaInfo(overload._schema).is_mutable()  # type: ignore[attr-defined]


def storages_of(value: Any) -> set[Any]:
    """The memory of the tensors in `value`. None stands for that of tensors which do not show theirs."""
    found: set[Any] = set()
    for leaf in tree_leaves(value):
        if is_traceable_wrapper_subclass(leaf):
            found |= storages_of([getattr(leaf, name) for name in leaf.__tensor_flatten__()[0]])
        elif isinstance(leaf, Tensor):
            found.add(leaf.untyped_storage() if torch._C._has_storage(leaf) else None)
    return found


NATIVE_MODULES, TENSOR_MODULE = "torch._C", "torch._tensor"  # where PyTorch's functions say that they live
