"""`sparsa.densify`."""

import sys
from typing import TypeVar

import torch
from torch import Tensor, nn

from sparsa.nn.dense import as_out_by_in
from sparsa.nn.linear import SparseLinear
from sparsa.nn.parameters import check_whole, run_to_completion
from sparsa.nn.selection import has_hooks, places, put

Model = TypeVar("Model", bound=nn.Module)


@torch.no_grad()
def densify(model: Model) -> Model:
    """Turns each `SparseLinear` back into an `nn.Linear`, or the `Conv1D` that it was, in place. Returns the model.

    Absent weights become zeros, which training would fill in. The weights are new Parameters, so make a new optimizer.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, got {type(model).__name__}")
    if isinstance(model, SparseLinear):
        raise ValueError("a lone layer cannot be replaced in place; use layer.weight.to_dense() or nn.Sequential")
    weights: dict[tuple[Tensor, bool], nn.Parameter] = {}
    replacements, where = {}, places(model)
    for name, layer in model.named_modules():
        if not isinstance(layer, SparseLinear):
            continue
        check_whole(layer.values, name)
        if has_hooks(layer) or type(layer) is not SparseLinear:
            raise ValueError(f"{name} has hooks or is a subclass, and a new layer would lose what they do")
        with torch.device("meta"):
            dense: nn.Module = nn.Linear(layer.in_features, layer.out_features)
            if layer._was_transposed:
                dense = sys.modules["transformers.pytorch_utils"].Conv1D(layer.out_features, layer.in_features)
        if (key := (layer.values, layer._was_transposed)) not in weights:  # Tied layers stay so.
            weight = as_out_by_in(dense, layer.weight.to_dense()).contiguous()
            weights[key] = nn.Parameter(weight, layer.values.requires_grad)
        dense.weight, dense.bias = weights[key], layer.bias  # type: ignore[assignment]
        replacements[layer] = dense.train(layer.training)
    run_to_completion(lambda: [put(dense, where[layer]) for layer, dense in replacements.items()])  # type: ignore[func-returns-value]
    return model
