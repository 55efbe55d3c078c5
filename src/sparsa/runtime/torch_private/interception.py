"""Whether anything is watching PyTorch calls, in which case an eager shortcut past the dispatcher would be wrong."""

import contextlib
from collections.abc import Iterator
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

transforms_are_active = torch._C._are_functorch_transforms_active
is_wrapped = torch._C._functorch.is_functorch_wrapped_tensor


def dispatch_is_intercepted() -> bool:
    """True under a dispatch mode (fake tensors, tracing, selective checkpointing) or a `torch.func` transform."""
    return (
        torch._C._len_torch_dispatch_stack() > 0
        or transforms_are_active()
        or torch._C._dispatch_tls_is_dispatch_key_included(_PRE_DISPATCH)
    )


def is_eager(tensor: torch.Tensor) -> bool:
    """Whether a tensor holds data and nothing records what is done with it."""
    if torch.compiler.is_compiling() or type(tensor) not in (torch.Tensor, torch.nn.Parameter):
        return False
    return not (tensor.is_meta or dispatch_is_intercepted() or torch._C._is_tracing())


def is_transformed() -> bool:
    """Whether `torch.func` or forward mode is at work, which an `autograd.Function` serves and no library op does."""
    if torch.compiler.is_dynamo_compiling():
        return False
    innermost = torch._C._functorch.peek_interpreter_stack()
    if innermost is None:
        return forward_mode_is_active()
    return innermost.key() != torch._C._functorch.TransformType.Functionalize


def outside_transforms() -> contextlib.AbstractContextManager[Any]:
    """A context for making tensors that outlive the call. `torch.func` would wrap them, and a wrapper has no memory."""
    return temporarily_clear_interpreter_stack() if transforms_are_active() else _NOTHING


def constant(indices: torch.Tensor) -> torch.Tensor:
    """Indices or a layout without the wrappers that `torch.func` puts around everything that is computed inside it."""
    while not torch.compiler.is_dynamo_compiling() and is_wrapped(indices):
        if torch._C._functorch.is_batchedtensor(indices):
            raise NotImplementedError(
                "under vmap, all items share one pattern, so it cannot come from a mapped tensor; "
                "build the pattern first, and call pattern.sample(dense) or pass values"
            )
        indices = torch._C._functorch.get_unwrapped(indices)
    return indices


def may_need_gradient(tensor: torch.Tensor) -> bool:
    """`requires_grad`, which the wrappers of `torch.func` hide."""
    return tensor.requires_grad or (not torch.compiler.is_dynamo_compiling() and is_wrapped(tensor))


def is_literal(tensor: torch.Tensor) -> bool:
    """Whether its memory holds its elements. PyTorch negates, conjugates, batches and makes zeros lazily."""
    return torch._C._has_storage(tensor) and not (tensor.is_neg() or tensor.is_conj() or tensor._is_zerotensor())


def forward_mode_is_active() -> bool:
    """True where tensors may carry tangents without requiring gradients."""
    return forward_ad._current_level >= 0


@contextlib.contextmanager
def as_user_code() -> Iterator[None]:
    """Turns on `__torch_function__` and `vmap`, which a compiled graph may have turned off for its operators."""
    excluded = torch._C._dispatch_tls_local_exclude_set()
    for name in "Batched", "VmapMode", "DynamicLayerFrontMode", "DynamicLayerBackMode":
        excluded = excluded.remove(getattr(torch._C.DispatchKey, f"FuncTorch{name}"))
    included = torch._C._dispatch_tls_local_include_set()
    with torch._C._EnableTorchFunction(), torch._C._ForceDispatchKeyGuard(included, excluded):
        yield
