"""Expressions as plain PyTorch code."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from sparsa.scores.expression import Node, Traced
from sparsa.scores.operations import OPERATIONS, look_up


def evaluate(traced: Traced, entry: Any, i: Any, j: Any) -> Any:
    """The result at integer indices that are in range and broadcast together. It broadcasts to their shape."""
    nodes = traced.expression.nodes
    return run(nodes, [len(nodes) - 1], traced, entry, i, j)[0]


def run(
    nodes: Sequence[Node],
    wanted: Sequence[int],
    inputs: Traced,
    entry: Any,
    i: Any = None,
    j: Any = None,
    given: Mapping[int, Any] | None = None,
) -> list[Any]:
    """The values of some nodes. `given` holds those of others, which are then not computed."""
    values, last_use = dict(given or {}), dict.fromkeys(wanted, len(nodes))
    for n in reversed(range(len(nodes))):
        if n in last_use and n not in values:
            for arg in nodes[n].args:
                last_use.setdefault(arg, n)
    for n in sorted(last_use.keys() - values.keys()):
        op, dtype, args, slot = nodes[n]
        operands = [values[arg] for arg in args]
        if op in OPERATIONS:
            values[n] = OPERATIONS[op].torch(*operands)
        elif op == "cast":
            values[n] = operands[0].to(dtype)
        elif op == "lookup":
            values[n] = look_up(inputs.tables[slot], tuple(operands))
        elif op in ("i", "j"):
            values[n] = (i if op == "i" else j).to(dtype)
        elif op == "query":
            values[n] = _at(inputs.of_queries[slot], entry, i)
        elif op == "key":
            values[n] = _at(inputs.of_keys[slot], entry, j)
        elif op == "scalar":
            values[n] = _at(inputs.tables[slot], entry)
        elif op == "constant":
            values[n] = torch.tensor(slot, dtype=dtype, device="cpu")
        else:
            stored = torch.int64 if dtype is torch.float64 else dtype
            values[n] = torch.tensor(inputs.numbers[slot], dtype=stored, device="cpu").view(dtype)
        for arg in args:
            if last_use[arg] == n:
                values.pop(arg, None)
    return [values[n] for n in wanted]


def _at(tensor: Tensor, entry: Any, *index: Any) -> Any:
    return tensor[0][index] if len(tensor) == 1 else tensor[(entry, *index)]
