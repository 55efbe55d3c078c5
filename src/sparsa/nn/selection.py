"""Finding the linear layers of a model, and putting others in their place."""

import fnmatch
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from sparsa.nn.dense import as_out_by_in, dense_types
from sparsa.nn.linear import SparseLinear

Include = str | Sequence[str] | Callable[[str, nn.Module], bool] | None


def check_model(model: nn.Module) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, got {type(model).__name__}")
    if isinstance(model, dense_types()):
        raise ValueError("a lone dense layer cannot be replaced in place; use SparseLinear.from_dense or nn.Sequential")


def linear_layers(model: nn.Module, include: Include) -> dict[str, nn.Module]:
    """The dense and sparse linear layers that `include` picks, each under its first name."""
    check_model(model)
    kinds = (*dense_types(), SparseLinear)
    return picked({name: x for name, x in model.named_modules() if isinstance(x, kinds)}, include, "linear layer")


def picked(layers: dict[str, Any], include: Include, kind: str) -> dict[str, nn.Module]:
    if include is None:
        return layers
    if callable(include):
        return {name: layer for name, layer in layers.items() if include(name, layer)}
    globs = [include] if isinstance(include, str) else include
    if not isinstance(globs, Sequence) or not all(isinstance(glob, str) for glob in globs):
        raise TypeError(f"include must be a glob, a list of globs or a function of (name, layer), got {include!r}")
    for glob in globs:
        if not any(fnmatch.fnmatchcase(name, glob) for name in layers):
            raise ValueError(f"{glob!r} matches no {kind}; the first few are {list(layers)[:4]}")
    return {name: layer for name, layer in layers.items() if any(fnmatch.fnmatchcase(name, glob) for glob in globs)}


def shape_of(layer: Any) -> torch.Size:
    """`(out_features, in_features)`."""
    return layer.pattern.shape if isinstance(layer, SparseLinear) else as_out_by_in(layer, layer.weight).shape


def adapters(model: nn.Module) -> set[nn.Module]:
    """The layers of peft's adapters, which it loads by their dense shapes."""
    holders = (getattr(x, name, None) for x in model.modules() for name in getattr(x, "adapter_layer_names", ()))
    return {layer for holder in holders if isinstance(holder, nn.Module) for layer in holder.modules()}


def has_hooks(layer: nn.Module) -> bool:
    hooks = layer._forward_pre_hooks, layer._forward_hooks, layer._backward_pre_hooks, layer._backward_hooks
    return any(hooks) or "forward" in vars(layer)


def owners(model: nn.Module) -> dict[Tensor, list[str]]:
    """Each parameter's names, one for each module that holds it."""
    names = defaultdict(list)
    for path, module in model.named_modules():
        for name, parameter in module.named_parameters(path, recurse=False):
            names[parameter].append(name)
    return names


def obstacle(name: str, layer: Any, names: dict[Tensor, list[str]]) -> str | None:
    """Why a layer must stay as it is, if it must."""
    if not isinstance(layer, SparseLinear):
        if type(layer) not in dense_types():
            return f"{type(layer).__name__} is a subclass, which may do more than a product"
        if has_hooks(layer):
            return "it has hooks, which a new layer would lose"
    elif "values" not in layer._parameters:
        return "its values are computed by a hook"
    sharing = names.get(layer.values if isinstance(layer, SparseLinear) else layer.weight, [])
    if others := [other for other in sharing if other.rpartition(".")[0] != name]:
        return f"its weight is tied to {others[0]}"
    return None


def places(model: nn.Module) -> dict[Any, list[tuple[nn.Module, str]]]:
    """Each module's parents, with its name in each."""
    found = defaultdict(list)
    for parent in model.modules():
        for name, child in parent._modules.items():
            found[child].append((parent, name))
    return found


def put(module: nn.Module, at: list[tuple[nn.Module, str]]) -> None:
    for parent, name in at:
        parent._modules[name] = module
