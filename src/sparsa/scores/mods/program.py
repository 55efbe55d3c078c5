"""A traced score function. Its program names tensors and numbers by slot, so that their values can change."""

from __future__ import annotations

import functools
import json
import weakref
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparsa.scores.encoding import float_bits, float_of, is_typed
from sparsa.scores.expression import BOTH, KEYS, QUERIES, Node
from sparsa.scores.operations import DTYPES, FLOATS, INTEGERS, NUMBERS

MOST_NODES = 1024
MOST_TENSORS = 16
MOST_DIMENSIONS = 8
INDICES = "b", "h", "i", "j"
_SIDES = {"i": QUERIES, "j": KEYS, "score": BOTH, "addend": BOTH, "seed": BOTH}


class Program:
    """Nodes, of which the last is the result. Besides `OPERATIONS`, `cast` and `number`, they may be:

    - `score`, and the int32 indices `b`, `h`, `i` and `j`;
    - `addend`: the sum of the relative terms and the bias that kernels look up themselves;
    - `constant`: its slot;
    - `lookup`: with the slot `(table, wraps)`, an element. Index `n` counts from the end if it is negative and bit `n`
      of `wraps` is set. An index out of range names one in range;
    - `quotient`: an int32's floor division by a positive number, from `reciprocal_of` that;
    - `detach`: its argument, without a gradient.

    Get one from `program_of`, so that equal programs are one object.
    """

    def __init__(self, nodes: Sequence[tuple[Any, ...]]) -> None:
        self.nodes = tuple(Node(*node) for node in nodes)
        self.sides = sides_of(self.nodes)
        self.lookups = [node for node in self.nodes if node.op == "lookup"]
        self.numbers = [dtype for _, dtype in sorted({x.slot: x.dtype for x in self.nodes if x.op == "number"}.items())]
        self.table_count = len({node.slot[0] for node in self.lookups})
        self.operations = frozenset(node.op for node in self.nodes)
        self.reads_positions = not self.operations.isdisjoint(INDICES)
        self.has_joint_lookups = ("lookup", BOTH) in zip((x.op for x in self.nodes), self.sides, strict=True)
        self.may_shift = any(node.op not in ("score", "number", "mul", "div", "tanh") for node in self.nodes)

    def __call__(self) -> Program:
        """A plan takes what is callable for a constant."""
        return self

    @functools.cached_property
    def text(self) -> str:
        return json.dumps([(op, DTYPES.index(dtype), args, slot) for op, dtype, args, slot in self.nodes])


class Score(NamedTuple):
    program: Program
    numbers: tuple[int | float, ...]  # A float64 is the int with its bits.


class ScoreFunction(NamedTuple):
    """A `Score` with its tensors, which may have any strides."""

    program: Program
    numbers: tuple[int | float, ...]
    tables: tuple[Tensor, ...]
    sums: Any = None  # where backward kernels add the tables' gradients


_live: weakref.WeakValueDictionary[Any, Program] = weakref.WeakValueDictionary()


@functools.lru_cache(1024)
def program_of(nodes: tuple[tuple[Any, ...], ...]) -> Program:
    return _live.setdefault(nodes, Program(nodes))


def sides_of(nodes: Sequence[Node]) -> list[int]:
    """For each node: 0, `QUERIES`, `KEYS` or `BOTH`."""
    sides: list[int] = []
    for node in nodes:
        sides.append(functools.reduce(int.__or__, (sides[n] for n in node.args), _SIDES.get(node.op, 0)))
    return sides


def needed_for(nodes: Sequence[Node], results: Iterable[int]) -> list[int]:
    needed = set(results)
    for n in reversed(range(len(nodes))):
        needed.update(nodes[n].args if n in needed else ())
    return sorted(needed)


def reciprocal_of(divisor: int) -> tuple[int, int]:
    """`m`, as an int32, and `s`, with which `x // divisor` is `2 * x * m >> 32 + s` for `0 <= x < 2**31`."""
    shift = (divisor - 1).bit_length()
    return -(-(1 << 31 + shift) // divisor) - 2**32, shift


@functools.lru_cache(256)
def renumbered(program: Program) -> Program:
    """With two more tables, of int32, that give each query's and each key's position."""
    nodes: list[Node] = []
    places: list[int] = []
    for node in program.nodes:
        nodes.append(node._replace(args=tuple(places[arg] for arg in node.args)))
        if node.op in ("i", "j"):
            nodes.append(Node("lookup", torch.int32, (len(nodes) - 1,), (program.table_count + (node.op == "j"), 0)))
        places.append(len(nodes) - 1)
    return program_of(tuple(nodes))


def chained(first: ScoreFunction, second: ScoreFunction) -> ScoreFunction:
    program = _chained(first.program, second.program)
    return ScoreFunction(program, (*first.numbers, *second.numbers), (*first.tables, *second.tables))


@functools.lru_cache(1024)
def _chained(first: Program, second: Program) -> Program:
    nodes, places = list(first.nodes), list[int]()
    for op, dtype, args, slot in second.nodes:
        if op in ("number", "lookup"):
            slot = slot + len(first.numbers) if op == "number" else (slot[0] + first.table_count, slot[1])
        if op != "score":
            nodes.append(Node(op, dtype, tuple(places[arg] for arg in args), slot))
        places.append(len(first.nodes if op == "score" else nodes) - 1)
    return program_of(tuple(nodes))


def flattened(score: Score) -> tuple[str, list[int]]:
    """For an operator's schema. Exported graphs hold this."""
    return score.program.text, [float_bits(x) if isinstance(x, float) else x for x in score.numbers]


def restored(text: str, numbers: Sequence[int]) -> Score:
    program = _parsed(text)
    pairs = zip(program.numbers, numbers, strict=True)
    return Score(program, tuple(float_of(x) if dtype is torch.float32 else int(x) for dtype, x in pairs))


@functools.lru_cache(1024)
def _parsed(text: str) -> Program:
    """The text may come from a file, and source is made from the nodes, so each is checked."""
    nodes: list[Node] = []
    for op, dtype, args, slot in json.loads(text):
        node = Node(op, DTYPES[dtype], tuple(args), tuple(slot) if isinstance(slot, list) else slot)
        earlier = all(type(arg) is int and 0 <= arg < len(nodes) for arg in args)
        if not earlier or not _is_valid(node, [nodes[arg].dtype for arg in args]):
            raise ValueError(f"invalid program of a score function: node {len(nodes)} is {node}")
        nodes.append(node)
    slots = sorted(node.slot for node in nodes if node.op == "number")
    if not nodes or nodes[-1].dtype not in FLOATS or slots != list(range(len(slots))):
        raise ValueError(f"invalid program of a score function: it has {len(nodes)} nodes and the numbers {slots}")
    return program_of(tuple(nodes))


def _is_valid(node: Node, operands: list[torch.dtype]) -> bool:
    op, dtype, _, slot = node
    if op == "lookup":
        is_slot = type(slot) is tuple and len(slot) == 2 and all(type(x) is int and x >= 0 for x in slot)
        return is_slot and len(operands) <= MOST_DIMENSIONS and all(x in INTEGERS for x in operands)
    if type(slot) is not int:
        return False
    if op in ("score", "constant", *INDICES):
        return not operands and dtype in (FLOATS if op == "score" else NUMBERS if op == "constant" else [torch.int32])
    if op in ("quotient", "detach"):
        return operands == ([torch.int32] * 3 if op == "quotient" else [dtype]) and dtype is operands[0]
    return op not in ("query", "key", "scalar") and is_typed(node, operands)


def check_tables(function: ScoreFunction, counts: Sequence[int]) -> None:
    """Raises unless the tensors are those that the program reads, at these numbers of items, heads and tokens."""
    nodes = function.program.nodes
    for _, dtype, args, (slot, _) in function.program.lookups:
        table = function.tables[slot] if slot < len(function.tables) else None
        if table is None or table.dtype is not dtype or table.ndim != len(args):
            raise ValueError(f"a score function reads a tensor of {dtype} in {len(args)} dimensions that it lacks")
        for size, op in zip(table.shape, (nodes[arg].op for arg in args), strict=True):
            if size < (counts[INDICES.index(op)] if op in INDICES else 1):
                raise IndexError(f"index {size} is out of bounds for a dimension with size {size}")
