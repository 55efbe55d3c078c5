"""What every back end of sparse @ sparse is given.

A back end is a module with ``multiply(left, right, pattern, out)``, which writes every element of the contiguous `out`,
``(batch, nnz, b, b)``, absent entries with anything. The patterns share a block size and leading dimensions.
"""

from typing import NamedTuple

from torch import Tensor

from sparsa.kernels.common.structure import Structure, structure_of
from sparsa.pattern import Pattern


class Factor(NamedTuple):
    """The sparse tensor of contiguous `values` ``(batch, nnz, b, b)`` on `stored`, or its transpose."""

    values: Tensor
    stored: Pattern
    transposed: bool

    @property
    def pattern(self) -> Pattern:
        return self.stored.mT if self.transposed else self.stored

    def rows(self) -> Structure:
        return structure_of(self.stored, self.transposed)

    def columns(self) -> Structure:
        return structure_of(self.stored, not self.transposed)

    def in_storage(self, blocks: Tensor) -> Tensor:
        """Where these blocks of `pattern` lie in the values."""
        return self.stored._transposed()[1][blocks] if self.transposed else blocks
