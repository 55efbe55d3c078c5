"""A score function as C++: the macros that function.cpp is built with. They hold templates and slot numbers alone."""

import functools
from collections.abc import Sequence
from pathlib import Path

import torch

from sparsa.runtime.build.cpp import load_library
from sparsa.scores.expression import KEYS, QUERIES, Node
from sparsa.scores.mods.derivative import derivative_of
from sparsa.scores.mods.program import INDICES, Program, needed_for, sides_of

_TYPES = {
    torch.bool: "bool", torch.uint8: "uint8_t", torch.int8: "int8_t", torch.int16: "int16_t", torch.int32: "int32_t",
    torch.int64: "int64_t", torch.float16: "float16", torch.bfloat16: "bfloat16", torch.float32: "float",
    torch.float64: "double",
}  # fmt: skip


def _place(nodes: Sequence[Node], node: Node, of: str) -> str:
    """The table, or its gradient, and the offset in it."""
    table = f"{of}[{node.slot[0]}]"
    indices = (f"along<{node.slot[1] >> dim & 1}>({table}, {dim}, v{arg})" for dim, arg in enumerate(node.args))
    return f"{table}, {' + '.join(indices) or 'splat<int64_t>(0)'}"


def _spelled(nodes: Sequence[Node], sides: Sequence[int], n: int) -> str:
    op, dtype, args, slot = node = nodes[n]
    kind = _TYPES[dtype]
    if op == "lookup":
        return f"look_up<{kind}>({_place(nodes, node, 'tables')}, {_is_shared(sides[n])})"
    if op == "number":
        return f"number<{kind}>(numbers[{slot}])"
    if op == "constant":
        return f"splat<{kind}>({slot!r})"
    if op == "cast":
        return f"cast<{kind}, {_TYPES[nodes[args[0]].dtype]}>(v{args[0]})"
    if op in INDICES:
        return op
    if op in ("score", "addend", "seed"):
        return f"load({op}s + at)"
    return f"op_{op}({', '.join(f'v{arg}' for arg in args)})"


def _is_shared(side: int) -> str:
    """Whether all lanes read one element."""
    return "false" if side & QUERIES else "one_head"


def _loop(nodes: Sequence[Node], results: list[int], before: str, inside: str, after: str) -> str:
    """For one vector of queries, over the keys."""
    sides, order = sides_of(nodes), needed_for(nodes, results)
    outer, inner = (
        "".join(f"const auto v{n} = {_spelled(nodes, sides, n)};" for n in order if sides[n] & KEYS == side)
        for side in (0, KEYS)
    )
    return f"{outer}{before} SPARSA_EACH_KEY({inner}{inside}) {after}"


@functools.lru_cache(1024)
def _macros(program: Program) -> dict[str, str]:
    """One library serves both passes, whichever tables are learned."""
    floats = {node.slot[0] for node in program.lookups if node.dtype.is_floating_point}
    learned = tuple(slot in floats for slot in range(program.table_count))
    nodes, of_score, of_addend, of_lookups = derivative_of(program, learned, True)
    result, sides = len(program.nodes) - 1, sides_of(nodes)
    before, inside, after = "", "", ""
    for lookup, grad in of_lookups:
        add = f"if (sums[{nodes[lookup].slot[0]}].data) "
        add += f"add_to({_place(nodes, nodes[lookup], 'sums')}, {_is_shared(sides[lookup])}, live, chunk.slot, "
        if sides[lookup] & KEYS:
            inside += f"{add}convert<float>(v{grad}));"
        else:
            before, inside = f"{before}Vec s{lookup}{{}};", f"{inside}s{lookup} += convert<float>(v{grad});"
            after += f"{add}s{lookup});"
    inside += f"store(seeds + at, v{of_score}); if (addends) store(addends + at, v{of_addend});"
    read = [of_score, of_addend, *(x for lookup, grad in of_lookups for x in (grad, *nodes[lookup].args))]
    return {
        "SPARSA_VALUE": _loop(nodes, [result], "", f"store(results + at, v{result});", ""),
        "SPARSA_GRADIENT": _loop(nodes, read, before, inside, after),
    }


def addresses_of(program: Program) -> tuple[int, int]:
    """Of the functions for the value and the gradient. They stay loaded for good."""
    library = load_library(Path(__file__).with_name("function.cpp"), _macros(program))
    return library.address("score_value"), library.address("score_gradient")
