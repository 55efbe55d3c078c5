"""An expression and its numbers as a list of integers. Saved masks hold these, so codes may be added but never changed.

The list is the count of nodes; for each its code, dtype, slot, count of arguments and arguments; then the numbers, with
floats as the bits of a float64.
"""

import struct
from collections.abc import Callable, Sequence
from typing import Any

import torch

from sparsa.scores.expression import MOST_NODES, MOST_TENSORS, Expression, Node, Traced, interned
from sparsa.scores.operations import DTYPES, INTEGERS, NUMBERS, OPERATIONS

_CODES = {"i": 1, "j": 2, "query": 3, "key": 4, "number": 5, "scalar": 6, "lookup": 7, "cast": 8}
_CODES |= {name: operation.code for name, operation in OPERATIONS.items()}
_NAMES = {code: name for name, code in _CODES.items()}
_INPUTS = ("query",), ("key",), ("scalar", "lookup"), ("number",)


def float_bits(number: float) -> int:
    return struct.unpack("q", struct.pack("d", number))[0]


def float_of(bits: int) -> float:
    return struct.unpack("d", struct.pack("q", bits))[0]


def encode(expression: Expression, numbers: Sequence[int | float]) -> tuple[int, ...]:
    listed = [len(expression.nodes)]
    for op, dtype, args, slot in expression.nodes:
        listed += _CODES[op], DTYPES.index(dtype), slot, len(args), *args
    return *listed, *(float_bits(x) if isinstance(x, float) else x for x in numbers)


def decode(take: Callable[[int], Any]) -> tuple[Expression, tuple[int | float, ...]]:
    """Reads what `encode` wrote, or raises a ValueError. `take(count)` gives the next integers, or raises."""

    def read(count: int) -> list[int]:
        return [int(x) for x in take(count)]

    (count,), nodes = read(1), list[Node]()
    _require(0 < count <= MOST_NODES, f"it has {count} nodes")
    for n in range(count):
        code, dtype, slot, arity = read(4)
        _require(code in _NAMES and 0 <= dtype < len(DTYPES), f"node {n} has the code {code} and the dtype {dtype}")
        _require(0 <= arity <= 64, f"node {n} has {arity} arguments")
        node = Node(_NAMES[code], DTYPES[dtype], tuple(read(arity)), slot)
        _require(all(0 <= arg < n for arg in node.args), f"node {n} reads the nodes {node.args}")
        _require(is_typed(node, [nodes[arg].dtype for arg in node.args]), f"node {n} is {node}")
        nodes.append(node)
    _require(nodes[-1].dtype is torch.bool, f"its result is {nodes[-1].dtype}")
    for ops in _INPUTS:
        kinds = {(node.slot, node.op, node.dtype, len(node.args)) for node in nodes if node.op in ops}
        _require(sorted(kind[0] for kind in kinds) == list(range(len(kinds))), f"its {ops[-1]} slots disagree")
    expression = interned(tuple(nodes))
    readers = expression.readers("number")
    return expression, tuple(_number(node.dtype, x) for node, x in zip(readers, read(len(readers)), strict=True))


def check_inputs(traced: Traced, entries: int, rows: int, columns: int) -> None:
    """Raises a ValueError unless the tensors are those that the expression reads, for a mask of this size."""
    _require(sum(map(len, traced[1:4])) <= MOST_TENSORS, f"it has {sum(map(len, traced[1:4]))} tensors")
    for ops, tensors, rest in zip(_INPUTS, traced[1:4], ((rows,), (columns,), ()), strict=False):
        readers = traced.expression.readers(*ops)
        _require(len(readers) == len(tensors), f"it reads {len(readers)} tensors, but has {len(tensors)}")
        for node, tensor in zip(readers, tensors, strict=True):
            if node.op == "lookup":
                fits = tensor.ndim == len(node.args) and tensor.numel() > 0
            else:
                fits = tensor.shape in ((1, *rest), (entries, *rest))
            fits = fits and tensor.dtype is node.dtype and tensor.is_contiguous()
            _require(fits, f"a {node.op} of {node.dtype} has a tensor of {tensor.dtype} and {tuple(tensor.shape)}")


def _require(condition: object, fault: str) -> None:
    if not condition:
        raise ValueError(f"invalid expression of a mask: {fault}")


def is_typed(node: Node, operands: list[torch.dtype]) -> bool:
    op, dtype, _, slot = node
    if op == "lookup":
        return len(operands) > 0 and all(x in INTEGERS for x in operands)
    if op in ("query", "key", "scalar", "number"):
        return not operands and (op != "number" or dtype in (torch.bool, *NUMBERS))
    if op in ("i", "j"):
        return not operands and slot == 0 and dtype is torch.int32
    if op == "cast":
        return len(operands) == 1 and slot == 0 and dtype is not torch.bool
    if (operation := OPERATIONS.get(op)) is None:
        return False
    if slot != 0 or len(operands) != operation.arity or (op == "where" and operands.pop(0) is not torch.bool):
        return False
    result = torch.bool if operation.compares else operands[0]
    return len(set(operands)) == 1 and operands[0] in operation.dtypes and dtype is result


def _number(dtype: torch.dtype, listed: int) -> int | float:
    if dtype is torch.float32:
        return torch.tensor(float_of(listed), dtype=dtype, device="cpu").item()
    lo, hi = {torch.bool: (0, 1), torch.int32: (-(2**31), 2**31 - 1)}.get(dtype, (listed, listed))
    _require(lo <= listed <= hi, f"{listed} is no {dtype}")
    return listed
