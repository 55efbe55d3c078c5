"""Expressions as Triton functions. Their source is made of the operations' templates and of slot numbers alone."""

import functools
import hashlib
import linecache
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from sparsa.runtime.symbols import either
from sparsa.scores.bounds import bounds_of
from sparsa.scores.expression import Expression, Node
from sparsa.scores.operations import OPERATIONS


class Emitted(NamedTuple):
    """`value(inputs, entry, i, j)` takes indices in range, and its result broadcasts to their shape. It makes no block
    of its own, so Gluon kernels can call it.

    `bounds(inputs, entry, i, j, of_queries, of_keys)` takes a pair `(least, greatest)` for each index and each term. It
    returns whether the value may be true somewhere, and whether it surely is throughout.
    """

    value: Any
    bounds: Any


def kernel_inputs(traced: Any) -> tuple[Any, Any, Any]:
    """`inputs`, from the fields of `Traced`. A term comes with its entries' stride. Triton takes no empty tuple."""
    of_queries, of_keys = (
        tuple((term, either(term.shape[0] > 1, term.shape[1], 0)) for term in terms) or None
        for terms in (traced.of_queries, traced.of_keys)
    )
    tables = tuple((table, *table.shape) for table in traced.tables) or None
    return of_queries, of_keys, (tables, (*traced.numbers, -0.0))


@functools.lru_cache(1024)
def emitted(expression: Expression) -> Emitted:
    nodes, bounds = expression.nodes, bounds_of(expression)
    value = _body(expression, nodes, [len(nodes) - 1])
    interval = _body(expression, bounds.nodes, [bounds.some, bounds.every])
    parameters = "inputs, entry, i, j"
    return Emitted(
        jitted("mask_value", parameters, value), jitted("mask_bounds", f"{parameters}, of_queries, of_keys", interval)
    )


def jitted(kind: str, parameters: str, lines: Sequence[str], helpers: Mapping[str, Any] = {}) -> Any:
    body = "".join(f"    {line}\n" for line in lines)
    name = f"{kind}_{hashlib.sha256(body.encode()).hexdigest()[:16]}"
    source, path = f"def {name}({parameters}):\n{body}", f"<sparsa {name}>"
    linecache.cache[path] = len(source), None, source.splitlines(True), path  # Triton reads a function's source.
    namespace = {**helpers, "__name__": __name__, "tl": tl}
    exec(compile(source, path, "exec"), namespace)
    return triton.jit(namespace[name])  # type: ignore[call-overload]


def _body(expression: Expression, nodes: Sequence[Node], results: list[int]) -> list[str]:
    needed = set(results)
    for n in reversed(range(len(nodes))):
        needed.update(nodes[n].args if n in needed else ())
    return [
        "entry = tl.cast(entry, tl.int64)",
        f"minus_zero = tl.cast(inputs[2][1][{len(expression.readers('number'))}], tl.float32)",
        *(f"v{n} = {_spelled(expression, nodes, nodes[n])}" for n in sorted(needed)),
        f"return {', '.join(f'v{n}' for n in results)}",
    ]


def type_name(dtype: torch.dtype) -> str:
    return "tl.int1" if dtype is torch.bool else str(dtype).replace("torch", "tl")


def _spelled(expression: Expression, nodes: Sequence[Node], node: Node) -> str:
    op, dtype, args, slot = node
    if op in OPERATIONS:
        operation, held = OPERATIONS[op], nodes[args[-1]].dtype
        operands = {name: f"v{arg}" for name, arg in zip("abc", args, strict=False)}
        return operation.special.get(held, operation.triton).format(bits=8 * held.itemsize, **operands)
    if op == "cast":
        return f"v{args[0]}.to({type_name(dtype)})"
    if op in ("i", "j"):
        return f"tl.cast({op}, tl.int32)"
    if op in ("query", "key"):
        term, index = (f"inputs[0][{slot}]", "i") if op == "query" else (f"inputs[1][{slot}]", "j")
        return f"tl.load({term}[0] + entry * {term}[1] + {index})"
    if op == "number":
        if dtype is torch.float64:
            return f"tl.cast(inputs[2][1][{slot}], tl.int64).to(tl.float64, bitcast=True)"
        return f"tl.cast(inputs[2][1][{slot}], {type_name(dtype)})"
    if op == "constant":
        number = f"float('{slot}')" if dtype.is_floating_point else slot
        return f"tl.full([], {number}, {type_name(dtype)})"
    if op == "bound":
        leaf, end = expression.nodes[slot[0]], slot[1]
        pair = {"query": f"of_queries[{leaf.slot}]", "key": f"of_keys[{leaf.slot}]"}.get(leaf.op, leaf.op)
        return f"tl.cast({pair}[{end}], {type_name(dtype)})"
    table = f"inputs[2][0][{slot}]"
    if op == "scalar":
        return f"tl.load({table}[0] + tl.minimum(entry, {table}[1] - 1))"
    offset = ""
    for dim, arg in enumerate(args, 1):
        size = f"{table}[{dim}]"
        index = f"tl.where(v{arg} < 0, tl.maximum(v{arg} + {size}, 0), tl.minimum(v{arg}, {size} - 1))"
        offset = f"({offset} * {size} + {index})" if offset else f"{index}.to(tl.int64)"
    return f"tl.load({table}[0] + {offset})"
