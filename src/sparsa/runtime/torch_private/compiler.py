"""What the graph passes and export need from Dynamo and Inductor. Importing this imports both."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch._dynamo
import torch._inductor
from torch._dynamo.symbolic_convert import tls as dynamo_state
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import free_symbols, free_unbacked_symbols
from torch.utils._python_dispatch import is_traceable_wrapper_subclass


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


def argument_names(target: Any) -> list[str]:
    return [argument.name for argument in target._schema.arguments] if isinstance(target, torch._ops.OpOverload) else []


def _tracing_frame() -> Any:
    """The frame that Dynamo is tracing for `torch.compile`. None while exporting, and once a back end has the graph."""
    frame = getattr(dynamo_state, "current_tx", None)
    return None if frame is None or frame.output.export or frame.output.should_exit else frame


def may_break_graph() -> bool:
    return (frame := _tracing_frame()) is not None and not frame.one_graph


def surround_backend(function: Callable[..., Any]) -> None:
    """Has the graph that Dynamo is tracing compiled by `function(backend, graph, inputs)`."""
    if (frame := _tracing_frame()) is None or hasattr(backend := frame.output.compiler_fn, "sparsa_surrounds"):
        return

    @functools.wraps(backend)
    def surrounded(module: GraphModule, inputs: Sequence[Any]) -> Any:
        for node in module.graph.find_nodes(op="call_function", target=_hold):
            module.graph.erase_node(node)  # The graph's inputs are settled.
        module.recompile()
        return function(backend, module, inputs)

    surrounded.sparsa_surrounds = True  # type: ignore[attr-defined]
    frame.output.compiler_fn = surrounded


def _hold(*sizes: int) -> None:
    """Does nothing, but counts as a use."""


def keep_inner_sizes() -> None:
    """Keeps the symbolic sizes inside wrapper subclasses among the inputs of the graph that Dynamo is tracing.

    Dynamo drops those that no node names. Inductor then writes code and cache guards that use them undefined.
    """
    if (frame := _tracing_frame()) is None:
        return
    tracer = frame.output.root_tracer
    for node in tracer.graph.find_nodes(op="placeholder"):
        wrapper = example_value(node)
        if is_traceable_wrapper_subclass(wrapper) and not node.meta.get("sparsa_sizes_kept"):
            node.meta["sparsa_sizes_kept"] = True
            inner = [getattr(wrapper, name) for name in wrapper.__tensor_flatten__()[0]]
            symbols = free_symbols(inner) - free_unbacked_symbols(inner)
            if sizes := tuple(proxy for symbol, proxy in tracer.bound_symbols.items() if symbol in symbols):
                tracer.create_proxy("call_function", _hold, sizes, {})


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
