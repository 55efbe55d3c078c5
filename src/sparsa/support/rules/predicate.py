"""A traced mask function as a rule."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sparsa.scores.evaluation import evaluate
from sparsa.scores.expression import Expression, Traced
from sparsa.scores.host import OnHost
from sparsa.support import transfer
from sparsa.support.rules.base import Array, Rule


@dataclasses.dataclass(eq=False)
class Predicate(Rule):
    """The fields of `Traced`. The tensors are on one device, and are never written."""

    expression: Expression
    of_queries: tuple[Tensor, ...]
    of_keys: tuple[Tensor, ...]
    tables: tuple[Tensor, ...]
    numbers: tuple[int | float, ...]
    grain: int = 128  # the side of the tiles that suit it, if it is a block layout

    holds_tensors = True

    @property
    def traced(self) -> Traced:
        return Traced(self.expression, self.of_queries, self.of_keys, self.tables, self.numbers)

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return *self.of_queries, *self.of_keys, *self.tables

    @property
    def entries(self) -> int:
        varying = *self.of_queries, *self.of_keys, *(self.tables[slot] for slot in self.expression.scalars)
        return next((tensor.shape[0] for tensor in varying if tensor.shape[0] != 1), 1)

    def _mapped(self, change: Callable[[Tensor], Tensor], lookups: bool) -> "Predicate":
        change = functools.cache(change)  # One tensor may serve both sides.
        scalars = self.expression.scalars
        tables = tuple(change(x) if lookups or slot in scalars else x for slot, x in enumerate(self.tables))
        of_queries, of_keys = tuple(map(change, self.of_queries)), tuple(map(change, self.of_keys))
        return Predicate(self.expression, of_queries, of_keys, tables, self.numbers, self.grain)

    def to(self, device: torch.device) -> "Predicate":
        if all(tensor.device == device for tensor in self.tensors):
            return self
        return self._mapped(lambda tensor: transfer.moved(tensor, device), True)

    def select(self, entries: Array) -> Rule:
        if self.entries == 1:
            return self
        (index,) = transfer.uploaded([entries], self.tensors[0].device)
        return self._mapped(lambda tensor: tensor if len(tensor) == 1 else tensor.index_select(0, index), False)

    def transposed(self) -> Rule:
        expression = self.expression.transposed
        return Predicate(expression, self.of_keys, self.of_queries, self.tables, self.numbers, self.grain)

    def keeps(self, entry: Any, i: Any, j: Any) -> Any:
        """The rule as PyTorch code, for indices in range. The result broadcasts to their shape."""
        return evaluate(self.traced, entry, i, j)

    @functools.cached_property
    def _on_host(self) -> OnHost:
        return OnHost(self.traced, self.entries)

    def words(self, entry: Array, i: Array, j: Array) -> Array:
        entry, i, j = (np.asarray(x)[..., None] for x in (entry, i, j))
        kept = self._on_host.values(entry, i, j + np.arange(32))
        kept = np.ascontiguousarray(np.broadcast_to(kept, np.broadcast_shapes(kept.shape, (1, 32))))
        return np.packbits(kept, bitorder="little").view("<u4").reshape(kept.shape[:-1])

    def covers(self, entry: Array, top: Array, bottom: Array, left: Array, right: Array) -> tuple[Array, Array]:
        some, every = self._on_host.covers(*np.broadcast_arrays(entry, top, bottom, left, right))
        return some, every
