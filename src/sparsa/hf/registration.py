"""`sparsa.hf.enable`."""

import functools
import re
import sys
import uuid
from typing import Any, TypeVar

import torch
from torch import nn

from sparsa.hf.attention import CROSS_ATTENTION, attend
from sparsa.hf.model_masks import build_masks
from sparsa.hf.sequences import MaskFunction

Model = TypeVar("Model", bound=nn.Module)

_CROSS_ATTENTION_PATH = re.compile("cross_?att|encoder_attn|encdecatt", re.IGNORECASE)
# A model that supports none of these needs something that only its own eager attention does.
_FUSED_ATTENTION_FLAGS = ("_supports_sdpa", "_supports_flash_attn", "_supports_flex_attn")
_names: dict[int, str] = {}


def enable(model: Model, mask: MaskFunction | None = None) -> Model:
    """Makes a transformers model compute its attention with `sparsa.attention`, in place.

    `model.set_attn_implementation("sdpa")` undoes it.

    Args:
        model: A `PreTrainedModel`, or a wrapper around one.
        mask: A function `(q_len, kv_len) -> Mask` that restricts every self-attention layer further than the model's
            own masks do. It describes one sequence: padding is left out of both lengths, `kv_len` counts the keys
            filled so far, and the last query lines up with the last key.

    Returns:
        The model.
    """
    from transformers import PreTrainedModel

    modules = dict(model.named_modules()) if isinstance(model, nn.Module) else {}
    parts = [module for module in modules.values() if isinstance(module, PreTrainedModel)]
    if not parts:
        raise TypeError(f"model must be a transformers PreTrainedModel or contain one, got {type(model).__name__}")
    if mask is not None and not callable(mask):
        raise TypeError(f"mask must be a function (q_len, kv_len) -> Mask, got {type(mask).__name__}")
    for part in parts:
        _check_served(part)
    if not any(map(_uses_attention_interface, modules.values())):
        raise NotImplementedError(f"{type(model).__name__} has no attention layer that sparsa can replace")
    crossing = [
        module for path, module in modules.items() if _CROSS_ATTENTION_PATH.search(f"{path} {type(module).__name__}")
    ]
    if mask is not None and not crossing and any(getattr(part.config, "is_encoder_decoder", False) for part in parts):
        raise NotImplementedError(
            f"found no cross-attention layer to exempt from the mask in {type(model).__name__}; "
            "pass the whole encoder-decoder model"
        )

    name = _register(mask)
    for part in parts:
        part.set_attn_implementation(name)
    for module in crossing:
        setattr(module, CROSS_ATTENTION, True)
    return model


def _check_served(part: Any) -> None:
    if not part._can_set_attn_implementation() or not any(getattr(part, flag, None) for flag in _FUSED_ATTENTION_FLAGS):
        # Parts with no attention at all, such as a convolutional backbone, are no obstacle.
        if any("Attention" in type(module).__name__ for module in part.modules()):
            raise NotImplementedError(f"transformers does not let {type(part).__name__} use another attention function")
    elif getattr(part.config, "output_attentions", False):
        raise NotImplementedError("fused attention forms no attention weights; set config.output_attentions = False")


def _uses_attention_interface(module: nn.Module) -> bool:
    return any(hasattr(sys.modules.get(cls.__module__), "ALL_ATTENTION_FUNCTIONS") for cls in _own_classes(module))


def _own_classes(module: nn.Module) -> list[type]:
    return [cls for cls in type(module).__mro__ if cls.__module__ != "transformers.modeling_utils"]


def _register(mask: MaskFunction | None) -> str:
    """The name under which transformers finds the functions that apply `mask`.

    A model's config holds that name and nothing else, so copies of the model keep their mask and saved ones lose it.
    """
    from transformers import AttentionInterface, AttentionMaskInterface

    if id(mask) not in _names:
        # Random, so that a model unpickled in another process fails instead of meeting another mask.
        name = "sparsa" if mask is None else f"sparsa_{uuid.uuid4().hex[:12]}"
        AttentionInterface.register(name, functools.partial(attend, mask))
        # With no mask function of the same name, transformers would drop padding and causality without a word.
        AttentionMaskInterface.register(name, functools.partial(torch.compiler.disable(build_masks), mask))
        _names[id(mask)] = name
    return _names[id(mask)]
