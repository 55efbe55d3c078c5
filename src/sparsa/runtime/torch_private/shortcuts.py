"""Calling an operator's body without the dispatcher, which costs more than a small kernel does."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from sparsa.runtime.torch_private.interception import dispatch_is_intercepted, forward_mode_is_active
from sparsa.runtime.torch_private.subclass import eager_after_breaks

_PLAIN = (Tensor, torch.nn.Parameter)

_is_compiling, _is_tracing, _has_storage = torch.compiler.is_compiling, torch._C._is_tracing, torch._C._has_storage
any_autocast = torch._C._is_any_autocast_enabled


def may_skip_dispatcher(tensors: Sequence[Any]) -> bool:
    """Whether it would do nothing with these operands but autograd's work. All but the first may be None."""
    # `is_eager` and `is_literal`, written out: calling them would add a twentieth to a layer's time on the host.
    if _is_compiling() or dispatch_is_intercepted() or _is_tracing() or forward_mode_is_active() or tensors[0] is None:
        return False
    for x in tensors:
        if x is None:
            continue
        if type(x) not in _PLAIN or x.is_meta or x.is_nested or not _has_storage(x):
            return False
        if x.is_neg() or x.is_conj() or x._is_zerotensor():
            return False
    return True


def needs_gradient(tensors: Sequence[Tensor | None]) -> bool:
    if torch.is_grad_enabled():
        for x in tensors:
            if x is not None and x.requires_grad:
                return True
    return False


def direct_apply(function: Any) -> Callable[..., Any]:
    """`function.apply` without the Python that looks for `torch.func`."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


def allocator_for(device: torch.device) -> Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], Tensor]:
    """`torch.empty_strided` as Inductor calls it, in half the time. A CUDA device must be the current one."""
    natives: Any = torch._C._dynamo.guards
    if device.type in ("cuda", "cpu"):
        return natives._empty_strided_cuda if device.type == "cuda" else natives._empty_strided_cpu
    return lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype, device=device)


class _Shortcut:
    def __init__(self, op: Any, body: Callable[..., Any], operands: Sequence[int]) -> None:
        self.dispatched, self.body, self.operands = op._op, body, operands
        self.count = sum(not argument.has_default_value() for argument in op._schema.arguments)

    def __hash__(self) -> int:
        return hash(self.dispatched)  # which is the operator's hash too

    @eager_after_breaks
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        is_watched = torch._C._is_torch_function_mode_enabled() or torch._C._autograd._profiler_enabled()
        if len(args) >= self.count and not (kwargs or is_watched):
            tensors = [args[place] for place in self.operands]
            if may_skip_dispatcher(tensors) and not needs_gradient(tensors):
                return self.body(*args)
        return self.dispatched(*args, **kwargs)


def shorten(op: Any, body: Callable[..., Any], operands: Sequence[int]) -> None:
    """Lets compiled and exported graphs, which call the overload `op` by name, reach its `body` directly."""
    op._op = _Shortcut(op, body, operands)
