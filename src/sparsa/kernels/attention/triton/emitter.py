"""A score function as Triton functions. Their source is made of templates and of slot numbers alone.

They make no tensor of their own, so Gluon kernels can call them too.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from sparsa.kernels.attention.triton import function_parts
from sparsa.scores.expression import BOTH, KEYS, QUERIES, Node
from sparsa.scores.mods.derivative import derivative_of
from sparsa.scores.mods.program import INDICES, Program, needed_for, sides_of
from sparsa.scores.operations import OPERATIONS
from sparsa.scores.triton import jitted, type_name


class Table(NamedTuple):
    """What the source knows of a tensor."""

    is_packed: bool  # Its last stride is 1.
    is_paired: bool  # Its rows start on multiples of two elements, in memory too.
    is_large: bool  # Its offsets need 64 bits.
    is_learned: bool


class _Source:
    """`tables[n]` is a pointer, then sizes, then strides. `sums[n]` is a pointer, a count of copies, then strides."""

    def __init__(self, nodes: Sequence[Node], tables: Sequence[Table]) -> None:
        self.nodes, self.sides, self.tables = nodes, sides_of(nodes), tables
        # What comes from the score was rounded in the product anyway. The rest may choose a bucket, and so stays exact.
        self.is_rough: list[bool] = []
        for node in nodes:
            self.is_rough.append(node.op in ("score", "seed") or any(self.is_rough[arg] for arg in node.args))
        self.shared = {"scale": "scale"}  # what `terms` gives the other functions, by name

    def lines(self, numbers: Sequence[int]) -> list[str]:
        return [line for n in numbers for line in self._lines(n, self.nodes[n])]

    def _lines(self, n: int, node: Node) -> list[str]:
        if node.op != "lookup":
            return [f"v{n} = {self._spelled(n, node)}"]
        table, rank = f"inputs[0][{node.slot[0]}]", len(node.args)
        strides = [f"{table}[{1 + rank + dim}]" for dim in range(rank)]
        if rank and self.tables[node.slot[0]].is_packed:
            strides[-1] = "1"
        ops = [self.nodes[arg].op for arg in node.args]
        bounded = " + ".join([f"{table}[0]", *self._offsets(node, strides)])
        if ops[-1:] not in (["i"], ["j"]):
            return [f"v{n} = tl.load({bounded})"]
        # With no bound on the index, a thread's loads differ only in constants.
        if self.tables[node.slot[0]].is_paired:  # A thread has two neighbouring columns, which one load can bring.
            strides[:-1] = [f"({stride} // 2 * 2)" for stride in strides[:-1]]
        start = " + ".join([f"{table}[0]", *self._offsets(node._replace(args=node.args[:-1]), strides)])
        address = f"{start} + {self._scaled(f'v{node.args[-1]}', strides[-1], node)}"
        if self.sides[n] == BOTH:  # It is read outside `terms`, which must pass `inside` on.
            self.shared["inside"] = "tl.cast(inside, tl.int1)"
            at_edge = bounded
        else:
            at_edge = f"{address}, exists(v{node.args[-1]}, {table}[{rank}]), 0"
        return ["if inside:", f"    v{n} = tl.load({address})", "else:", f"    v{n} = tl.load({at_edge})"]

    def _index(self, node: Node, dim: int) -> str:
        function = "wrapped" if node.slot[1] >> dim & 1 else "limited"
        return f"{function}(v{node.args[dim]}, inputs[0][{node.slot[0]}][{1 + dim}])"

    def _scaled(self, index: str, stride: str, node: Node) -> str:
        return f"{index}{'.to(tl.int64)' * self.tables[node.slot[0]].is_large} * {stride}"

    def _offsets(self, node: Node, strides: Sequence[str], *sides: int) -> list[str]:
        """The terms of an offset, with those that vary least first."""
        dims = sorted(range(len(node.args)), key=lambda dim: self.sides[node.args[dim]])
        dims = [dim for dim in dims if not sides or self.sides[node.args[dim]] in sides]
        return [self._scaled(self._index(node, dim), strides[dim], node) for dim in dims]

    def _spelled(self, n: int, node: Node) -> str:
        op, dtype, args, slot = node
        names, kind = [f"v{arg}" for arg in args], type_name(dtype)
        if op in ("mul", "div") and self.is_rough[n] and dtype is torch.float32:
            return self._product(n, op, *args)
        if op == "sub" and {self.sides[arg] for arg in args} == {QUERIES, KEYS} and all(map(self._near, args)):
            self.shared |= {f"d{n}": " - ".join(map(self._near, args)), "offset": "tl.cast(near[2], tl.int32)"}
            return f"d{n} {'+' if self.sides[args[0]] == QUERIES else '-'} offset.to({kind})"
        if op == "tanh" and dtype is torch.float32:
            return f"tanh({names[0]}, {'F.ptx and F.precision is None' if self.is_rough[n] else False})"
        if op in OPERATIONS:
            operation, held = OPERATIONS[op], self.nodes[args[-1]].dtype
            is_plain = op == "mul" or (op == "sqrt" and self.is_rough[n])
            template = operation.triton if is_plain else operation.special.get(held, operation.triton)
            return template.format(bits=8 * held.itemsize, **dict(zip("abc", names, strict=False)))
        if op in ("cast", "detach"):
            return f"{names[0]}.to({kind})"
        if op == "quotient":
            return f"quotient({', '.join(names)})"
        if op == "number" and dtype is torch.float64:
            return f"tl.cast(inputs[1][{slot}], tl.int64).to(tl.float64, bitcast=True)"
        if op in ("number", "constant", *INDICES):
            constant = repr(float(slot)) if dtype.is_floating_point else slot
            return f"tl.cast({ {'number': f'inputs[1][{slot}]', 'constant': constant}.get(op, op) }, {kind})"
        return "products * scale" if op == "score" else op

    def _near(self, n: int) -> str:
        """For a position plus whole numbers, its value at the thread's first position. Empty for any other node."""
        op, dtype, args, _ = self.nodes[n]
        if op in ("i", "j"):
            return f"near[{'ij'.index(op)}]"
        if op == "cast" and dtype is torch.float32 and self.nodes[args[0]].op in ("i", "j"):
            return f"{self._near(args[0])}.to(tl.float32)"
        if op not in ("add", "sub") or self.sides[args[1]] or not (first := self._near(args[0])):
            return ""
        other = self.nodes[args[1]]
        is_whole = dtype is torch.int32 or (other.op == "cast" and self.nodes[other.args[0]].dtype is torch.int32)
        return f"({first} {'+' if op == 'add' else '-'} v{args[1]})" if is_whole else ""

    def _product(self, n: int, op: str, first: int, second: int) -> str:
        """What is the same along a side is inverted, and joins the scale, outside the tile."""
        first, second = (second, first) if op == "mul" and self.sides[first] != BOTH else (first, second)
        if self.sides[second] == BOTH:
            return f"v{first} {'*' if op == 'mul' else '/'} v{second}"
        is_score = self.nodes[first].op == "score"
        factor = "scale" if is_score else "1.0"
        self.shared[f"f{n}"] = (
            f"{factor} * v{second}" if op == "mul" else f"divided({factor}, v{second}, F.precision is None)"
        )
        return f"{'products' if is_score else f'v{first}'} * f{n}"

    def summing(self, lookup: int, grad: int) -> list[str]:
        """Adds a tile's gradients to a table's. Each pass takes what it can sum along its rows."""
        node, side = self.nodes[lookup], self.sides[lookup]
        sums = f"inputs[2][{node.slot[0]}]"
        strides = [f"{sums}[{2 + dim}]" for dim in range(len(node.args))]
        start = " + ".join(self._offsets(node, strides, *((0,) if side == BOTH else ()))) or "0"
        arguments = f"{sums}, {start}, v{grad}.to(tl.float32), rows, live"
        varying = [dim for dim, arg in enumerate(node.args) if self.sides[arg]]
        offsets = " + ".join(self._offsets(node, strides, QUERIES, KEYS, BOTH))
        if side != BOTH:
            call = f"add_rows({arguments})"
        elif {"i", "j"} <= {self.nodes[arg].op for arg in node.args}:
            call = f"add_each({arguments}, {offsets})"
        elif len(varying) == 1:
            bins = self._scaled(self._index(node, varying[0]), "1", node)
            call = f"add_bins({arguments}, {bins}, {strides[varying[0]]})"
        else:
            offsets = " + ".join(self._offsets(node, [f"({x} // {sums}[1])" for x in strides], QUERIES, KEYS, BOTH))
            call = f"add_bins({arguments}, {offsets}, {sums}[1])"
        return [f"if PASS != {'BY_QUERIES' if side == KEYS else 'BY_KEYS'}:", f"    {call}"]


@functools.lru_cache(1024)
def emitted(program: Program, tables: tuple[Table, ...]) -> tuple[Any, Any, Any]:
    """`terms`, which needs no score, `value` and `gradient`. See their callers in scores.py."""
    nodes, of_score, of_addend, of_lookups = derivative_of(program, tuple(x.is_learned for x in tables), False)
    source, result = _Source(nodes, tables), len(program.nodes) - 1
    read = [of_score, of_addend, *(x for lookup, grad in of_lookups for x in (grad, *nodes[lookup].args))]
    orders = [needed_for(nodes, results) for results in ([result], read)]
    value, gradient = (source.lines([n for n in order if source.sides[n] == BOTH]) for order in orders)
    value.append(f"return tl.broadcast(v{result}, products)[0]")
    gradient += [line for pair in of_lookups for line in source.summing(*pair)]
    gradient.append(f"return tl.broadcast(v{of_score}, seed)[0], tl.broadcast(v{of_addend}, seed)[0]")

    needed = sorted({*orders[0], *orders[1]})
    used = {result, *read, *(arg for n in needed if source.sides[n] == BOTH for arg in nodes[n].args)}
    source.shared |= {f"v{n}": f"v{n}" for n in sorted(used) if source.sides[n] != BOTH}
    terms = source.lines([n for n in needed if source.sides[n] != BOTH])
    terms = ["scale = tl.cast(scale, tl.float32)", *terms, f"return ({', '.join(source.shared.values())},)"]
    unpack = [f"{name} = terms[{at}]" for at, name in enumerate(source.shared)]
    functions = (
        ("terms", "b, h, i, j, near, scale, inside", terms),
        ("value", "terms, products, addend", unpack + value),
        ("gradient", "terms, products, addend, seed, rows, live, PASS: tl.constexpr", unpack + gradient),
    )
    return tuple(  # type: ignore[return-value]
        jitted(f"score_{name}", f"inputs, {parameters}, F: tl.constexpr", lines, vars(function_parts))
        for name, parameters, lines in functions
    )
