"""Reading and adding through a sparse index. Each is the other's gradient."""

import threading
from typing import Any

import torch
from torch import Tensor

from sparsa.kernels.common.dtypes import KERNEL_DTYPES, wide_dtype
from sparsa.kernels.common.patterns import PATTERN, PATTERN_SCHEMA
from sparsa.kernels.common.routing import plan_kernel
from sparsa.kernels.indexed.problem import MISSED, OUT_OF_RANGE, Lookup
from sparsa.runtime.backend import choose_backend
from sparsa.runtime.env import is_deterministic
from sparsa.runtime.ops import OUTSIDE_GRAPHS, Operator
from sparsa.runtime.plan import Planned, step
from sparsa.runtime.torch_private.interception import outside_transforms

_NAME, _KERNELS = "gather and scatter", dict.fromkeys(["triton", "cpu"])


def check_range(index: Tensor, extent: int, dim: int) -> None:
    """Absent entries of the index hold 0, which is in range unless nothing is."""
    if index.numel():
        low, high = map(int, index.aminmax())
        if low < 0 or high >= extent:
            raise ValueError(f"index {low if low < 0 else high} is out of range for dimension {dim} of size {extent}")


class _Flags(threading.local):
    """Host memory that a kernel writes to directly, which spares a GPU one launch to clear it and one to copy it."""

    def __init__(self, pinned: bool) -> None:
        with torch.inference_mode(False), outside_transforms():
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
        indices, dim, table = self.lookup.indices, self.lookup.dim, self.lookup.table
        if indices.is_cuda:
            torch.cuda.current_stream(indices.device).synchronize()
        self.missed = bool(self._flags.numbers[MISSED])
        if error is None and self._flags.numbers[OUT_OF_RANGE]:
            check_range(indices, table.shape[dim], dim)

    def locate(self) -> Tensor:
        """Each element's offset into the table's values, or -1."""
        return self._follow(None, False)

    def pick(self, table: Tensor) -> Tensor:
        """The table's value for each element of the index."""
        return self._follow(table, False)

    def add(self, values: Tensor) -> Tensor:
        """Zeros like the table's values, with each of `values` added where the index says."""
        return self._follow(values, True)

    def _follow(self, x: Tensor | None, adds: bool) -> Tensor:
        return _op(self.lookup._replace(x=x, adds=adds, flags=self._flags.tensor, backend=self.backend))


def _allocate(lookup: Lookup) -> Tensor:
    if lookup.x is None:
        return lookup.indices.new_empty(lookup.indices.shape, dtype=torch.int64)
    size = lookup.table.block_size
    return lookup.x.new_empty((lookup.table.nnz, size, size) if lookup.adds else lookup.indices.shape)


def _plan(lookup: Lookup) -> Tensor:
    lookup = lookup._replace(indices=lookup.indices.contiguous())
    x, out, has_work = lookup.x, _allocate(lookup), lookup.indices.numel() > 0 and lookup.table.nnz > 0
    can_fuse = has_work and x is not None and x.dtype in KERNEL_DTYPES and not (lookup.adds and is_deterministic())
    if x is not None and can_fuse and choose_backend(_NAME, x.device, lookup.backend, _KERNELS) == "triton":
        out = out.new_zeros(out.shape, dtype=wide_dtype(x.dtype)) if lookup.adds else out
        plan_kernel(_NAME, "indexed.follow", "triton", _KERNELS, lookup._replace(x=x.contiguous()), out)
        return out.to(x.dtype)
    positions = _allocate(search := lookup._replace(x=None, adds=False))
    if has_work:
        plan_kernel(_NAME, "indexed.follow", lookup.backend, _KERNELS, search, positions)
    else:
        step(_find_nothing, search, positions)
    if x is None:
        return positions
    step(_add if lookup.adds else _pick, x, positions, out)
    return out


def _find_nothing(lookup: Lookup, positions: Tensor) -> None:
    positions.fill_(-1)
    if (flags := lookup.flags) is not None:
        flags[OUT_OF_RANGE], flags[MISSED] = 1, lookup.pattern.nnz > 0  # The first asks for the full check.


def _pick(table: Tensor, positions: Tensor, out: Tensor) -> None:
    torch.ops.aten.index.Tensor_out(torch.cat([table.flatten(), table.new_zeros(1)]), [positions], out=out)


def _add(terms: Tensor, positions: Tensor, out: Tensor) -> None:
    sums = out.new_zeros(out.numel() + 1, dtype=wide_dtype(out.dtype))
    sums.index_add_(0, positions.flatten() % len(sums), terms.flatten().to(sums.dtype))
    out.copy_(sums[:-1].view(out.shape))


def _save(ctx: Any, lookup: Lookup, _: Tensor) -> None:
    ctx.save_for_backward(lookup.indices)
    ctx.adjoint = Lookup(None, lookup.pattern, lookup.dim, lookup.table, None, not lookup.adds, None, lookup.backend)  # type: ignore[arg-type]


_op: Operator[Lookup] = Operator(
    f"follow_index(Tensor indices, {PATTERN_SCHEMA}, int dim, "
    + ", ".join(argument.replace(" ", " table_") for argument in PATTERN_SCHEMA.split(", "))
    + ", Tensor? x, bool adds, Tensor? flags, str? backend) -> Tensor",
    Lookup,
    Planned(_plan, lambda lookup: (lookup.dim, lookup.adds, lookup.flags is None, getattr(lookup.x, "dtype", None))),
    _allocate,
    wires={"pattern": PATTERN, "table": PATTERN},
    save=_save,
    gradient=lambda ctx, _, grad: {"x": _op(ctx.adjoint._replace(indices=ctx.saved_tensors[0], x=grad))},
    tags=OUTSIDE_GRAPHS,  # It writes the flags for `Checked`, so only eager calls use it.
)
