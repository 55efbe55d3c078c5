"""Whether anything is watching PyTorch calls, in which case an eager shortcut past the dispatcher would be wrong."""

import contextlib
from typing import Any

import torch
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._pytree import tree_flatten as tree_flatten
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map as tree_map

_NOTHING = contextlib.nullcontext()
_PRE_DISPATCH = torch._C.DispatchKey.PreDispatch  # Its modes have a stack of their own.


def dispatch_is_intercepted() -> bool:
    """True under a dispatch mode (fake tensors, tracing, selective checkpointing) or a `torch.func` transform."""
    return (
        torch._C._len_torch_dispatch_stack() > 0
        or torch._C._are_functorch_transforms_active()
        or torch._C._dispatch_tls_is_dispatch_key_included(_PRE_DISPATCH)
    )


def is_eager(tensor: torch.Tensor) -> bool:
    """Whether a tensor holds data and nothing records what is done with it."""
    if torch.compiler.is_compiling() or type(tensor) not in (torch.Tensor, torch.nn.Parameter):
        return False
    return not (tensor.is_meta or dispatch_is_intercepted() or torch._C._is_tracing())


def is_transformed() -> bool:
    """Whether `torch.func` or forward mode is at work, which an `autograd.Function` serves and an op does not."""
    if torch.compiler.is_dynamo_compiling():
        return False
    innermost = torch._C._functorch.peek_interpreter_stack()
    if innermost is None:
        return forward_mode_is_active()
    return innermost.key() != torch._C._functorch.TransformType.Functionalize


def outside_transforms() -> contextlib.AbstractContextManager[Any]:
    """A context in which `torch.func` wraps no new tensor."""
    return temporarily_clear_interpreter_stack() if torch._C._are_functorch_transforms_active() else _NOTHING


def is_literal(tensor: torch.Tensor) -> bool:
    """Whether its memory holds its elements. PyTorch negates, conjugates, batches and makes zeros lazily."""
    return torch._C._has_storage(tensor) and not (tensor.is_neg() or tensor.is_conj() or tensor._is_zerotensor())


def literal(tensor: Any) -> Any:
    """The same elements, or None, for a kernel that is not reached through the dispatcher."""
    if tensor is None or is_literal(tensor):
        return tensor
    if not torch._C._has_storage(tensor):
        raise NotImplementedError("this sparsa operation takes no batched gradients; pass vectorize=False")
    return (
        torch.zeros_like(tensor, memory_format=torch.contiguous_format) if tensor._is_zerotensor() else tensor.clone()
    )


def forward_mode_is_active() -> bool:
    """True where tensors may carry tangents without requiring gradients."""
    return forward_ad._current_level >= 0
