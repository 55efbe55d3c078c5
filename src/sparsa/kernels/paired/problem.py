"""What every back end of sparse @ sparse is given.

A back end is a module with ``multiply(left, right, pattern, out)``, which writes every element of the contiguous `out`,
``(batch, nnz, b, b)``, absent entries with anything. The patterns share a block size and leading dimensions.
"""

from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor

from sparsa.kernels.common.structure import Structure, structure_of
from sparsa.pattern import Pattern
from sparsa.pattern.products import Pairs, pairs_within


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


def stored_pairs(left: Pattern, right: Pattern, pattern: Pattern, flips: tuple[bool, bool]) -> Iterator[Pairs]:
    """`pairs_within` for factors that are stored on `left` and `right`, with blocks numbered as in their values."""
    (first, first_order), (second, second_order) = (
        one._transposed() if flip else (one, None) for one, flip in zip((left, right), flips, strict=True)
    )
    for a, b, keys in pairs_within(first, second, pattern):
        yield Pairs(a if first_order is None else first_order[a], b if second_order is None else second_order[b], keys)
