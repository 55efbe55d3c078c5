"""What every back end of sparse @ dense is given.

A back end is a module with two functions::

    multiply(product, out) -> None
    maximum(product, out, winners) -> None      # block size 1 and no epilogue

The caller allocates the results, and the back end writes every element of them. `out` is `(batch, lead, height,
features)`, with either of its last two dimensions innermost. It is dense in memory, unless it is one matrix with no
residual. No size is zero.
"""

import math
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeVar

import torch.nn.functional as F
from torch import Tensor

from sparsa.pattern import Pattern
from sparsa.runtime.lifetime import is_capturing
from sparsa.runtime.tables import remembered
from sparsa.runtime.tuning.tuner import bucket

Table = TypeVar("Table")

# Kernels number the activations in this order, from 1.
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "silu": F.silu,
}


def check_activation(activation: str | None) -> None:
    if activation is not None and (not isinstance(activation, str) or activation not in ACTIVATIONS):
        raise ValueError(f"activation must be None or one of {', '.join(ACTIVATIONS)}, got {activation!r}")


class Structure:
    """The rows of a sparse left operand, and where each of their blocks lies in the values.

    Entry `e` of `columns` is block `order[e]` of the values, or block `e` if there is no order. It holds no reference
    to its pattern, whose cache owns it.
    """

    def __init__(self, rows: Pattern, order: Tensor | None = None, transposed: bool = False) -> None:
        self.offsets, self.columns = rows.row_offsets, rows.column_indices
        self.order = order
        self.transposed = transposed  # Whether each block is to be read transposed.
        self.block_size = rows.block_size
        self.height, self.depth = rows.shape[-2:]
        self.block_rows = -(-self.height // self.block_size)
        self.block_columns = -(-self.depth // self.block_size)
        self.nnz, self.device = rows.nnz, rows.device
        self._tables: dict[Hashable, Any] = {}

    def table(self, key: Hashable, build: Callable[[], Table]) -> Table:
        """A schedule that a back end derives from the structure, built once."""
        return remembered(self._tables, key, build, self.device)

    def skew(self) -> str:
        """Roughly, the longest row over the mean one. Unknown if a CUDA graph is being captured before it was read."""
        if is_capturing() and "skew" not in self._tables:
            return "unknown"
        rows = len(self.offsets) - 1
        return self.table(
            "skew", lambda: str(4 ** round(math.log(int(self.offsets.diff().max()) * rows / self.nnz, 4)))
        )

    @property
    def density(self) -> float:
        """The share of blocks that are stored."""
        return self.nnz / ((len(self.offsets) - 1) * self.block_columns)


def structure_of(pattern: Pattern, transpose: bool) -> Structure:
    """The structure of the pattern, or of its transpose over the same values."""

    def build() -> Structure:
        if not transpose:
            return Structure(pattern)
        rows, order = pattern._transposed()
        return Structure(rows, order, transposed=pattern.block_size > 1)

    return pattern._cached(("matmul", transpose), build)


class Epilogue(NamedTuple):
    """What turns a sum into a result: `activation(sum + bias[row]) + residual`."""

    bias: Tensor | None = None  # contiguous (height,)
    activation: str | None = None
    residual: Tensor | None = None  # shaped like out, with the same strides

    @property
    def activation_code(self) -> int:
        return 0 if self.activation is None else list(ACTIVATIONS).index(self.activation) + 1

    @property
    def is_empty(self) -> bool:
        return self.bias is None and self.activation is None and self.residual is None

    def apply(self, sums: Tensor) -> Tensor:
        """The epilogue in plain PyTorch."""
        if self.bias is not None:
            sums = sums + self.bias[:, None]
        if self.activation is not None:
            sums = ACTIVATIONS[self.activation](sums)
        return sums if self.residual is None else sums + self.residual


class Product(NamedTuple):
    """One call."""

    values: Tensor  # (batch, stored blocks, b, b), contiguous but for its first stride
    structure: Structure
    dense: Tensor  # (batch, lead, depth, features), with any strides
    epilogue: Epilogue = Epilogue()


def describe_product(product: Product, out: Tensor) -> str:
    """What decides which products share a tuned choice."""
    structure, (batch, leads, depth, features) = product.structure, product.dense.shape
    layouts = "".join("r" if x.stride(-1) == 1 else "c" for x in (product.dense, out))
    return (
        f"{str(out.dtype)[6:]} matrices={bucket(batch * leads)} shape={bucket(structure.height)}x{bucket(depth)}x"
        f"{bucket(features)} block={structure.block_size} density={bucket(structure.density)} "
        f"skew={structure.skew()} layouts={layouts}{' transposed' * (structure.order is not None)}"
    )
