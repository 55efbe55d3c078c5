"""`sparsa.hf.enable` and `sparsa.hf.register`."""

import functools
import re
import sys
import warnings
from collections.abc import Mapping
from typing import Any, TypeVar

from torch import nn

from sparsa.hf.attention import attend
from sparsa.hf.functions import MaskFunction, key_of
from sparsa.hf.model_masks import build_masks
from sparsa.nn.linear import SparseLinear
from sparsa.nn.pretrained import MASK, guard_saving
from sparsa.nn.selection import Include, picked

Model = TypeVar("Model", bound=nn.Module)

_CROSS_ATTENTION_PATH = re.compile("cross_?att|encoder_attn|encdecatt", re.IGNORECASE)
# A model that supports none of these needs something that only its own eager attention does.
_FUSED_ATTENTION_FLAGS = ("_supports_sdpa", "_supports_flash_attn", "_supports_flex_attn")
_NAME = "sparsa"
_keys: dict[str, frozenset[str]] = {}  # by an implementation's name: the functions whose masks it builds


def register() -> None:
    """Makes `attn_implementation="sparsa"` work, in `from_pretrained` and wherever transformers takes it."""
    _implementation(frozenset())


def enable(
    model: Model, mask: MaskFunction | Mapping[str, MaskFunction | None] | None = None, *, include: Include = None
) -> Model:
    """Makes a transformers model compute its attention with `sparsa.attention`, in place.

    `model.set_attn_implementation("sdpa")` undoes it.

    Args:
        model: A `PreTrainedModel`, or a wrapper around one.
        mask: A function `(q_len, kv_len) -> Mask` that restricts every self-attention layer further than the model's
            own masks do. It describes one sequence: padding is left out of both lengths, `kv_len` counts the keys
            filled so far, and the last query lines up with the last key. Or a dict from globs on the attention layers'
            names to such functions, or to None, where a layer takes the first that matches.
        include: Which attention layers get `mask`: globs on their names, or a function of `(name, layer)`.

    Returns:
        The model.
    """
    from transformers import PreTrainedModel

    modules = dict(model.named_modules()) if isinstance(model, nn.Module) else {}
    parts = [module for module in modules.values() if isinstance(module, PreTrainedModel)]
    if not parts:
        raise TypeError(f"model must be a transformers PreTrainedModel or contain one, got {type(model).__name__}")
    for function in mask.values() if isinstance(mask, Mapping) else [mask]:
        if function is not None and not callable(function):
            raise TypeError(f"mask must be a function (q_len, kv_len) -> Mask, got {type(function).__name__}")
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

    if callable(mask) and include is None and (towers := _other_towers(parts[0].config)):
        warnings.warn(
            f"sparsa: the mask also restricts the layers of {type(model).__name__}'s {' and '.join(towers)}; "
            'pick layers with include=, such as include="*.language_model.*"',
            stacklevel=2,
        )
    keys = {module: key_of(function) for module, function in _functions_of(modules, mask, include).items()}
    keys |= dict.fromkeys(crossing)
    # A config may be shared with other models, whose masks must still be built.
    replaced = {getattr(module, MASK, None) for module in modules.values()}
    others = frozenset().union(*(_keys.get(part.config._attn_implementation, ()) for part in parts)) - replaced
    name = _implementation(others | frozenset(filter(None, keys.values())))
    for part in parts:
        part.set_attn_implementation(name)
    for module in modules.values():
        setattr(module, MASK, keys.get(module))
    guard_saving(SparseLinear)
    return model


def _other_towers(config: Any) -> list[str]:
    return [name for name in config.sub_configs if name != "text_config" and "text_config" in config.sub_configs]


def _functions_of(modules: dict[str, nn.Module], mask: Any, include: Include) -> dict[nn.Module, MaskFunction | None]:
    if include is None and not isinstance(mask, Mapping):
        return dict.fromkeys(modules.values(), mask)
    layers = {name: module for name, module in modules.items() if "Attention" in type(module).__name__}
    included = {inner for layer in picked(layers, include, "attention layer").values() for inner in layer.modules()}
    found: dict[nn.Module, MaskFunction | None] = {}
    for glob, function in reversed(list(mask.items())) if isinstance(mask, Mapping) else [("*", mask)]:
        for layer in picked(layers, glob, "attention layer").values():
            found |= dict.fromkeys(included.intersection(layer.modules()), function)
    return found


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


def _implementation(keys: frozenset[str]) -> str:
    """The name under which transformers finds the attention function, and one that builds these masks."""
    from transformers import AttentionInterface, AttentionMaskInterface

    if (name := "_".join([_NAME, *sorted(keys)])) not in _keys:
        AttentionInterface.register(name, functools.partial(attend, tuple(keys)))
        # With no mask function of the same name, transformers would drop padding and causality without a word.
        AttentionMaskInterface.register(name, functools.partial(build_masks, tuple(keys)))
        _keys[name] = keys
    return name
