"""Products and attention whose results are concatenated write straight into the joined tensor."""

from collections.abc import Iterator
from typing import Any

from torch.fx import Graph, Node

from sparsa.compiler import fused
from sparsa.compiler.effects import Effect, effect_of, obstacle_to_dropping
from sparsa.compiler.graph import Decision, call_of, decided, insert_call, is_dense, is_sparse, replace
from sparsa.compiler.passes.linears import linear_of
from sparsa.runtime.torch_private.compiler import example_value
from sparsa.tensor.tracing import name_of


def _producer(node: Node) -> tuple[Any, ...] | None:
    """The function of `fused` that computes the node, and its arguments."""
    call = call_of(node)
    if linear := linear_of(node):
        return fused.fused_linear, *linear
    if call.name == "attention_chain":
        return fused.attention_chain, *call.args
    if call.name == "dense_attention":
        return fused.attention_into, *call.args[:4], *call.args[5:]
    if call.name == "scaled_dot_product_attention" and not is_dense(mask := call.argument(3, "attn_mask")):
        sizes = {tuple(map(str, example_value(x).shape[:-2])) for x in call.args[:3]}
        plain = len(call.args) in (3, 4) and call.kwargs.keys() <= {"attn_mask", "scale"} and mask is not None
        if plain and len(sizes) == 1 and len(sizes.pop()) == 2:
            return fused.attention_into, *call.args[:3], mask, call.kwargs.get("scale")
    is_plain_product = call.name == "matmul" and len(call.args) == 2 and not call.kwargs
    if is_plain_product and is_sparse(call.args[0]) and is_dense(call.args[1]):
        return (fused.matrix_product, *call.args) if all(example_value(x).dim() == 2 for x in call.args) else None
    return None


def _obstacle(node: Node, joined: Node, dim: int, producer: tuple[Any, ...]) -> str | None:
    value, whole, linear = example_value(node), example_value(joined), linear_of(node)
    if not whole.is_contiguous() or (whole.dim() > value.dim() and dim == value.dim()):
        return "the result's last dimension would not stay contiguous in the joined tensor"
    if value.dtype != whole.dtype or call_of(joined).argument(0, "tensors").count(node) > 1:
        return "the result is converted, or joined twice"
    if linear is not None and (linear.residual is not None or dim not in (0, value.dim() - 1)):
        return "the layer has a residual, or its tokens would not lie evenly apart"
    keeps_result = linear.activation is not None if linear else producer[0] is not fused.matrix_product
    if keeps_result and value.requires_grad:
        return "the backward pass needs the result by itself"
    if effect_of(node) is not Effect.NONE:
        return "its dropout would draw twice"
    return obstacle_to_dropping([node], joined, producer[1:])


def write_in_place(graph: Graph) -> Iterator[Decision]:
    for joined in [node for node in graph.nodes if call_of(node).name in ("cat", "stack") and is_dense(node)]:
        call, rank = call_of(joined), example_value(joined).dim()
        parts, dim = call.argument(0, "tensors"), call.argument(1, "dim", call.kwargs.get("axis", 0))
        if not isinstance(parts, list | tuple) or not isinstance(dim, int) or "out" in call.kwargs:
            continue
        stacks = call.name == "stack"
        alike = all(
            example_value(x).dtype == example_value(joined).dtype and example_value(x).dim() == rank - stacks
            for x in parts
        )
        pieces, written = list(parts), []
        for place, node in enumerate(parts):
            if (producer := _producer(node)) is None:
                continue
            reason = _obstacle(node, joined, dim % rank, producer) or (None if alike else "the parts differ in dtype")
            yield decided("concatenation", [node, joined], reason)
            if reason is None:
                pieces[place] = (name_of(producer[0]), *producer[1:])
                written.append(node)
        if written:
            replace(joined, insert_call(joined, fused.concatenated, pieces, dim % rank, stacks), written)
