"""Sparse linear layers: those on one input become one, and the others take in their bias, activation and residual."""

import operator
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from sparsa.compiler import fused
from sparsa.compiler.effects import Effect, effect_of, is_idle_dropout, obstacle_to_dropping, obstacle_to_merging
from sparsa.compiler.graph import Call, Decision, call_of, decided, insert_call, is_dense, is_sparse, replace
from sparsa.compiler.passes.aliasing import separate
from sparsa.runtime.torch_private.compiler import example_value


class Linear(NamedTuple):
    """The arguments of `fused.fused_linear`."""

    x: Node
    weight: Any
    bias: Any
    activation: str | None
    residual: Any


def linear_of(node: Any) -> Linear | None:
    call = call_of(node)
    if call.name == "fused_linear":
        return Linear(*call.args)
    if call.name == "linear_from_values" and len(call.args) == 4 and not call.kwargs:
        return Linear(call.args[0], call.args[1:3], call.args[3], None, None)
    x, weight = call.argument(0, "x", call.kwargs.get("input")), call.argument(1, "weight")
    if call.name == "linear" and is_dense(x) and is_sparse(weight):
        return Linear(x, weight, call.argument(2, "bias"), call.kwargs.get("activation"), call.kwargs.get("residual"))
    return None


def _activation(call: Call) -> str | None:
    if call.name == "gelu":
        return "gelu_tanh" if call.argument(1, "approximate") == "tanh" else "gelu"
    return call.name if call.name in ("relu", "silu") else None


def _extended(linear: Linear, current: Node, user: Node) -> Linear | None:
    """The layer with `user` taken in, if an epilogue can do that."""
    call, before, after = call_of(user), example_value(current), example_value(user)
    if "out" in call.kwargs or not is_dense(user) or linear.residual is not None:
        return None
    if is_idle_dropout(call):
        return linear
    if (activation := _activation(call)) and linear.activation is None:
        return linear._replace(activation=activation)
    if call.name != "add" or call.kwargs or len(call.args) != 2 or (call.in_place and call.args[0] is not current):
        return None
    other = call.args[call.args[0] is current]
    if other is current or not is_dense(other) or example_value(other).device != before.device:
        return None
    if not after.is_contiguous():  # The sum takes the residual's order, which later views and writes rely on.
        return None
    if not statically_known_true(sym_eq(after.shape, before.shape)) or (
        call.in_place and example_value(other).dtype != before.dtype
    ):
        return None
    if (
        linear.bias is None
        and linear.activation is None
        and example_value(other).dim() == 1
        and example_value(other).dtype == before.dtype
    ):
        return linear._replace(bias=other)
    return linear._replace(residual=other)


def fuse_epilogues(graph: Graph) -> Iterator[Decision]:
    for start in [node for node in graph.nodes if linear_of(node)]:
        linear, chain, reason = linear_of(start), [start], None
        assert linear is not None
        while steps := [(user, longer) for user in chain[-1].users if (longer := _extended(linear, chain[-1], user))]:
            user, longer = steps[0]
            if reason := obstacle_to_dropping(chain, user, tuple(longer)):
                yield decided("linear epilogue", [chain[-1], user], reason)
                break
            linear, chain = longer, [*chain, user]
        if len(chain) > 1:
            yield decided("linear epilogue", chain, None)
            replace(chain[-1], insert_call(chain[-1], fused.fused_linear, *linear), chain[:-1])


def pair_linears(graph: Graph) -> Iterator[Decision]:
    """In training an activation cannot hide in an epilogue, unless the next layer's gradient takes it in too."""
    for second in list(graph.nodes):
        if not ((late := linear_of(second)) and (early := linear_of(first := late.x))):
            continue
        if early.activation is None or early.residual is not None or not example_value(first).requires_grad:
            continue
        arguments = early.x, early[1:4], (late.weight, late.bias, late.residual)
        reason = obstacle_to_dropping([first], second, arguments)
        if reason is None and late.activation is not None:
            reason = "the second layer has an activation of its own"
        yield decided("linear pair", [first, second], reason)
        if reason is None:
            replace(second, insert_call(second, fused.linear_pair, *arguments), [first])


def _block_size(weight: Any) -> int | None:
    """None for a transposed weight, whose blocks lie in another order."""
    if isinstance(weight, tuple):
        return int(example_value(weight[1][3]))
    return None if example_value(weight)._is_transposed else example_value(weight)._contents.pattern.block_size


def _obstacle_to_stacking(nodes: list[Node], layers: list[Linear]) -> str | None:
    sizes = {_block_size(layer.weight) for layer in layers}
    if len(sizes) > 1 or (size := sizes.pop()) is None:
        return "their block sizes differ, or a weight is transposed"
    if any(example_value(node).shape[-1] % size for node in nodes[:-1]):
        return "a layer's width is not a multiple of the block size"
    if len({(example_value(node).dtype, example_value(node).requires_grad) for node in nodes}) > 1:
        return "their results differ in dtype, or in needing a gradient"
    return obstacle_to_merging(nodes)


def merge_parallel_linears(graph: Graph) -> Iterator[Decision]:
    by_input: dict[Node, list[Node]] = {}
    for node in graph.nodes:
        if (linear := linear_of(node)) and linear.activation is None and linear.residual is None:
            by_input.setdefault(linear.x, []).append(node)
    for nodes in (nodes for nodes in by_input.values() if len(nodes) > 1):
        layers = [layer for node in nodes if (layer := linear_of(node))]
        arguments = layers[0].x, [layer.weight for layer in layers], [layer.bias for layer in layers]
        reason = _obstacle_to_stacking(nodes, layers) or _hoist(arguments, nodes)
        yield decided("parallel linears", nodes, reason)
        if reason is None:
            joint = insert_call(nodes[0], fused.parallel_linears, *arguments)
            for number, node in enumerate(nodes):
                with graph.inserting_before(node):
                    part = graph.call_function(operator.getitem, (joint, number))
                replace(node, part)
                separate(part)


def _hoist(arguments: Any, nodes: list[Node]) -> str | None:
    """Moves what computes the later layers' weights ahead of the first layer, unless that needs a layer's result."""
    late: list[Node] = []
    torch.fx.map_arg(arguments, late.append)
    for node in late:
        late.extend(other for other in node.all_input_nodes if node >= nodes[0] and other not in late)
    if set(late) & set(nodes):
        return "one layer's weight depends on another's result"
    moved = sorted({node for node in late if node > nodes[0]})
    if any(effect_of(node) is not Effect.NONE for node in moved):
        return "a weight is drawn at random, and draws keep their order"
    for node in moved:
        nodes[0].prepend(node)
    return None
