"""From a model to a `torch.export` program, with the passes applied."""

import copy
import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram
from torch.fx import GraphModule

from sparsa.compiler.effects import Effect, effect_of, first_needed
from sparsa.compiler.export import inputs
from sparsa.compiler.graph import call_of, dependants
from sparsa.compiler.passes import run_passes
from sparsa.runtime.torch_private.compiler import CaptureError, capture_whole
from sparsa.runtime.torch_private.interception import tree_leaves


def _is_sparse(x: Any) -> bool:
    return isinstance(x, Tensor) and hasattr(type(x), "pattern")


class _Flattened(nn.Module):
    def __init__(self, model: Any, forms: Sequence[inputs.Form]) -> None:
        super().__init__()
        self.model, self.forms = model, tuple(forms)

    def forward(self, flat: tuple[Any, ...]) -> Any:
        return self.model(*[inputs.unflatten(x, form) for x, form in zip(flat, self.forms, strict=True)])


def _with_plain_state(module: nn.Module) -> nn.Module:
    """A copy whose sparse parameters and buffers are attributes, so that the graph holds their plain tensors."""
    twin = copy.copy(module)
    for name in ("_parameters", "_buffers"):
        state = module.__dict__[name]
        twin.__dict__[name] = {key: x for key, x in state.items() if not _is_sparse(x)}
        twin.__dict__.update({key: x.detach() for key, x in state.items() if _is_sparse(x)})
    twin.__dict__["_modules"] = {key: None if x is None else _with_plain_state(x) for key, x in module._modules.items()}
    return twin


def _without_checks_of_constants(module: GraphModule) -> GraphModule:
    """Dynamo checks the sizes inside a constant mask, which leaves reads that `torch.export` cannot lift."""
    for constant in module.graph.find_nodes(op="get_attr"):
        for read in [user for user in constant.users if call_of(user).name == "getattr"]:
            checks = list(dependants([read], constant))
            if first_needed(checks, constant) is None:
                for node in sorted(checks, reverse=True):
                    module.graph.erase_node(node)
    module.recompile()
    return module


def _give_regions_a_result(module: GraphModule) -> None:
    """PyTorch saves an autocast or grad-mode region that only writes, but cannot load one that returns nothing."""
    for read in module.graph.find_nodes(op="get_attr"):
        region = getattr(module, read.target, None)
        if isinstance(region, GraphModule) and not (output := region.graph.output_node()).args[0]:
            output.args = ((None,),)
            region.recompile()
            for call in read.users:
                call.meta["val"] = (None,)


def _by_position(model: Any, count: int, dynamic_shapes: Any) -> list[Any]:
    if dynamic_shapes is None:
        return [None] * count
    if isinstance(dynamic_shapes, dict):
        names = list(inspect.signature(getattr(model, "forward", model)).parameters)[:count]
        if unknown := dynamic_shapes.keys() - set(names):
            raise ValueError(f"dynamic_shapes names {sorted(unknown)}, but the inputs are {names}")
        return [dynamic_shapes.get(name) for name in names]
    if len(dynamic_shapes) != count:
        raise ValueError(f"dynamic_shapes needs an entry for each of {count} inputs, got {len(dynamic_shapes)}")
    return list(dynamic_shapes)


def _capture(module: nn.Module, arguments: Any, specs: Any) -> GraphModule | None:
    """Dynamo's graph, or None if only `torch.export` can follow the code, which is then exported unfused."""
    before = [(state, dict(state)) for part in module.modules() for state in (vars(part), part._buffers)]
    try:
        return capture_whole(module, arguments, specs)
    except CaptureError:
        return None
    finally:
        for state, old in before:  # Dynamo makes the model's assignments on the model itself, with fake tensors.
            state.clear()
            state.update(old)


def trace(model: Any, examples: Sequence[Any], dynamic_shapes: Any) -> ExportedProgram:
    """Call it with gradients off, after one eager call, whose tables the graph then holds instead of computing."""
    forms, given = [inputs.form_of(x) for x in examples], _by_position(model, len(examples), dynamic_shapes)
    pairs = [inputs.for_tracing(*row, dynamic_shapes is not None) for row in zip(examples, forms, given, strict=True)]
    arguments, specs = (tuple(pair[0] for pair in pairs),), (tuple(pair[1] for pair in pairs),)
    if any(map(_is_sparse, tree_leaves(arguments))):
        raise TypeError("a mask or a sparse tensor must be an input of its own, not inside a list or a dictionary")
    module: nn.Module = _Flattened(model, forms)
    captured = _capture(module, arguments, specs)
    if captured is not None and any(decision.fused for decision in run_passes(captured)):
        module = _without_checks_of_constants(captured)
    program = torch.export.export(_with_plain_state(module), arguments, dynamic_shapes=specs, strict=False)
    # A pass keeps the unfused operations for their gradients.
    program.graph.eliminate_dead_code(lambda node: node.is_impure() or effect_of(node) is not Effect.NONE)
    program.graph_module.recompile()
    for owner in (x for x in program.graph_module.modules() if isinstance(x, GraphModule)):
        _give_regions_a_result(owner)
        for node in owner.graph.nodes:
            for key in ("stack_trace", "from_node"):  # They hold the model's source, and its paths.
                node.meta.pop(key, None)
    return program
