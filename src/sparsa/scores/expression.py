"""The shape of a traced function: typed nodes that name its tensors and numbers by slot, and hold none of them."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

QUERIES, KEYS, BOTH = 1, 2, 3  # what a node depends on, besides the leading entry
_SIDES = {"i": QUERIES, "query": QUERIES, "j": KEYS, "key": KEYS}
_MIRRORS = {"i": "j", "j": "i", "query": "key", "key": "query"}

MOST_NODES = 512
MOST_TENSORS = 64


class Node(NamedTuple):
    """One of `OPERATIONS` on the earlier nodes `args`, or:

    - `i`, `j`: the raw indices, as int32;
    - `query`, `key`: a term, at the entry and the index;
    - `number`: a number;
    - `scalar`: a table of shape `(1 or entries,)`, at the entry;
    - `lookup`: a table at the indices `args`, as `look_up` reads it;
    - `cast`: its argument as `dtype`.
    """

    op: str
    dtype: torch.dtype
    args: tuple[int, ...] = ()
    slot: Any = 0


class Expression:
    """The last node is the result. Get one from `interned`, so that equal shapes are one object."""

    holds_tensors = False

    def __init__(self, nodes: Sequence[tuple[Any, ...]]) -> None:
        self.nodes = tuple(Node(*node) for node in nodes)

    def __reduce__(self) -> tuple[Any, ...]:
        return interned, (tuple(map(tuple, self.nodes)),)

    @functools.cached_property
    def transposed(self) -> Expression:
        """With the queries and the keys exchanged."""
        return interned(tuple(node._replace(op=_MIRRORS.get(node.op, node.op)) for node in self.nodes))

    @functools.cached_property
    def sides(self) -> tuple[int, ...]:
        """For each node: 0, `QUERIES`, `KEYS` or `BOTH`."""
        sides: list[int] = []
        for node in self.nodes:
            sides.append(functools.reduce(int.__or__, (sides[n] for n in node.args), _SIDES.get(node.op, 0)))
        return tuple(sides)

    @functools.cached_property
    def has_joint_lookups(self) -> bool:
        return ("lookup", BOTH) in zip((node.op for node in self.nodes), self.sides, strict=True)

    def readers(self, *ops: str) -> list[Node]:
        """For each slot of the inputs that these kinds of node read, in order, one node that reads it."""
        found = {node.slot: node for node in self.nodes if node.op in ops}
        return [found[slot] for slot in sorted(found)]

    @functools.cached_property
    def scalars(self) -> frozenset[int]:
        """The slots of the tables that hold one value for each leading entry."""
        return frozenset(node.slot for node in self.nodes if node.op == "scalar")


class Traced(NamedTuple):
    """An expression with its inputs, which nothing else writes."""

    expression: Expression
    of_queries: tuple[Tensor, ...]  # each contiguous (1 or entries, M)
    of_keys: tuple[Tensor, ...]  # each contiguous (1 or entries, N)
    tables: tuple[Tensor, ...]  # contiguous
    numbers: tuple[int | float, ...]  # Kernels take floats as float32, so a float64 is the int with its bits.


_live: weakref.WeakValueDictionary[Any, Expression] = weakref.WeakValueDictionary()


@functools.lru_cache(1024)
def interned(nodes: tuple[tuple[Any, ...], ...]) -> Expression:
    return _live.setdefault(nodes, Expression(nodes))
