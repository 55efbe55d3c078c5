"""The gradients of a score function, as more nodes."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from sparsa.scores.expression import Node
from sparsa.scores.mods.program import Program, needed_for, sides_of
from sparsa.scores.operations import FLOATS, OPERATIONS


class Derivative(NamedTuple):
    """The program's nodes and more, among them `seed`, the result's gradient. A seed of 0 gives gradients of 0."""

    nodes: tuple[Node, ...]
    of_score: int
    of_addend: int
    of_lookups: tuple[tuple[int, int], ...]  # each lookup in a learned table, and its gradient


class _Term:
    """A node to calculate with."""

    def __init__(self, nodes: list[Node], number: int) -> None:
        self.nodes, self.number, self.dtype = nodes, number, nodes[number].dtype

    def new(self, op: str, dtype: torch.dtype, args: tuple[int, ...] = (), slot: Any = 0) -> "_Term":
        self.nodes.append(Node(op, dtype, args, slot))
        return _Term(self.nodes, len(self.nodes) - 1)

    def __call__(self, op: str, *others: Any) -> "_Term":
        dtype = others[0].dtype if op == "where" else self.dtype
        args = [x if isinstance(x, _Term) else self.new("constant", dtype, (), x) for x in (self, *others)]
        return self.new(op, torch.bool if OPERATIONS[op].compares else dtype, tuple(x.number for x in args))

    def __mul__(self, other: Any) -> "_Term":
        return self("mul", other)


def _share(g: _Term, loser: _Term, winner: _Term) -> _Term:
    """As in PyTorch, a tie splits the gradient."""
    return loser("eq", winner)("where", g * 0.5, loser("le", winner)("where", g, 0))


# For each operand, its gradient from the result's `g`, the result `y` and the operands. Other operations pass none.
_RULES: dict[str, tuple[Callable[..., _Term] | None, ...]] = {
    "add": (lambda g, *_: g, lambda g, *_: g),
    "sub": (lambda g, *_: g, lambda g, *_: g * -1),
    "mul": (lambda g, y, a, b: g * b, lambda g, y, a, b: g * a),
    "div": (lambda g, y, a, b: g("div", b), lambda g, y, a, b: (g * y)("div", b * -1)),
    "where": (None, lambda g, y, c, *_: c("where", g, 0), lambda g, y, c, *_: c("invert")("where", g, 0)),
    "minimum": (lambda g, y, a, b: _share(g, a, b), lambda g, y, a, b: _share(g, b, a)),
    "maximum": (lambda g, y, a, b: _share(g, b, a), lambda g, y, a, b: _share(g, a, b)),
    "abs": (lambda g, y, a: a("lt", 0)("where", g * -1, a("ne", 0)("where", g, 0)),),
    "sqrt": (lambda g, y, a: g("div", y * 2),),
    "exp": (lambda g, y, a: g * y,),
    "exp2": (lambda g, y, a: g * y * math.log(2),),
    "log": (lambda g, y, a: g("div", a),),
    "log2": (lambda g, y, a: g("div", a * math.log(2)),),
    "tanh": (lambda g, y, a: g * y.new("constant", y.dtype, (), 1)("sub", y * y),),
    "erf": (lambda g, y, a: g * (a * a * -1)("exp") * (2 / math.sqrt(math.pi)),),
    "sin": (lambda g, y, a: g * a("cos"),),
    "cos": (lambda g, y, a: g * a("sin") * -1,),
    "cast": (lambda g, y, a: g.new("cast", a.dtype, (g.number,)) if a.dtype in FLOATS and a.dtype != g.dtype else g,),
}


_UNBOUNDED = "lookup", "addend", "sqrt", "log", "log2", "exp", "exp2"


class _Gradient(NamedTuple):
    """A term, still to be multiplied or divided by nodes that are the same for all scores. Those often cancel."""

    term: _Term
    factors: tuple[tuple[str, int], ...] = ()

    def times(self, op: str, factor: int) -> "_Gradient":
        if self.factors[-1:] == (("div" if op == "mul" else "mul", factor),):
            return _Gradient(self.term, self.factors[:-1])
        return _Gradient(self.term, (*self.factors, (op, factor)))

    def whole(self) -> _Term:
        if not self.factors:
            return self.term
        product = self.term.new("constant", self.term.dtype, (), 1)
        for op, factor in self.factors:
            product = product(op, _Term(product.nodes, factor))
        return self.term * product


@functools.lru_cache(1024)
def derivative_of(program: Program, learned: tuple[bool, ...], hides_nan: bool) -> Derivative:
    """`learned` says which tables want a gradient. With `hides_nan`, a score whose seed is 0 may be NaN."""
    nodes, active = list(program.nodes), list[bool]()
    for op, dtype, args, slot in nodes:
        is_learned = op == "lookup" and slot[0] < len(learned) and learned[slot[0]]
        passes = op in _RULES and dtype.is_floating_point and any(active[arg] for arg in args)
        active.append(passes or is_learned or op in ("score", "addend"))
    seed = _Term(nodes, 0).new("seed", nodes[-1].dtype)
    grads = {seed.number - 1: _Gradient(seed)} if active[-1] else {}
    for n in reversed(range(len(active))):
        op, _, args, _ = nodes[n]
        for at, rule in enumerate(_RULES.get(op, ()) if n in grads else ()):
            if rule is None or not active[arg := args[at]]:
                continue
            if (op == "mul" or (op, at) == ("div", 0)) and not program.sides[args[1 - at]]:
                share = grads[n].times(op, args[1 - at])
            else:
                term, factors = (grads[n].whole(), ()) if op == "cast" else grads[n]
                share = _Gradient(rule(term, *(_Term(nodes, x) for x in (n, *args))), factors)
            grads[arg] = _Gradient(grads[arg].whole()("add", share.whole())) if arg in grads else share
    leaves = {n: grad.whole() for n, grad in sorted(grads.items()) if nodes[n].op in ("score", "addend", "lookup")}
    sides = sides_of(nodes)

    def is_risky(n: int) -> bool:
        op, dtype, args, _ = nodes[n]
        if op == "div" or (op in _UNBOUNDED and dtype.is_floating_point):
            return sides[args[1] if op == "div" else n] != 0
        return hides_nan and op == "score"

    def guarded(grad: _Term) -> int:
        """The function may be infinite or NaN where the mask hides it."""
        if any(map(is_risky, needed_for(nodes, [grad.number]))):
            grad = seed("ne", 0)("where", grad, 0)
        return grad.number

    found, zero = {n: guarded(grad) for n, grad in leaves.items()}, seed.new("constant", seed.dtype).number
    of_score, of_addend = (next((found[n] for n in found if nodes[n].op == op), zero) for op in ("score", "addend"))
    return Derivative(tuple(nodes), of_score, of_addend, tuple(x for x in found.items() if nodes[x[0]].op == "lookup"))
