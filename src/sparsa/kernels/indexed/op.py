"""Reading and adding through a sparse index. Each is the other's gradient."""

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from sparsa.kernels.indexed.problem import MISSED, OUT_OF_RANGE, Lookup
from sparsa.kernels.pattern_ops import KERNEL_DTYPES, backend_module, wide_dtype
from sparsa.runtime.replay import may_replay, replayed
from sparsa.runtime.torch_private.interception import literal
from sparsa.runtime.torch_private.shortcuts import may_skip_dispatcher, needs_gradient


def check_range(index: Tensor, extent: int, dim: int) -> None:
    """Absent entries of the index hold 0, which is in range unless nothing is."""
    if index.numel():
        low, high = map(int, index.aminmax())
        if low < 0 or high >= extent:
            raise ValueError(f"index {low if low < 0 else high} is out of range for dimension {dim} of size {extent}")


class _Flags(threading.local):
    """Host memory that a kernel writes to directly, which spares a GPU one launch to clear it and one to copy it."""

    def __init__(self, pinned: bool) -> None:
        with torch.inference_mode(False):
            self.tensor = torch.zeros(2, dtype=torch.int32, device="cpu", pin_memory=pinned)
        self.numbers = self.tensor.numpy()


_flags: dict[bool, _Flags] = {}


class Checked:
    """A context for one lookup. Leaving it waits for the GPU, and raises for an index out of range.

    Work on the result belongs inside, where it overlaps the kernel.
    """

    missed: bool  # Afterwards: whether a stored entry of the index names a place where the table has no block.

    def __init__(self, lookup: Lookup, backend: str | None) -> None:
        self.lookup, self.backend = lookup, backend

    def __enter__(self) -> "Checked":
        pinned = self.lookup.indices.is_cuda
        self._flags = _flags.get(pinned) or _flags.setdefault(pinned, _Flags(pinned))
        self._flags.numbers[OUT_OF_RANGE] = self._flags.numbers[MISSED] = 0
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        indices, _pattern, dim, table = self.lookup
        if indices.is_cuda:
            torch.cuda.current_stream(indices.device).synchronize()
        self.missed = bool(self._flags.numbers[MISSED])
        if error is None and self._flags.numbers[OUT_OF_RANGE]:
            check_range(indices, table.shape[dim], dim)

    def locate(self) -> Tensor:
        """Each element's offset into the table's values, or -1."""
        return _locate(self.lookup, self.backend, self._flags.tensor)

    def pick(self, table: Tensor) -> Tensor:
        """The table's value for each element of the index."""
        return _apply(_pick, _add, table, self.lookup, self.backend, self._flags.tensor)

    def add(self, values: Tensor) -> Tensor:
        """Zeros like the table's values, with each of `values` added where the index says."""
        return _apply(_add, _pick, values, self.lookup, self.backend, self._flags.tensor)


def _module(lookup: Lookup, backend: str | None) -> Any:
    return backend_module("indexed", "gather and scatter", lookup.indices, backend, any_dtype=True)


def _has_work(lookup: Lookup) -> bool:
    return lookup.indices.numel() > 0 and lookup.table.nnz > 0


def _locate(lookup: Lookup, backend: str | None, flags: Tensor | None) -> Tensor:
    if _has_work(lookup):
        return _module(lookup, backend).locate(lookup, flags)
    if flags is not None:
        flags[OUT_OF_RANGE], flags[MISSED] = 1, lookup.pattern.nnz > 0  # The first asks for the full check.
    return torch.full_like(lookup.indices, -1, dtype=torch.int64)


def _is_fused(name: str, x: Tensor, lookup: Lookup, backend: str | None) -> bool:
    return _has_work(lookup) and x.dtype in KERNEL_DTYPES and hasattr(_module(lookup, backend), name)


def _pick(table: Tensor, lookup: Lookup, backend: str | None, flags: Tensor | None) -> Tensor:
    if _is_fused("pick", table, lookup, backend):
        return _module(lookup, backend).pick(lookup, table.contiguous(), flags)
    return torch.cat([table.flatten(), table.new_zeros(1)])[_locate(lookup, backend, flags)]


def _add(values: Tensor, lookup: Lookup, backend: str | None, flags: Tensor | None) -> Tensor:
    size, wide = lookup.table.block_size, wide_dtype(values.dtype)
    shape = lookup.table.nnz, size, size
    if _is_fused("add", values, lookup, backend) and not torch.are_deterministic_algorithms_enabled():
        sums = values.new_zeros(shape, dtype=wide)
        _module(lookup, backend).add(lookup, values.contiguous(), sums, flags)
        return sums.to(values.dtype)
    sums = values.new_zeros(shape[0] * size * size + 1, dtype=wide)
    sums.index_add_(0, _locate(lookup, backend, flags).flatten() % len(sums), values.flatten().to(wide))
    return sums[:-1].view(shape).to(values.dtype).detach()


Step = Callable[[Tensor, Lookup, str | None, Tensor | None], Tensor]


def _apply(step: Step, adjoint: Step, x: Tensor, lookup: Lookup, backend: str | None, flags: Tensor | None) -> Tensor:
    is_direct = may_skip_dispatcher([x]) and not needs_gradient([x])
    return _run(step, x, lookup, backend, flags) if is_direct else _Step.apply(step, adjoint, x, lookup, backend, flags)


def _run(step: Step, x: Tensor, lookup: Lookup, backend: str | None, flags: Tensor | None) -> Tensor:
    indices, pattern, dim, table = lookup
    if not may_replay(indices.device, backend):
        return step(x, lookup, backend, flags)
    known, inputs = pattern._tables_with(table).setdefault("lookups", {}), (x, indices, flags)
    results: Any = replayed(known, (step, dim, backend), inputs, lambda: [step(x, lookup, backend, flags)])
    return results[0]


class _Step(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, step: Step, adjoint: Step, x: Tensor, lookup: Lookup, backend: str | None, flags: Tensor | None
    ) -> Tensor:
        ctx.save_for_backward(lookup.indices)
        ctx.steps, ctx.rest, ctx.backend = (adjoint, step), lookup[1:], backend
        return _run(step, literal(x), lookup, backend, flags)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        lookup, (step, adjoint) = Lookup(*ctx.saved_tensors, *ctx.rest), ctx.steps
        return None, None, _apply(step, adjoint, grad, lookup, ctx.backend, None), None, None, None
