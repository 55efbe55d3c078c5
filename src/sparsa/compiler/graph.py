"""Reading and rewriting Dynamo's graph, where one operation has many spellings."""

import dataclasses
import inspect
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from sparsa.runtime.torch_private.compiler import example_value
from sparsa.runtime.torch_private.schemas import NATIVE_MODULES, TENSOR_MODULE, namespace_of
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
# Where a function's name says what it does. PyTorch's built-in functions are in its C++ modules or in none.
_KNOWN_MODULES = ("torch", TENSOR_MODULE, "torch.functional", "torch.nn.functional", "_operator", "builtins", "math")


class Call(NamedTuple):
    """A node as PyTorch's or sparsa's short name for what it does, with a method's `self` as the first argument."""

    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    in_place: bool = False
    operator: Any = None  # the registered operator whose schema describes it
    is_sparsas: bool = False

    def argument(self, position: int, keyword: str, default: Any = None) -> Any:
        return self.args[position] if position < len(self.args) else self.kwargs.get(keyword, default)


def call_of(node: Any) -> Call:
    if not isinstance(node, Node) or node.op not in ("call_function", "call_method"):
        return Call("", (), {})
    args, target, is_sparsas = tuple(node.args), node.target, False
    if target is call_by_name:
        spelling, is_sparsas, args = str(args[0]).rpartition(".")[2], str(args[0]).startswith("sparsa."), args[1:]
    elif isinstance(target, str):
        spelling = target
    else:
        module, spelling = getattr(target, "__module__", None) or "torch", getattr(target, "__name__", "")
        if namespace_of(target) != "aten" and not (module in _KNOWN_MODULES or module.startswith(NATIVE_MODULES)):
            return Call(f"{module}.{spelling}", args, dict(node.kwargs), operator=target)
    name, operator = spelling.strip("_"), target if namespace_of(target) else getattr(torch.ops.aten, spelling, None)
    call = Call(_ALIASES.get(name, name), args, dict(node.kwargs), False, operator, is_sparsas)
    is_augmented = name in _IN_PLACE_OPERATORS and isinstance(example_value(args[0]), Tensor)
    is_spelled = spelling == f"{name}_" and name not in ("and", "or", "not")
    return call._replace(in_place=is_augmented or is_spelled or _is_told_to_write(call))


def _is_told_to_write(call: Call) -> bool:
    """By `out`, or by the arguments with which a function of `F` writes although its operator does not."""
    function = getattr(F, call.name, None)
    positions = inspect.signature(function).parameters if inspect.isfunction(function) else ()
    given = dict(zip(positions, call.args, strict=False)) | call.kwargs
    return bool(given.get("inplace")) or given.get("out") is not None or given.get("max_norm") is not None


def is_sparse(node: Any) -> bool:
    return isinstance(example_value(node), SparseTensor)


def is_dense(node: Any) -> bool:
    value = example_value(node)
    return isinstance(value, Tensor) and not hasattr(type(value), "pattern") and not value.is_nested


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
