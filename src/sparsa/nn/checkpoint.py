"""`sparsa.load_state_dict`."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from sparsa.nn import pattern_format
from sparsa.nn.dense import dense_types
from sparsa.nn.linear import SparseLinear
from sparsa.nn.parameters import is_sharded, run_to_completion
from sparsa.nn.patterned import PATTERN_KEY
from sparsa.nn.pretrained import is_marker
from sparsa.nn.selection import check_model, obstacle, owners, places, put


def load_state_dict(model: nn.Module, state: Mapping[str, Any], strict: bool = True, assign: bool = False) -> Any:
    """Loads a checkpoint, first making each dense layer sparse that was saved so. If it fails, nothing changes.

    Args:
        model: The architecture that was saved, dense or with any patterns.
        state: A `state_dict`. Of tied weights, one name is enough, as in a safetensors file.
        strict: Whether missing and unexpected keys are errors.
        assign: Whether to use the checkpoint's tensors rather than copy them, as a model on the meta device needs.

    Returns:
        The missing and the unexpected keys, as `nn.Module.load_state_dict` does.
    """
    check_model(model)
    if not isinstance(state, Mapping):
        raise TypeError(f"state must be a state_dict, got {type(state).__name__}")
    if not assign and any(parameter.is_meta for parameter in model.parameters()):
        raise ValueError("the model has parameters on the meta device; pass assign=True")
    replacements, where = _sparse_replacements(model, state), places(model)
    undo = _undoing(model, replacements, written=not assign)
    try:
        for dense, sparse in replacements.items():
            put(sparse, where[dense])
        result = model.load_state_dict(_with_tied_weights(model, state, assign), strict=False, assign=assign)
        if strict and any(result):
            raise ValueError(
                f"the checkpoint does not fit the model: missing keys {result.missing_keys}, "
                f"unexpected keys {result.unexpected_keys}"
            )
    except BaseException:
        run_to_completion(undo)
        raise
    return result


def _sparse_replacements(model: nn.Module, state: Mapping[str, Any]) -> dict[nn.Module, nn.Module]:
    names, replacements = owners(model), {}
    for name, layer in model.named_modules():
        if not isinstance(layer, dense_types()) or f"{name}.{PATTERN_KEY}" not in state:
            continue
        if f"{name}.weight" not in state or is_marker(state[f"{name}.weight"]):
            try:
                if reason := obstacle(name, layer, names):
                    raise ValueError(reason)
                if f"{name}.values" not in state:
                    raise ValueError("the checkpoint has a pattern and no values for it")
                pattern = pattern_format.decode(state[f"{name}.{PATTERN_KEY}"])
                replacements[layer] = SparseLinear._replacing(layer, pattern)
            except (TypeError, ValueError) as error:
                raise type(error)(f"cannot load the sparse layer {name!r}: {error}") from None
    return replacements  # type: ignore[return-value]


def _with_tied_weights(model: nn.Module, state: Mapping[str, Any], assign: bool) -> Mapping[str, Any]:
    """The checkpoint with every name of a tied parameter. Assigning one Parameter to all keeps them tied."""
    aliases: dict[nn.Parameter, list[str]] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        aliases.setdefault(parameter, []).append(name)
    # A copy keeps the version numbers that PyTorch attaches to a state_dict.
    completed = copy.copy(state) if isinstance(state, dict) else dict(state)
    for parameter, names in aliases.items():
        saved = next((state[name] for name in names if name in state), None)
        if len(names) > 1 and isinstance(saved, torch.Tensor):
            shared = nn.Parameter(saved, parameter.requires_grad) if assign else saved
            completed.update({name: shared for name in names if assign or name not in state})
    if hasattr(state, "_metadata"):
        # Loading writes `assign` into it, which would carry over to a later load.
        completed._metadata = copy.deepcopy(state._metadata)  # type: ignore[attr-defined]
    return completed


def _undoing(model: nn.Module, replaced: Mapping[Any, nn.Module], written: bool) -> Callable[[], None]:
    """A function that puts the model back. Any module may refuse midway, so what is `written` is copied to the host."""
    modules = list(model.modules())
    layers = [module for module in modules if isinstance(module, SparseLinear)]
    tables: list[Any] = [table for m in modules for table in (m._parameters, m._buffers, m._modules)]
    entries = [(table, dict(table)) for table in (*tables, *map(vars, layers))]
    held = [(layer, layer.pattern, layer.values.data, layer.values.grad) for layer in layers]
    untouched = {dense.weight for dense in replaced}
    tensors = [*model.parameters(), *model.buffers()] if written else []
    copies = [(tensor, tensor.detach().to("cpu", copy=True)) for tensor in tensors if tensor not in untouched]
    extras = [
        (module, copy.deepcopy(module.get_extra_state()))
        for module in modules
        if type(module).get_extra_state is not nn.Module.get_extra_state and not isinstance(module, SparseLinear)
    ]

    def undo() -> None:
        for layer, pattern, data, grad in held if written else ():
            if layer.pattern is not pattern and not is_sharded(data):
                layer._replace_values(pattern, data, grad)
        for tensor, before in copies:
            tensor.detach().copy_(before)
        for table, before_entries in entries:
            table.update(before_entries)
        for module, extra in extras:
            module.set_extra_state(extra)

    return undo
