"""What a wrapper subclass needs from PyTorch's internals, with and without a compiler."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils.data._utils.collate import default_collate_fn_map

Subclass = TypeVar("Subclass", bound=Tensor)
Function = TypeVar("Function", bound=Callable[..., Any])

plain_calls = torch._C.DisableTorchFunctionSubclass
"""A context in which calls skip ``__torch_function__`` and reach autograd and ``__torch_dispatch__``."""

overridable_calls = torch._C._EnableTorchFunction
"""The opposite of `plain_calls`."""

_FAKE_MODE = torch._C._TorchDispatchModeKey.FAKE


def make_wrapper(cls: type[Subclass], shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Subclass:
    """A tensor with no memory of its own."""
    wrapper = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)
    torch._C._set_throw_on_mutable_data_ptr(wrapper)  # C++ code, as in `to_dlpack`, would follow a null pointer.
    return wrapper  # type: ignore[return-value]


def in_fake_mode() -> bool:
    """Whether tensors made now would hold no data, as while compiling or exporting."""
    return torch._C._get_dispatch_mode(_FAKE_MODE) is not None


def fake_mode_of(tensor: Tensor) -> AbstractContextManager[Any]:
    """A context in which new tensors are fake if this one is."""
    return getattr(tensor, "fake_mode", None) or nullcontext()


def outside_tracing() -> AbstractContextManager[Any]:
    """A context in which tensors are real and operations go unrecorded, even while compiling."""
    return _disable_current_modes()


def is_view(tensor: Tensor) -> bool:
    with plain_calls():
        return tensor._is_view()


def view_base(tensor: Tensor) -> Tensor:
    """The tensor whose `grad_fn` changes when autograd records a write to this one, or to another view of it."""
    return tensor if tensor._base is None else tensor._base


def collate_with(function: Callable[[Any], Any], *classes: type) -> None:
    """Makes `default_collate` hand a batch of these classes to `function`."""
    default_collate_fn_map.update(dict.fromkeys(classes, lambda batch, collate_fn_map=None: function(batch)))


def mark_unbacked(tensor: Tensor, dim: int) -> None:
    """Make Dynamo compile once for every size of ``dim``, 0 and 1 included, without importing it."""
    if type(tensor) is Tensor:
        tensor.__dict__.update(_dynamo_unbacked_indices={dim}, _has_dynamo_dim_marking=True)


def run_while_tracing(function: Function) -> Function:
    """``torch.compiler.assume_constant_result`` without importing Dynamo."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def eager_after_breaks(function: Function) -> Function:
    """Dynamo may inline the function, but never compiles it, or what it calls, as a frame of its own.

    Such a frame would not be guarded on the PyTorch function that it is given, and so would run another's code.
    """
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def unknown_size(least: int = 0) -> Any:
    """`new_dynamic_size` for an operator's fake results, which unlike that works without `fullgraph=True`."""
    from torch._library.fake_impl import allocate_size

    context = torch.library.get_ctx()
    if context._shape_env is None:
        return context.new_dynamic_size()
    size = allocate_size(context._shape_env, least)
    # Dynamo sees a whole sparse operation as one node, whose result need not have this size.
    context._shape_env.ignorable_fresh_unbacked_symbols.append(size.node.expr)
    return size


def data_dependence_error(explanation: str) -> Exception:
    """The error at which Dynamo ends its graph and makes the call eagerly."""
    from torch._subclasses.fake_tensor import DynamicOutputShapeException

    error = DynamicOutputShapeException(torch.ops.aten.nonzero.default)
    error.add_note(explanation)
    return error


def foreach_function(name: str) -> Callable[..., Any] | None:
    """The list form of a pointwise operation, as optimisers call it."""
    return getattr(torch, f"_foreach_{name}", None)


FUSED_UPDATES = (
    torch._fused_adam_,
    torch._fused_adamw_,
    torch._fused_sgd_,
    torch._fused_adagrad_,
    torch._amp_foreach_non_finite_check_and_unscale_,
)
COPY_OPERATOR = torch.ops.aten._to_copy
SPARSE_SUM = torch._sparse_sum  # what `torch.sparse.sum` calls
INNER_PAD = torch._C._nn.pad  # what Dynamo records for `F.pad`
