"""Fused operations lay out, share and save tensors in their own way. These steps hide that from the program."""

from collections.abc import Iterator

import torch
from torch.fx import Graph, Node

from sparsa.compiler.effects import Effect, aliases_of, effect_of, is_size_read, may_be_written
from sparsa.compiler.graph import call_of, is_dense, is_sparse
from sparsa.runtime.torch_private.compiler import example_value
from sparsa.runtime.torch_private.schemas import namespace_of

_READ_LAYOUT = ("as_strided", "stride", "sym_stride", "storage_offset", "is_contiguous", "view_as_complex")
_REARRANGE = ("transpose", "permute", "reshape", "flatten", "contiguous")


def _copy(node: Node, method: str = "clone") -> Node:
    """Gives the node's users its result in contiguous memory."""
    with node.graph.inserting_after(node):
        copy = node.graph.call_method(method, (node,), {"memory_format": torch.contiguous_format})
    node.replace_all_uses_with(copy, lambda user: user is not copy, propagate_meta=True)
    return copy


def _is_plain_view(node: Node) -> bool:
    is_view = node.op == "call_method" and node.target in ("view", "view_as")
    return is_view and not node.kwargs and not isinstance(node.args[-1], torch.dtype)


def _reads_only_values(node: Node) -> bool:
    if node.op == "output" or effect_of(node) is Effect.ANY or namespace_of(node.target):
        return False
    name = call_of(node).name
    return _is_plain_view(node) or name not in (*_READ_LAYOUT, "view", "view_as")


def separate(part: Node) -> None:
    """For a slice that replaces a tensor of its own: copies it, unless only its values are ever read."""
    users = {user for alias in aliases_of(part) for user in alias.users}
    if all(map(_reads_only_values, users)):
        for view in filter(_is_plain_view, users):
            view.target = str(view.target).replace("view", "reshape")
    else:
        _copy(part)


def _rearrangements(node: Node) -> Iterator[Node]:
    """The steps that only rearrange a result, for as long as nothing else sees it."""
    while len(users := [x for x in node.users if not is_size_read(x) or call_of(x).name in _READ_LAYOUT]) == 1:
        if call_of(node := users[0]).name not in _REARRANGE or effect_of(node) is not Effect.NONE:
            return
        yield node


def isolate_attention(graph: Graph) -> None:
    """A fused attention's result is in `q`'s order, and its backward pass reads that result and every operand."""
    for node in [node for node in graph.nodes if call_of(node).name == "attention_chain"]:
        saves = example_value(node).requires_grad
        for operand in node.all_input_nodes if saves else ():
            if (is_dense(operand) or is_sparse(operand)) and may_be_written(operand, node):
                with graph.inserting_before(node):
                    node.replace_input_with(operand, graph.call_method("clone", (operand,)))
        # Where heads are merged next, q's order is often the one wanted, and then nothing is copied.
        end = [node, *(step for step in _rearrangements(node) if example_value(step).is_contiguous())][-1]
        _copy(end, "clone" if saves and may_be_written(end, node) else "contiguous")
