"""From a traced result to its program."""

import functools
from typing import Any

import torch

from sparsa.scores.encoding import float_bits
from sparsa.scores.mods.program import MOST_NODES, MOST_TENSORS, Program, program_of
from sparsa.scores.mods.rewriting import REWRITTEN, rewritten
from sparsa.scores.scalars import FLOAT64, Scalar, Untraceable, converted


@functools.lru_cache(1024)
def numbered(result: Scalar, dtype: torch.dtype) -> tuple[Program, tuple[Any, ...], tuple[int, ...]]:
    """The program, its numbers, and the `source` of each of its tables."""
    nodes: dict[tuple[Any, ...], int] = {}
    places: dict[Scalar, int] = {}
    tables: dict[int, int] = {}
    numbers, pending, replacements = list[Any](), [converted(result, dtype)], dict[Scalar, Scalar]()
    while pending:
        given = x = pending.pop()
        if x in places:
            continue
        if x.op in REWRITTEN:
            x = replacements.get(x) or replacements.setdefault(x, rewritten(x))
        args = tuple(map(places.get, x.args))
        if None in args:
            pending += given, *x.args[::-1]
            continue
        slot: Any = x.source if x.op == "constant" else 0
        if x.op == "number":
            slot = len(numbers)
            numbers.append(float_bits(x.source) if x.dtype is FLOAT64 and type(x.source) is float else x.source)
        elif x.op == "lookup":
            slot = tables.setdefault(x.source, len(tables)), sum((arg.lo < 0) << n for n, arg in enumerate(x.args))
        places[given] = nodes.setdefault((x.op, x.dtype, args, slot), len(nodes))
    if len(nodes) > MOST_NODES or len(tables) > MOST_TENSORS:
        raise Untraceable(
            f"{len(nodes)} operations and {len(tables)} tensors, where the most are {MOST_NODES} and {MOST_TENSORS}"
        )
    return program_of(tuple(nodes)), tuple(numbers), tuple(tables)
