"""What every back end of sparse @ dense is given.

A back end is a module with two functions::

    multiply(product, out) -> None
    maximum(product, out, winners) -> None      # block size 1 and no epilogue

The caller allocates the results, and the back end writes every element of them. `out` is `(batch, lead, height,
features)`, with either of its last two dimensions innermost. It is dense in memory, unless it is one matrix with no
residual. No size is zero.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor

from sparsa.kernels.common.structure import Structure, longest_row
from sparsa.runtime.plan import observed
from sparsa.runtime.tuning.tuner import bucket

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

    def apply_in_place(self, sums: Tensor) -> None:
        sums.copy_(self.apply(sums))


class Product(NamedTuple):
    """One call."""

    values: Tensor  # (batch, stored blocks, b, b), contiguous but for its first stride
    structure: Structure
    dense: Tensor  # (batch, lead, depth, features), with any strides
    epilogue: Epilogue = Epilogue()


@observed
def _skew(structure: Structure) -> str:
    """Roughly, the longest row over the mean one."""
    ratio = longest_row(structure) * structure.stacked_rows / structure.nnz
    return "unknown" if structure.longest is None else str(4 ** round(math.log(ratio, 4)))


def describe_product(product: Product, out: Tensor) -> str:
    """What decides which products share a tuned choice."""
    structure, (batch, leads, depth, features) = product.structure, product.dense.shape
    layouts = "".join("r" if x.stride(-1) == 1 else "c" for x in (product.dense, out))
    return (
        f"{str(out.dtype)[6:]} matrices={bucket(batch * leads)} shape={bucket(structure.height)}x{bucket(depth)}x"
        f"{bucket(features)} block={structure.block_size} density={bucket(structure.density)} "
        f"skew={_skew(structure)} layouts={layouts}{' transposed' * (structure.order is not None)}"
    )
