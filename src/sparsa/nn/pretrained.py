"""transformers' `save_pretrained`, for models that sparsa has changed. It has no hook, so it is wrapped.

Its loaders fill a weight that a file lacks with random numbers, and raise only for one of another shape. So beside each
sparse layer's tensors goes a `weight` of one int32, which is the format's version.
"""

import functools
import inspect
import sys
import warnings
from typing import Any

import torch
from torch import Tensor, nn

FORMAT = 1
MASK = "_sparsa_mask"  # on a layer that `sparsa.hf.enable` has restricted


def is_marker(weight: Any) -> bool:
    if not isinstance(weight, Tensor) or weight.shape != (1,) or weight.dtype != torch.int32:
        return False
    if weight.item() != FORMAT:
        raise ValueError(f"this sparsa reads pretrained models of format {FORMAT}, got {weight.item()}")
    return True


def guard_saving(sparse_layer: Any) -> None:
    if (modeling := sys.modules.get("transformers.modeling_utils")) is not None:
        _wrap(modeling.PreTrainedModel, sparse_layer)


@functools.cache
def _wrap(base: Any, sparse_layer: type[nn.Module]) -> None:
    save = base.save_pretrained

    @functools.wraps(save)
    def save_pretrained(model: Any, *args: Any, **kwargs: Any) -> Any:
        modules = dict(model.named_modules())
        if any(getattr(x, MASK, None) for x in modules.values()) and model.config._attn_implementation.startswith(
            "sparsa"
        ):
            warnings.warn(
                "sparsa: the attention mask is not saved; call sparsa.hf.enable again after loading", stacklevel=2
            )
        names = [name for name, module in modules.items() if isinstance(module, sparse_layer)]
        if not names or getattr(model, "_hf_peft_config_loaded", False):  # Then only the adapters are saved.
            return save(model, *args, **kwargs)
        call = inspect.signature(save).bind(model, *args, **kwargs)
        state = call.arguments.get("state_dict") or model.state_dict()
        markers = {f"{name}.weight": torch.tensor([FORMAT], dtype=torch.int32) for name in names}
        # The original format splits, joins and renames weights in ways that sparse layers cannot follow.
        call.arguments.update(state_dict={**state, **markers}, save_original_format=False)
        return save(*call.args, **call.kwargs)

    base.save_pretrained = save_pretrained
