"""The dense layers that can become sparse, and reading their weights."""

import sys
from typing import Any

import torch
from torch import Tensor, nn


def dense_types() -> tuple[type[nn.Module], ...]:
    """`nn.Linear`, and transformers' `Conv1D` if any model can hold one."""
    utilities = sys.modules.get("transformers.pytorch_utils")
    return (nn.Linear,) if utilities is None else (nn.Linear, utilities.Conv1D)


def as_out_by_in(layer: nn.Module, tensor: Tensor) -> Tensor:
    """A tensor shaped like a dense layer's weight, as `(out_features, in_features)`."""
    return tensor if isinstance(layer, nn.Linear) else tensor.mT


@torch.enable_grad()
def present_weights(layer: Any) -> tuple[Tensor, Tensor | None]:
    """The `(out_features, in_features)` weight and the bias that the layer's next call would use."""
    if any(isinstance(vars(layer).get(name), Tensor) for name in ("weight", "bias")):
        # Hooks such as those of `torch.nn.utils.prune` set these before each call. They run here on a stand-in, in
        # eval mode so that `spectral_norm` does not iterate.
        stand_in = object.__new__(type(layer))
        vars(stand_in).update(vars(layer), training=False, _forward_hooks={}, forward=lambda *_, **__: None)
        vars(stand_in).pop("_compiled_call_impl", None)
        stand_in(as_out_by_in(layer, layer.weight).detach()[:0])
        layer = stand_in
    return as_out_by_in(layer, layer.weight), layer.bias
