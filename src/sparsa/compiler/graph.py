"""Reading and rewriting Dynamo's graph, where one operation has many spellings."""

import dataclasses
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from sparsa.runtime.torch_private.compiler import example_value, is_shape_assertion, mutates
from sparsa.tensor import SparseTensor
from sparsa.tensor.tracing import call_by_name, name_of

_ALIASES = {
    **dict.fromkeys(("rmul", "imul", "multiply"), "mul"),
    **dict.fromkeys(("truediv", "itruediv", "divide", "true_divide"), "div"),
    **dict.fromkeys(("radd", "iadd"), "add"),
    **dict.fromkeys(("bmm", "mm", "linalg_matmul"), "matmul"),
    **dict.fromkeys(("concat", "concatenate"), "cat"),
}
_IN_PLACE_OPERATORS = {f"i{name}" for name in "add sub mul truediv floordiv mod pow and or xor matmul".split()}  # noqa: SIM905
_STATE_CHANGES = ("grad_enabled", "autocast", "inference_mode", "setitem", "setattr")


class Call(NamedTuple):
    """A node as PyTorch's or sparsa's short name for what it does, with a method's `self` as the first argument."""

    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    in_place: bool = False

    def argument(self, position: int, keyword: str, default: Any = None) -> Any:
        return self.args[position] if position < len(self.args) else self.kwargs.get(keyword, default)


def call_of(node: Any) -> Call:
    if not isinstance(node, Node) or node.op not in ("call_function", "call_method"):
        return Call("", (), {})
    args, target = tuple(node.args), node.target
    if target is call_by_name:
        spelling, args = str(args[0]).rpartition(".")[2], args[1:]
    elif isinstance(target, str):
        spelling = target
    else:
        is_known = (getattr(target, "__module__", None) or "torch").partition(".")[0] in (
            "torch",
            "_operator",
            "builtins",
        )
        spelling = getattr(target, "__name__", "") if is_known else "unknown"
    name = spelling.strip("_")
    in_place = name in _IN_PLACE_OPERATORS or (spelling == f"{name}_" and name not in ("and", "or"))
    in_place = in_place or node.kwargs.get("inplace") is True or node.kwargs.get("out") is not None
    in_place = in_place or (
        name.startswith(("dropout", "relu", "silu")) and args[-1:] == (True,) and len(args) in (2, 4)
    )
    return Call(_ALIASES.get(name, name), args, dict(node.kwargs), in_place)


def is_sparse(node: Any) -> bool:
    return isinstance(example_value(node), SparseTensor)


def is_dense(node: Any) -> bool:
    value = example_value(node)
    return isinstance(value, Tensor) and not hasattr(type(value), "pattern") and not value.is_nested


def has_effects(node: Node) -> bool:
    """Whether moving a computation past this node could change its result."""
    call = call_of(node)
    if call.in_place or call.name == "unknown" or node.op == "call_module":
        return True
    return any(word in call.name for word in _STATE_CHANGES) or mutates(node.target)


def _between(first: Node, last: Node) -> Iterator[Node]:
    while (first := first.next) is not last:
        yield first


def obstacle_to_merging(members: Collection[Node]) -> str | None:
    """Why these nodes cannot all run where the last of them does."""
    first, last = min(members), max(members)
    for node in _between(first, last) if first is not last else ():
        if node not in members and has_effects(node):
            return f"`{node.name}` lies between them, and may write to a tensor or change a mode"
    return None


def obstacle_to_dropping(chain: Collection[Node], last: Node, needed: Any) -> str | None:
    """Why the results of `chain` are still wanted once `last` is computed from `needed` instead."""
    wanted: set[Node] = set()
    torch.fx.map_arg(needed, wanted.add)
    for node in dependants(chain, last):
        only_reads_sizes = is_shape_assertion(node) or call_of(node).name in ("getattr", "getitem")
        is_bookkeeping = node.op != "output" and (
            only_reads_sizes or not isinstance(example_value(node), Tensor | tuple | list)
        )
        if node in wanted or not (node in chain or is_bookkeeping or call_of(node).name == "size"):
            return f"an intermediate result has another user, `{node.name}`"
    return obstacle_to_merging({*chain, last})


def dependants(chain: Collection[Node], last: Node) -> Iterator[Node]:
    seen, queue = {*chain, last}, sorted(chain)
    for node in queue:
        yield node
        fresh = [user for user in node.users if user not in seen]
        seen.update(fresh)
        queue.extend(fresh)


def insert_call(before: Node, function: Callable[..., Any], *args: Any) -> Node:
    """A call of a `traced` function."""
    with before.graph.inserting_before(before):
        return before.graph.call_function(call_by_name, (name_of(function), *args))


def replace(last: Node, replacement: Node, chain: Collection[Node] = ()) -> None:
    """Removes `last`, and the chain that led to it, with the size checks that hang from that."""
    dead = sorted(dependants(chain, last), reverse=True)
    replacement.meta.update({key: last.meta[key] for key in ("example_value", "stack_trace") if key in last.meta})
    last.replace_all_uses_with(replacement)
    for node in (last, *dead):
        node.graph.erase_node(node)


@dataclasses.dataclass(frozen=True)
class Decision:
    """What one pass did at one place. `reason` says why it did not fire, and is None if it did."""

    name: str
    nodes: tuple[str, ...]
    reason: str | None = None

    @property
    def fused(self) -> bool:
        return self.reason is None

    def __str__(self) -> str:
        nodes = ", ".join(self.nodes)
        return f"{self.name}: fused {nodes}" if self.fused else f"{self.name}: left {nodes}, because {self.reason}"


def decided(name: str, nodes: Collection[Node], reason: str | None) -> Decision:
    return Decision(name, tuple(call_of(node).name.removesuffix("_from_values") for node in sorted(nodes)), reason)
