"""The arithmetic and the memory traffic that a model's operators need. Sparse ones count their stored entries."""

import math
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import flop_registry

from sparsa.kernels.attention.op import attention
from sparsa.runtime.torch_private.interception import TorchDispatchMode, tree_leaves


def _attention(result: Any, *arguments: Any) -> int:
    call = attention.operator.restore(arguments)
    q, v, support = call.q, call.v, call.mask.support(call.q.shape[2], call.k.shape[2])
    return 2 * (q.shape[3] + v.shape[3]) * support.count() * math.prod(q.shape[:2]) // max(1, support.entries)


_SPARSE_FLOPS: dict[str, Callable[..., int]] = {
    "sparsa::attention": _attention,
    "sparsa::sparse_matmul": lambda result, values, *_: 2 * values.numel() * result.shape[-1],
    "sparsa::sampled_product": lambda result, a, *_: 2 * result.numel() * a.shape[-1],
}


def _distinct_bytes(x: Tensor) -> int:
    return x.element_size() * math.prod(size for size, stride in zip(x.shape, x.stride(), strict=True) if stride)


class WorkCounter(TorchDispatchMode):
    """Traffic is each operator's operands and results, once."""

    def __init__(self) -> None:
        super().__init__()
        self._owner: str | None = None
        self._flops, self._bytes = Counter[str | None](), Counter[str | None]()

    def switch(self, owner: str | None) -> None:
        self._owner = owner

    def work(self, owner: str) -> tuple[int, int]:
        return self._flops[owner], self._bytes[owner]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **(kwargs or {})), func.name().partition(".")[0]
        if name in _SPARSE_FLOPS:
            self._flops[self._owner] += _SPARSE_FLOPS[name](result, *args)
        elif func.overloadpacket in flop_registry:
            self._flops[self._owner] += flop_registry[func.overloadpacket](*args, **(kwargs or {}), out_val=result)
        if not func.is_view and "empty" not in name and "view" not in name:
            tensors = [x for x in tree_leaves((args, kwargs, result)) if type(x) in (Tensor, torch.nn.Parameter)]
            self._bytes[self._owner] += sum(_distinct_bytes(x) for x in tensors if x.layout == torch.strided)
        return result
