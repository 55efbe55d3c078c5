"""What the graph passes and export need from Dynamo and Inductor. Importing this imports both."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch._dynamo
import torch._inductor
from torch.fx import GraphModule, Node


def example_value(node: Any) -> Any:
    """The fake tensor or symbolic number of a node of Dynamo's graph; anything else stands for itself."""
    return node.meta.get("example_value", node.meta.get("val")) if isinstance(node, Node) else node


def source_name(node: Node) -> str | None:
    """The Python expression that an input of the graph was read from."""
    name = getattr(getattr(node, "_dynamo_source", None), "name", None)
    return name() if callable(name) else name


def is_shape_assertion(node: Node) -> bool:
    aten = torch.ops.aten
    return node.target in (aten._assert_scalar.default, aten.sym_constrain_range_for_size.default, torch._check)


def mutates(target: Any) -> bool:
    """Whether a registered operator writes to an argument. One that holds a subgraph might."""
    if isinstance(target, torch._ops.OpOverloadPacket):
        return any(mutates(getattr(target, name)) for name in target.overloads())
    if isinstance(target, torch._ops.OpOverload):
        return target._schema.is_mutable
    return isinstance(target, torch._ops.HigherOrderOperator)


def argument_names(target: Any) -> list[str]:
    return [argument.name for argument in target._schema.arguments] if isinstance(target, torch._ops.OpOverload) else []


def inductor(graph: GraphModule, inputs: Sequence[Any], mode: str | None, options: dict[str, Any]) -> Any:
    settings = torch._inductor.list_mode_options(mode) if mode else {}
    return torch._dynamo.lookup_backend("inductor")(graph, inputs, config_patches={**settings, **options})  # type: ignore[call-arg, arg-type]


def capture_whole(function: Callable[..., Any], inputs: Sequence[Any], dynamic_shapes: Any) -> GraphModule:
    """Dynamo's graph of a call, as a module that takes the same arguments."""
    with torch._dynamo.config.patch(capture_scalar_outputs=True, capture_dynamic_output_shape_ops=True):
        captured = torch._dynamo.export(
            function, dynamic_shapes=dynamic_shapes, assume_static_by_default=True, disable_constraint_solver=True
        )(*inputs)
    return captured.graph_module


CaptureError = torch._dynamo.exc.TorchDynamoException
